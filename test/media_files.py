"""Small images and videos, and their writers, for the tests of the decoders."""

import shutil
from contextlib import closing
from pathlib import Path

import cv2
import numpy as np
import PIL.Image
from PIL.ExifTags import Base
from PIL.TiffImagePlugin import ImageFileDirectory_v2

from hrldet_ros.io.tone_mapping import ToneMapper
from hrldet_ros.io.video import VideoWriter

IMAGE = cv2.resize(np.random.default_rng(0).integers(40, 215, (3, 4, 3), np.uint8), (96, 64))
QUADRANT_COLORS = np.array([[(200, 40, 40), (40, 200, 40)], [(40, 40, 200), (200, 200, 200)]], "u1")
RGB = QUADRANT_COLORS.repeat(64, 0).repeat(96, 1)
CFA_PATTERN_TAG = 0x828E
HEIC_PATH = Path(__file__).parent / "fixtures/tiled_rotated.heic"
"""`RGB` in six 64-pixel tiles, stored rotated with a rotation property."""


def write_video(path, stamps, image=IMAGE):
    with closing(VideoWriter(path)) as writer:
        for stamp in stamps:
            writer.write(image, stamp)
    return path


def write_quadrants(path):
    """Write `RGB`. Formats with an orientation tag store it rotated by 90 degrees."""
    if path.suffix == ".heic":
        shutil.copyfile(HEIC_PATH, path)
    elif path.suffix == ".dng":
        rotated = np.rot90(RGB)
        mosaic = rotated[..., 1].copy()
        mosaic[::2, ::2], mosaic[1::2, 1::2] = rotated[::2, ::2, 0], rotated[1::2, 1::2, 2]
        tags = ImageFileDirectory_v2()
        tags[Base.DNGVersion], tags[CFA_PATTERN_TAG] = b"\1\4\0\0", b"\0\1\1\2"
        tags[Base.CFARepeatPatternDim], tags[Base.Orientation] = (2, 2), 6
        tags[Base.Make], tags[Base.Model] = "Test", "Camera"
        PIL.Image.fromarray(mosaic.astype(np.uint16) ** 2).save(path, "TIFF", tiffinfo=tags)
        gray, color_filter_array = (b"\6\1\3\0\1\0\0\0" + code for code in (b"\1\0", b"\x23\x80"))
        path.write_bytes(path.read_bytes().replace(gray, color_filter_array, 1))
    elif path.suffix == ".avif":
        exif = PIL.Image.Exif()
        exif[Base.Orientation] = 6
        PIL.Image.fromarray(np.rot90(RGB)).save(path, exif=exif)
    else:
        PIL.Image.fromarray(RGB).save(path)
    return path


def create_thermal_scene():
    """Return (256, 320) uint16 counts: smooth terrain with sensor noise."""
    generator = np.random.default_rng(0)
    terrain = cv2.resize(generator.random((8, 10)), (320, 256), interpolation=cv2.INTER_CUBIC)
    return (7000 + 400 * terrain + generator.normal(0, 2, terrain.shape)).astype(np.uint16)


SCENE = create_thermal_scene()


def map_frame(pixels):
    return ToneMapper().map_frame(pixels).astype(int)
