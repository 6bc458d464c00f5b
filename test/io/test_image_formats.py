"""Image files other than JPEG and PNG: each is decoded, or named with the reason."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import PIL.Image
import pytest
from media_files import HEIC_PATH, QUADRANT_COLORS, RGB, write_quadrants
from PIL.ExifTags import Base

from hrldet_ros import HrldetError
from hrldet_ros.io.images import get_writable_name, read_image, read_image_size, write_image
from hrldet_ros.io.sources import open_source


def assert_quadrants(image):
    assert image.shape == RGB.shape
    np.testing.assert_array_equal(image[32::64, 48::96, ::-1] > 128, QUADRANT_COLORS > 128)


@pytest.mark.parametrize("suffix", [".heic", ".dng", ".avif", ".jp2", ".ppm", ".gif", ".jfif"])
def test_format_is_decoded_upright(suffix, tmp_path):
    path = write_quadrants(tmp_path / f"a{suffix}")
    path = path.rename(path.with_suffix(suffix.upper()))
    assert read_image_size(path) == (192, 128)
    with ThreadPoolExecutor(3) as pool:
        for image in pool.map(read_image, [path] * 3):
            assert_quadrants(image)
    for name in (tmp_path, path):
        with open_source(name) as source:
            assert [frame.name for frame, _ in source.decode_frames()] == [path.name]
        assert source.read_errors == []


@pytest.mark.parametrize(
    ("suffix", "name"), [(".heic", "a.jpg"), (".heic", "a"), (".png", "a.dng")]
)
def test_signature_takes_precedence_over_the_suffix(suffix, name, tmp_path):
    path = write_quadrants(tmp_path / f"a{suffix}").rename(tmp_path / name)
    with open_source(path) as source:
        [(_, image)] = source.decode_frames()
    assert_quadrants(image)
    assert read_image_size(path) == (192, 128)


def test_dng_thumbnail_is_not_decoded_as_the_image(tmp_path):
    PIL.Image.fromarray(RGB[:8, :8]).save(
        tmp_path / "a.tif", tiffinfo={Base.DNGVersion: b"\1\4\0\0"}
    )
    with pytest.raises(HrldetError, match="camera RAW"):
        read_image(tmp_path / "a.tif")


def test_each_unreadable_file_is_reported(tmp_path):
    reasons = {"b.heic": "HEIF", "c.nef": "RAW", "d.jxl": "JPEG XL", "e.exr": "OpenEXR"}
    for name in (*reasons, "flight.MP4", "notes.txt"):
        (tmp_path / name).write_bytes(HEIC_PATH.read_bytes()[:300] if "heic" in name else b"data")
    write_quadrants(tmp_path / "a.png")
    with open_source(tmp_path) as source:
        assert [frame.name for frame, _ in source.decode_frames()] == ["a.png"]
    for (name, reason), error in zip(reasons.items(), source.read_errors, strict=True):
        assert name in error
        assert reason in error
        with pytest.raises(HrldetError, match=reason):
            read_image_size(tmp_path / name)
    assert ["flight.MP4" in note for note in source.notes] == [True]


def test_further_pages_are_reported_but_previews_are_not(tmp_path):
    image = PIL.Image.fromarray(RGB)
    image.save(tmp_path / "pages.tif", save_all=True, append_images=[image])
    image.save(tmp_path / "overview.tif", save_all=True, append_images=[image.reduce(2)])
    with open_source(tmp_path) as source:
        assert len(list(source.decode_frames())) == 2
    assert ["pages.tif: only its first frame" in error for error in source.read_errors] == [True]


def test_animated_gif_is_a_video(tmp_path):
    first, second = (PIL.Image.fromarray(pixels) for pixels in (RGB, RGB[::-1]))
    first.save(tmp_path / "a.gif", save_all=True, append_images=[second], duration=200)
    with open_source(tmp_path / "a.gif") as source:
        assert [frame.stamp for frame in source.frames] == [0, 200_000_000]


def test_write_failures_name_the_file(tmp_path):
    with pytest.raises(HrldetError, match=r"a\.heic: expected one of"):
        write_image(tmp_path / "a.heic", RGB)
    with pytest.raises(HrldetError, match=r"a\.webp: 17000x1 is too large"):
        write_image(tmp_path / "a.webp", np.zeros((1, 17000, 3), np.uint8))
    (tmp_path / "full.png").symlink_to("/dev/full")
    with pytest.raises(OSError, match=r"No space left.*full\.png"):
        write_image(tmp_path / "full.png", RGB)
    assert [get_writable_name(name) for name in ("a.PNG", "a.dng")] == ["a.PNG", "a.dng.jpg"]
