"""Box arithmetic, NMS and glimpse crops."""

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hrldet_ros.models import geometry
from hrldet_ros.ops import boxes as bx
from hrldet_ros.ops import image_transforms

CORNER, SIDE = st.integers(0, 200), st.integers(1, 80)
BOX = st.tuples(CORNER, CORNER, SIDE, SIDE).map(lambda b: (b[0], b[1], b[0] + b[2], b[1] + b[3]))
BOXES = st.lists(BOX, min_size=1, max_size=30).map(lambda rows: np.array(rows, np.float32))


def test_iou_matches_a_computed_value():
    actual = bx.compute_iou(np.array([[0, 0, 2, 2.0]]), np.array([[1, 1, 3, 3.0]]))
    assert actual == pytest.approx(1 / 7)


@given(BOXES)
def test_numpy_and_torch_agree_on_iou(boxes):
    cxcywh = torch.from_numpy(bx.to_cxcywh(boxes))
    actual = geometry.compute_paired_iou(cxcywh[:, None], cxcywh[None])
    np.testing.assert_allclose(actual, bx.compute_iou(boxes, boxes), atol=1e-5)


@given(BOXES)
def test_window_units_round_trip(boxes):
    windows = image_transforms.compute_glimpse_windows(boxes)
    actual = bx.from_window_units(bx.to_window_units(boxes, windows), windows)
    np.testing.assert_allclose(actual, boxes, atol=1e-3)


@given(BOXES, st.floats(0.1, 0.9))
def test_nms_drops_exactly_the_boxes_that_overlap_a_kept_box_of_their_class(boxes, threshold):
    scores, classes = np.linspace(1, 0, len(boxes), dtype=np.float32), np.arange(len(boxes)) % 2
    kept = bx.run_nms(boxes, scores, threshold, classes)
    ious = bx.compute_iou(boxes, boxes) * (classes[:, None] == classes)
    for row in range(len(boxes)):
        max_iou = ious[row, kept[kept < row]].max(initial=0)
        assert max_iou <= threshold + 1e-5 if row in kept else max_iou >= threshold - 1e-5


@given(st.integers(0, 999), st.floats(0.05, 0.95), st.booleans())
def test_nms_matches_opencv(seed, threshold, by_class):
    rng = np.random.default_rng(seed)
    boxes = bx.from_centers_and_sizes(rng.uniform(0, 200, (300, 2)), rng.uniform(2, 60, (300, 2)))
    scores, classes = rng.permutation(300) / 300 + 0.1, rng.integers(1 + 2 * by_class, size=300)
    expected = cv2.dnn.NMSBoxesBatched(bx.to_xywh(boxes), scores, classes, 0, threshold)
    actual = bx.run_nms(boxes, scores, threshold, classes if by_class else None)
    assert actual.tolist() == [*expected]


def test_a_glimpse_at_scale_1_equals_its_window():
    image = np.random.default_rng(0).integers(0, 255, (100, 100, 3), np.uint8)
    windows = np.array([[8, 20, 56, 68], [56, 20, 8, 68.0]])
    glimpse, mirrored = image_transforms.crop_glimpses(image, windows, 48)
    np.testing.assert_array_equal(glimpse, image[20:68, 8:56])
    np.testing.assert_array_equal(mirrored, glimpse[:, ::-1])


@pytest.mark.parametrize("by_class", [False, True])
def test_nms_by_bands_equals_nms_without_them(by_class, monkeypatch):
    rng = np.random.default_rng(0)
    sizes = np.exp(rng.uniform(1.5, 5, (5000, 1))) * rng.uniform(0.7, 1.3, (5000, 2))
    boxes = bx.from_centers_and_sizes(rng.uniform(0, 1200, (5000, 2)), sizes)
    inputs = boxes, rng.random(5000), 0.42, rng.integers(3, size=5000) if by_class else None
    actual = bx.run_nms(*inputs)
    monkeypatch.setattr(bx, "_MAX_UNBANDED_BOXES", 5000)
    assert 100 < len(actual) < 4900
    assert actual.tolist() == bx.run_nms(*inputs).tolist()
