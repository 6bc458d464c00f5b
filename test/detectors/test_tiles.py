"""Running a detector on overlapping tiles."""

import cv2
import numpy as np
from helpers import create_detections
from hypothesis import given
from hypothesis import strategies as st

from hrldet_ros.detectors.tiles import TiledDetector, compute_tiles

TILE_SIZE = 100


class BlobDetector:
    """Detects white squares, but only in an image that is no larger than a tile."""

    name, labels, runtime = "blobs", ("car", "bus"), "test"

    def __call__(self, image, conf=0.3, iou=0.5):
        if max(image.shape) > TILE_SIZE:
            return create_detections([])
        xywh = cv2.connectedComponentsWithStats(image[..., 0].copy())[2][1:, :4]
        return create_detections(np.hstack([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]]))


@given(st.integers(0, 290), st.integers(0, 140))
def test_an_object_is_detected_once_at_any_position(x, y):
    image = np.zeros((150, 300, 3), np.uint8)
    image[y : y + 10, x : x + 10] = 255
    detections = TiledDetector(BlobDetector(), TILE_SIZE)(image)
    assert detections.boxes.tolist() == [[x, y, x + 10, y + 10]]


@given(st.integers(101, 400), st.integers(100, 240))
def test_all_tiles_have_one_size(width, height):
    sizes = {(x2 - x1, y2 - y1) for x1, y1, x2, y2 in compute_tiles(width, height, TILE_SIZE)}
    assert sizes == {(TILE_SIZE, TILE_SIZE)}
