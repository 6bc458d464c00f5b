"""Selection of zoom windows, and merging of their proposals."""

import cv2
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from hrldet_ros.config.search_settings import SearchSettings
from hrldet_ros.detectors.search.proposals import Proposals, suppress_proposals
from hrldet_ros.detectors.search.zoom import ZoomGrid
from hrldet_ros.ops import boxes as bx
from hrldet_ros.ops.image_transforms import ZOOM_WINDOW_SIZE

SIZES = st.tuples(st.integers(600, 8000), st.floats(0.4, 2)).map(lambda x: (x[0], int(x[0] * x[1])))


def create_proposals(centers, gains, side=10.0):
    sizes = np.full((len(centers), 2), side, np.float32)
    boxes = bx.from_centers_and_sizes(np.float32(centers), sizes)
    return Proposals(boxes, np.full((len(boxes), 1), 0.6), np.float32(gains)[:, None].repeat(3, 1))


def test_windows_are_selected_by_gain_while_it_exceeds_their_cost():
    grid = ZoomGrid.from_frame_size(1344, 756, 768)
    centers = [(100, 100), (900, 500), (950, 520), (1300, 20)]
    proposals = create_proposals(centers, [0.3, 0.2, 0.2, 0.1])
    search_config = SearchSettings(zooms=3, price=0.1)  # A window costs 0.16.
    corners, is_selected, proposals = grid.select_windows(proposals, search_config)
    assert is_selected.tolist() == [True, True, False]
    is_inside = ((centers > corners[:2, None]) & (centers < corners[:2, None] + (384, 256))).all(2)
    assert is_inside.tolist() == [[False, True, True, False], [True, False, False, False]]
    assert proposals.best_scores.tolist() == [0.3, 0.3, 0.3, 0.6]


@given(SIZES, st.integers(0, 999))
def test_an_object_near_a_window_border_gives_one_proposal(size, seed):
    """Each window detects the visible part of an object, with a higher score than the survey."""
    grid, rng = ZoomGrid.from_frame_size(*size, 512), np.random.default_rng(seed)
    axes = (np.arange(25, side - 25, 60) for side in grid.frame_size * grid.scale)
    lattice = np.stack(np.meshgrid(*axes), -1).reshape(-1, 2)
    centers = (lattice + rng.uniform(-9, 9, lattice.shape)) / grid.scale
    proposals = create_proposals(centers, rng.random(len(centers)), 30 / grid.scale)
    corners, _, rescored = grid.select_windows(proposals, SearchSettings(zooms=4))
    assert ((corners >= 0) & (corners + grid.window_size <= size)).all()
    window_boxes = (proposals.boxes - np.tile(corners, 2)[:, None]) * grid.scale
    window_boxes = bx.clip_boxes(window_boxes, *ZOOM_WINDOW_SIZE)
    scores = 0.9 * (bx.compute_areas(window_boxes) > 0)[..., None]
    zoomed = grid.to_proposals(corners, bx.to_cxcywh(window_boxes), scores, scores.repeat(3, 2))
    merged = suppress_proposals(rescored.concatenate(zoomed))
    assert len(merged.boxes) == len(proposals.boxes)
    assert bx.find_best_matches(proposals.boxes, merged.boxes)[1].min() > 0.99
    assert set(merged.best_scores.tolist()) <= {0.6, 0.9}


def test_zooms_raise_the_recall_of_small_objects(detector, validation_set):
    def compute_relative_area(sample):
        return np.median(bx.compute_areas(sample.boxes)) / sample.size[0] ** 2

    def count_matches(detections):
        return (bx.find_best_matches(sample.boxes, detections.boxes)[1] > 0.5).sum()

    sample = min(validation_set.samples[::10], key=compute_relative_area)
    image = cv2.imread(str(sample.image))
    no_zoom = detector.spec.search.with_changes("test", zooms=0)
    zoomed, unzoomed = detector(image), detector(image, search_config=no_zoom)
    assert zoomed.work.windows > unzoomed.work.windows == 0
    assert count_matches(zoomed) > count_matches(unzoomed)


def test_a_blank_frame_gets_no_zoom_or_glimpse(detector):
    profile = detector(np.full((720, 1280, 3), 90, np.uint8)).work
    assert profile.windows == profile.glimpses == 0
