"""The inversion of false-color palettes."""

import cv2
import numpy as np
import pytest

import hrldet_ros
from hrldet_ros import Stream
from hrldet_ros.ops.image_transforms import to_grayscale
from hrldet_ros.ops.palettes import create_palettes, interpolate_palette, remove_false_color


def create_gray_image(seed):
    levels = np.random.default_rng(seed).integers(10, 246, (16, 20), np.uint8)
    return cv2.cvtColor(cv2.resize(levels, (320, 256)), cv2.COLOR_GRAY2BGR)


@pytest.mark.parametrize(("seed", "name"), list(enumerate(create_palettes())))
def test_a_known_palette_is_inverted_after_jpeg_compression(seed, name):
    gray = create_gray_image(seed)
    jpeg = cv2.imencode(".jpg", cv2.LUT(gray, create_palettes()[name][:, None]))[1]
    actual = remove_false_color(cv2.imdecode(jpeg, cv2.IMREAD_COLOR))
    assert np.median(cv2.absdiff(actual, gray)) <= 3


def test_an_unknown_palette_is_replaced_by_its_luma():
    sepia = interpolate_palette(np.array([[0, 0, 0], [90, 120, 140], [230, 250, 255]]))
    image = cv2.LUT(create_gray_image(0), sepia[:, None])
    np.testing.assert_array_equal(remove_false_color(image), to_grayscale(image))


@pytest.mark.parametrize("shape", [(1, 1, 3), (2, 500, 3), (33, 17, 3)])
def test_any_frame_keeps_its_shape_and_a_gray_one_is_not_copied(shape):
    image = np.random.default_rng(0).integers(0, 256, shape, np.uint8)[:, ::-1]
    gray = remove_false_color(image)
    assert (gray.shape, gray.dtype) == (shape, np.uint8)
    assert remove_false_color(gray) is gray


@pytest.mark.parametrize("name", ["ironbow", "jet"])
def test_the_thermal_model_finds_the_same_objects_in_false_color(router, thermal_image, name):
    detector = hrldet_ros.load("hit-uav")
    expected_count, stream = len(detector(thermal_image)), Stream(detector)
    image = cv2.LUT(thermal_image, create_palettes()[name][:, None])
    counts = [len(detector(image)), *(len(stream(image, i * 33_000_000)) for i in range(3))]
    assert expected_count > 2
    assert counts == pytest.approx([expected_count] * 4, rel=0.15, abs=1)
