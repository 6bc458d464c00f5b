"""On damaged input, each parser returns a result or raises `HrldetError`."""

import random
import struct
import tempfile
import tracemalloc
import zlib
from contextlib import suppress
from pathlib import Path

import cv2
import dataset_files
import numpy as np
import pytest
from bag_files import STORAGE_FORMATS, write_image_bag
from hypothesis import given
from hypothesis import strategies as st
from media_files import write_quadrants, write_video

from hrldet_ros import HrldetError
from hrldet_ros.config.library import Library
from hrldet_ros.config.model_directory import SHIPPED_DIRECTORY, ModelDirectory
from hrldet_ros.config.run_settings import read_params
from hrldet_ros.data.datasets.formats import read_dataset
from hrldet_ros.io import messages
from hrldet_ros.io.image_messages import (
    create_compressed_image_message,
    create_image_message,
    to_bgr,
)
from hrldet_ros.io.images import decode_image, read_image
from hrldet_ros.io.sources import open_source
from hrldet_ros.io.video import CODECS

TOKENS = [b"", b"\n", *b'- 1e999 1e39 nan \xff\xff\xff\x7f \0 [ { &a "'.split()]
REPLACEMENTS = st.sampled_from(TOKENS) | st.binary(max_size=4)
EDITS = st.lists(
    st.tuples(st.integers(0, 10**6), st.integers(0, 4), REPLACEMENTS), min_size=1, max_size=3
)
PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)


def apply_edits(data, edits, in_place=False):
    for seed, length, replacement in edits:
        offset = random.Random(seed).randint(0, len(data))  # Hypothesis favors the extremes.
        data = (
            data[:offset]
            + replacement
            + data[offset + (len(replacement) if in_place else length) :]
        )
    return data


@pytest.mark.parametrize("format_name", dataset_files.FORMATS)
@given(edits=EDITS, lenient=st.booleans())
def test_damaged_labels_give_clipped_boxes_or_an_error(format_name, edits, lenient):
    with tempfile.TemporaryDirectory() as name, suppress(HrldetError):
        directory = dataset_files.write_example_dataset(Path(name), format_name)
        for file in dataset_files.FORMATS[format_name]:
            (directory / file).write_bytes(apply_edits((directory / file).read_bytes(), edits))
        for sample in read_dataset(directory, "val", lenient).samples:
            assert ((sample.boxes >= 0) & (sample.boxes <= 200)).all()


@pytest.mark.parametrize(
    ("file", "read_settings"),
    [
        (
            SHIPPED_DIRECTORY / "default/library.yaml",
            lambda path: Library.find(path).spec.detectors,
        ),
        (
            SHIPPED_DIRECTORY / "hit-uav/model.json",
            lambda path: ModelDirectory.find(path.parent).spec.labels,
        ),
        (SHIPPED_DIRECTORY.parents[1] / "config/params.yaml", lambda path: read_params(path).image),
    ],
)
@given(edits=EDITS)
def test_damaged_settings_parse_or_raise(file, read_settings, edits):
    with tempfile.TemporaryDirectory() as directory, suppress(HrldetError):
        Path(directory, "model.safetensors").touch()
        Path(directory, file.name).write_bytes(apply_edits(file.read_bytes(), edits))
        assert read_settings(Path(directory, file.name))


@pytest.mark.parametrize("suffix", ["", ".png", ".jpg"])
@given(edits=EDITS)
def test_damaged_image_message_decodes_or_raises(suffix, edits):
    header = messages.create_header(1, "a")
    message_type = messages.COMPRESSED_IMAGE if suffix else messages.IMAGE
    data = create_image_message(PIXELS[:2, :2], header)
    if suffix:
        data = create_compressed_image_message(cv2.imencode(suffix, PIXELS)[1].tobytes(), header)
    with suppress(HrldetError):
        image = to_bgr(
            messages.deserialize_cdr(apply_edits(data, edits, in_place=True), message_type)
        )
        assert (image.dtype, image.shape[2]) == (np.uint8, 3)


@pytest.fixture(scope="module", params=STORAGE_FORMATS)
def tiny_bag(request, tmp_path_factory):
    """A storage file with 2x2 images, so that most edits hit its structure."""
    images = [PIXELS[row : row + 2, :2] for row in range(5)]
    return write_image_bag(tmp_path_factory.mktemp("bag"), request.param, images)[1]


@given(edits=EDITS)
def test_damaged_bag_decodes_or_raises(tiny_bag, edits):
    with tempfile.TemporaryDirectory() as directory, suppress(HrldetError):
        file = Path(directory, tiny_bag.name)
        file.write_bytes(apply_edits(tiny_bag.read_bytes(), edits, in_place=True))
        with open_source(file) as source:
            assert all(image.shape[2] == 3 for _, image in source.decode_frames())


@pytest.fixture(scope="module", params=["a.mp4", "a.mkv", "a.avi", "a.heic", "a.dng", "a.avif"])
def media_file(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("media") / request.param
    if path.suffix in CODECS:
        return write_video(path, range(0, 10**9, 10**8), PIXELS)
    return write_quadrants(path)


@given(edits=EDITS)
def test_damaged_media_file_decodes_or_is_reported(media_file, edits):
    with tempfile.TemporaryDirectory() as directory, suppress(HrldetError):
        path = Path(directory, media_file.name)
        path.write_bytes(apply_edits(media_file.read_bytes(), edits, in_place=True))
        with open_source(path) as source:
            layouts = {(image.dtype.name, image.shape[2]) for _, image in source.decode_frames()}
        assert layouts == {("uint8", 3)} or source.read_errors


def test_deep_nesting_and_yaml_aliases_are_rejected(tmp_path):
    alias_bomb = (
        "conf: [&a0 [x, x]" + "".join(f", &a{n + 1} [*a{n}, *a{n}]" for n in range(40)) + "]"
    )
    for text in ("conf: " + "[" * 5000, alias_bomb, "a: &a {a: *a}"):
        (tmp_path / "params.yaml").write_text(text)
        with pytest.raises(HrldetError, match=r"params\.yaml"):
            read_params(tmp_path / "params.yaml")


@pytest.mark.parametrize("size", [(40_000, 10), (13_300, 13_300), (30_000, 30_000)])
def test_oversized_image_is_rejected_before_allocation(size):
    data = bytearray(cv2.imencode(".png", PIXELS)[1])
    data[16:24] = struct.pack(">II", *size)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    tracemalloc.start()
    try:
        with pytest.raises(HrldetError, match="over the limit"):
            decode_image(bytes(data), "huge.png")
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


@pytest.mark.filterwarnings("error")
def test_image_of_over_100_megapixels_is_detected_without_warnings(
    detector, aerial_image, tmp_path
):
    cv2.imwrite(str(tmp_path / "large.jpg"), cv2.resize(aerial_image, (13_600, 7650)))
    assert len(detector(read_image(tmp_path / "large.jpg"))) > 0.7 * len(detector(aerial_image))
