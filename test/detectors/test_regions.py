"""The region search of large and crowded frames."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hrldet_ros
from hrldet_ros import Stream
from hrldet_ros.common.limits import MAX_PIXELS, MAX_SIDE
from hrldet_ros.config.model_directory import ModelSpec
from hrldet_ros.config.search_settings import MAX_WINDOWS, SearchSettings
from hrldet_ros.data.synthetic_scene import SyntheticScene
from hrldet_ros.detectors.search.detector import SearchDetector
from hrldet_ros.detectors.search.region_grid import create_levels
from hrldet_ros.evaluation.matching import match_detections
from hrldet_ros.io.images import read_image
from hrldet_ros.ops import boxes as bx
from hrldet_ros.runtime.stages import Stages
from hrldet_ros.structures.profiling import FrameProfile
from hrldet_ros.structures.region_state import DESCEND, STOP
from hrldet_ros.training.data.large_frames import Canvas

FRAME_SIZES = st.tuples(st.integers(2049, 12_000), st.integers(1, 9000))


def survey_squares(pixels):
    """A survey network that finds white squares of 4 pixels or more, cut ones too, exactly."""
    count = min(1000, pixels[0, ::8, ::8, 0].size // 3)
    boxes, scores = np.ones((len(pixels), count, 4), "f4"), np.zeros((len(pixels), count, 1), "f4")
    for image, image_boxes, image_scores in zip(pixels, boxes, scores, strict=True):
        rows = cv2.connectedComponentsWithStats(np.uint8(image[..., 0] > 180))[2][1:]
        rows = rows[rows[:, 2:4].min(1) >= 4][:count]
        image_boxes[: len(rows)] = np.hstack([rows[:, :2] + rows[:, 2:4] / 2, rows[:, 2:4]])
        image_scores[: len(rows)] = 0.9
    return boxes, scores, np.concatenate([scores, scores, np.ones_like(scores)], -1)


def search_nothing(pixels, boxes):
    return (
        boxes,
        np.full((len(boxes), 1), 0.9, "f4"),
        boxes[:, None],
        np.zeros((len(boxes), 0), int),
    )


def create_square_detector(action=DESCEND, **settings):
    """Its policy always takes `action`. None selects the threshold rule."""

    def run_policy(states):
        return [np.tile(np.eye(3, dtype="f4")[action], (len(states), 1))]

    stages = Stages(survey_squares, search_nothing, "onnx", None if action is None else run_policy)
    spec = ModelSpec(labels=("square",), search=SearchSettings(survey_size=736, **settings))
    return SearchDetector("squares", spec, stages)


def draw_squares(size, boxes):
    image = np.zeros((*size[::-1], 3), np.uint8)
    for x1, y1, x2, y2 in np.int_(boxes):
        image[y1:y2, x1:x2] = 255
    return image


def create_lattice(size, pitch, side):
    corners = np.stack(np.meshgrid(*(np.arange(3, n - side, pitch) for n in size)), -1)
    return np.tile(corners.reshape(-1, 2), 2) + np.float32([0, 0, side, side])


def assert_each_found_once(boxes, detections, iou=0.7):
    assert len(detections) == len(boxes)
    assert bx.find_best_matches(boxes, detections.boxes)[1].min() > iou


@given(FRAME_SIZES, st.integers(0, 999))
def test_each_point_is_in_its_regions_window_and_regions_nest(size, seed):
    points, levels = np.random.default_rng(seed).uniform(0, size, (50, 2)), create_levels(size, 736)
    assert levels[-1].scale == 1
    for coarser, level in zip([None, *levels], levels, strict=False):
        regions = level.locate_points(points)
        offsets = points - level.get_corners(regions)
        assert ((offsets >= 0) & (offsets <= level.windows.window_size)).all()
        if coarser:
            assert (level.find_parents(coarser)[regions] == coarser.locate_points(points)).all()


def test_the_default_window_limit_covers_the_largest_frame():
    for size in ((MAX_SIDE, MAX_PIXELS // MAX_SIDE), (13_228, 13_228)):
        assert sum(level.region_count for level in create_levels(size, 64)) < MAX_WINDOWS


@pytest.mark.parametrize("side", [6, 20, 45, 150])
def test_an_object_on_any_window_border_is_reported_once(side):
    size = (4100, 2300)
    boxes = create_lattice(size, side + 97, side)
    assert_each_found_once(boxes, create_square_detector()(draw_squares(size, boxes)))


def test_objects_from_6_pixels_to_half_the_frame_are_found_in_one_pass():
    boxes = np.float32([(100, 100, 2100, 2100), (3000, 50, 3300, 350), (3500, 2000, 3506, 2006)])
    assert_each_found_once(boxes, create_square_detector()(draw_squares((4000, 2250), boxes)))


@pytest.mark.parametrize(("size", "pitch"), [((4000, 3000), 48), ((1920, 1080), 20)])
def test_a_frame_with_5000_objects_reports_them_all(size, pitch):
    boxes = create_lattice(size, pitch, 13)
    assert len(boxes) > 5000
    assert_each_found_once(boxes, create_square_detector()(draw_squares(size, boxes)), 0.6)


@pytest.mark.parametrize("size", [(9000, 40), (40, 9000), (2049, 1)])
def test_a_strip_thinner_than_a_window_is_searched(size):
    boxes = create_lattice(size, 700, 8)
    detections = create_square_detector()(draw_squares(size, boxes))
    assert sorted(detections.boxes.round().tolist()) == sorted(boxes.tolist())


def test_a_stopped_region_gets_no_window_and_no_glimpse():
    image = draw_squares((4000, 2250), [(100, 100, 200, 200), (3500, 2000, 3506, 2006)])
    detections = create_square_detector(STOP)(image)
    assert (len(detections), detections.work.windows, detections.work.glimpses) == (1, 1, 0)


def test_the_threshold_rule_descends_only_near_proposals():
    boxes = np.float32([(500, 500, 540, 540), (560, 500, 566, 506)])
    detections = create_square_detector(None)(draw_squares((3840, 2160), boxes))
    assert_each_found_once(boxes, detections)
    assert detections.work.windows < 20


def test_a_window_limit_and_a_budget_report_unsearched_regions():
    image = np.zeros((2160, 3840, 3), np.uint8)
    complete, limited = (create_square_detector(windows=n)(image).work for n in (MAX_WINDOWS, 20))
    assert (complete.unsearched_regions, limited.windows) == (0, 20)
    assert limited.unsearched_regions > 0
    assert Stream(create_square_detector(), budget_ms=1)(image).work.unsearched_regions > 0


def test_a_paused_search_gives_the_same_proposals():
    detector, size = create_square_detector(), (3000, 2000)
    image, results = draw_squares(size, create_lattice(size, 150, 9)), []
    for window_limit in (3, np.inf):
        search = detector.pipeline.survey_frame(image, detector.spec.search, FrameProfile())
        while not search.is_done:
            search.run_step(image, window_limit, FrameProfile())
        results.append(search.proposals.boxes.tolist())
    assert results[0] == results[1]


def test_a_window_price_of_0_and_coarse_levels_survey_every_region():
    size = (5000, 1500)
    counts = [level.region_count for level in create_levels(size, 736)]
    for window_price, expected in ((0, sum(counts)), (0.04, counts[0])):
        detector = create_square_detector(STOP, window_price=window_price, windows=MAX_WINDOWS)
        assert detector(draw_squares(size, [])).work.windows == 1 + expected  # With one probe.


def test_the_shipped_model_finds_small_objects_in_a_large_frame():
    view, image = SyntheticScene().render_view(0.3), np.full((800, 4400, 3), (70, 120, 95), "u1")
    image[40:760, 2000:3280] = view.image

    def compute_recall(**options):
        boxes = hrldet_ros.load(**options)(image).boxes
        return (bx.find_best_matches(view.boxes + (2000, 40) * 2, boxes)[1] > 0.5).mean()

    assert compute_recall(window_price=0) > 0.75 > 0.4 > compute_recall(windows=0)


def test_the_shipped_policy_does_not_tile_a_close_range_frame(detector, aerial_image):
    detections = detector(cv2.resize(aerial_image, (3840, 2160)))
    assert detector.spec.regions
    assert len(detections) >= 0.8 * len(detector(aerial_image))
    assert detections.work.windows < 15


def test_recall_on_a_mosaic_is_near_that_of_its_images(detector, validation_set):
    samples = [s for s in validation_set.samples if tuple(s.size) == (1360, 765)][::12][:9]
    parts, canvas = (
        [(s, read_image(s.image)) for s in samples],
        Canvas(np.zeros((2295, 4080, 3), "u1")),
    )
    canvas.fill_with_tiles(iter(parts), 1)

    def count_found(sample, image):
        return (~match_detections(detector(image), sample).compute_error_masks(0.3)[1]).sum()

    expected = sum(count_found(*part) for part in parts)
    assert count_found(canvas.create_sample(), canvas.image) > 0.92 * expected


def test_second_glimpses_refine_the_boxes_in_doubt(detector, aerial_image):
    config = detector.spec.search.with_changes("test", second_glimpses=3, price=0.001)
    once = detector(aerial_image, search_config=config.with_changes("test", second_glimpses=0))
    twice = detector(aerial_image, search_config=config)
    assert twice.work.glimpses == once.work.glimpses + 3
    iou = bx.find_best_matches(twice.boxes, once.boxes)[1]
    assert 0 < (iou < 0.999).sum() <= 3
