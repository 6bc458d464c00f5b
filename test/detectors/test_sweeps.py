"""The search of a large frame, spread over the frames of a video."""

import copy
import math
from dataclasses import replace

import numpy as np
import pytest

from hrldet_ros import Stream
from hrldet_ros.data.synthetic_scene import SyntheticScene
from hrldet_ros.detectors.search import follow
from hrldet_ros.detectors.search.follow import SWEEP_FRAMES, count_frame_windows
from hrldet_ros.ops import boxes as bx
from hrldet_ros.structures.frame import NANOSECONDS_PER_SECOND
from hrldet_ros.structures.region_state import DESCEND

PERIOD = NANOSECONDS_PER_SECOND // 30
WIDTH = 2200  # Above the largest side of a single-level search.


@pytest.fixture(scope="module")
def detector(detector):
    """With a policy that surveys every region, whatever the shipped one does on drawn scenes."""
    exhaustive, q_values = copy.copy(detector), np.eye(3)[DESCEND]
    exhaustive.pipeline = replace(
        detector.pipeline, region_policy=lambda states: [np.tile(q_values, (len(states), 1))]
    )
    return exhaustive


@pytest.fixture(scope="module")
def panorama(aerial_image):
    return np.hstack([aerial_image, SyntheticScene(1).render_view(0.5).image])


@pytest.fixture(scope="module")
def large_image(panorama):
    return panorama[:, :WIDTH].copy()


def compute_recall(boxes, detections):
    return (bx.find_best_matches(boxes, detections.boxes)[1] > 0.5).mean()


def compute_max_delay(still_profile, search_config):
    """The bound of docs/speed.md, in frames at 30 Hz."""
    window_frames = math.ceil(1.5 * still_profile.windows / count_frame_windows(search_config))
    sweep_frames = 3 + window_frames + math.ceil(still_profile.glimpses / search_config.glimpses)
    return max(sweep_frames, SWEEP_FRAMES) + sweep_frames


def test_a_pan_has_bounded_work_per_frame_and_keeps_the_recall_of_stills(detector, panorama):
    stream, search_config, buffer = (
        Stream(detector),
        detector.spec.search,
        panorama[:, :WIDTH].copy(),
    )
    results = []
    for index in range(30):
        buffer[:] = panorama[:, 8 * index :][:, :WIDTH]  # As a capture loop reuses its array.
        results.append(stream(buffer, index * PERIOD))
    assert results[0].work.windows == detector(panorama[:, :WIDTH]).work.windows
    assert max(result.work.windows for result in results[1:]) <= count_frame_windows(search_config)
    assert max(result.work.glimpses for result in results[1:]) <= 2 * search_config.glimpses
    assert compute_recall(detector(buffer, 0.5).boxes, results[-1]) > 0.9
    assert compute_recall(results[-1].boxes, detector(buffer, 0.05)) > 0.9


@pytest.mark.parametrize("has_change_windows", [True, False])
def test_a_new_object_is_found_within_the_stated_delay(
    detector, large_image, monkeypatch, has_change_windows
):
    still, erased = detector(large_image), large_image.copy()
    x1, y1, x2, y2 = still.boxes[0].astype(int) + np.array([-3, -3, 4, 4])
    erased[y1:y2, x1:x2] = np.median(large_image[y2 : y2 + 4, x1:x2], (0, 1))
    max_delay = 2 if has_change_windows else compute_max_delay(still.work, detector.spec.search)
    if not has_change_windows:
        monkeypatch.setattr(follow, "CHECK_SECONDS", math.inf)
    stream = Stream(detector, track=False)
    images = [erased] * (SWEEP_FRAMES + 1) + [large_image] * max_delay  # Just after a keyframe.
    results = [stream(image, index * PERIOD) for index, image in enumerate(images)]
    assert "survey" in results[SWEEP_FRAMES].work.ms
    assert [compute_recall(still.boxes[:1], results[i]) for i in (SWEEP_FRAMES, -1)] == [0, 1]


def test_dropped_frames_do_not_repeat_the_complete_search(detector, large_image):
    stream, limit = Stream(detector), count_frame_windows(detector.spec.search)
    first = stream(large_image, 0)
    resumed = stream(large_image, 20 * PERIOD, dropped_count=19)
    assert first.work.windows > limit >= resumed.work.windows
    assert resumed.ids.tolist() == first.ids.tolist()
    assert stream(large_image, 25 * PERIOD).work.windows <= limit  # One short gap, with no count.
    assert stream(large_image, 30 * PERIOD).work.windows == first.work.windows  # A slow video.


def test_a_cut_gets_the_complete_search_unless_frames_were_dropped(detector, large_image):
    stream, flipped = Stream(detector, track=False), large_image[::-1].copy()
    stream(large_image, 0)
    assert stream(flipped, PERIOD).records() == detector(flipped).records()
    results = [stream(large_image, 21 * PERIOD, dropped_count=19)]
    assert results[0].work.windows <= 2 * count_frame_windows(detector.spec.search)
    still = detector(large_image, 0.5)
    for index in range(compute_max_delay(still.work, detector.spec.search) // 2):
        results.append(stream(large_image, (22 + index) * PERIOD))
    assert results[0].work.unsearched_regions > results[-1].work.unsearched_regions == 0
    assert compute_recall(still.boxes, results[-1]) > 0.9
    assert compute_recall(results[-1].boxes, detector(large_image, 0.05)) > 0.9


def test_followed_frames_report_the_regions_that_a_budget_left_out(detector, large_image):
    stream = Stream(detector, budget_ms=0.001)
    assert all(stream(large_image, i * PERIOD).work.unsearched_regions for i in range(3))
