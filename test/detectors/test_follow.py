"""Following objects between surveys."""

import cv2
import numpy as np
import pytest

from hrldet_ros import Stream
from hrldet_ros.data.synthetic_scene import PIXELS_PER_METER, SyntheticScene
from hrldet_ros.detectors.search.follow import SWEEP_FRAMES
from hrldet_ros.io.images import list_files, read_image
from hrldet_ros.ops import boxes as bx
from hrldet_ros.structures.frame import NANOSECONDS_PER_SECOND

PERIOD = NANOSECONDS_PER_SECOND // 30


def run_stream(detector, images, period=PERIOD, **options):
    stream = Stream(detector, **options)
    return [stream(image, index * period) for index, image in enumerate(images)]


def list_survey_indices(results):
    return [index for index, detections in enumerate(results) if "survey" in detections.work.ms]


def compute_recall(boxes, detections):
    return (bx.find_best_matches(boxes, detections.boxes)[1] > 0.5).mean()


def test_boxes_follow_a_panning_camera_deterministically(detector, aerial_image):
    images = [aerial_image[i : i + 700, 3 * i : 3 * i + 1200] for i in range(14)]
    results, repeated = run_stream(detector, images), run_stream(detector, images)
    assert list_survey_indices(results) == [0, SWEEP_FRAMES]
    assert compute_recall(detector(images[9], 0.5).boxes, results[9]) > 0.9
    assert len(set(results[0].ids) & set(results[9].ids)) > 0.7 * len(results[0])
    assert [d.records() for d in repeated] == [d.records() for d in results]


def test_a_fast_pan_shortens_the_survey_interval(detector, aerial_image):
    images = [aerial_image[:700, 28 * index :][:, :1100] for index in range(7)]
    assert list_survey_indices(run_stream(detector, images)) == [0, 3, 6]


def test_moving_objects_are_followed_in_real_footage(detector, data_directory):
    sequence = min((data_directory / "visdrone-mot/sequences").iterdir())
    images = [read_image(path) for path in list_files(sequence)[:12]]
    results = run_stream(detector, images)
    assert len(list_survey_indices(results)) <= 3
    assert compute_recall(detector(images[9], 0.5).boxes, results[9]) > 0.85


@pytest.mark.parametrize("frame_rate", [10, 15, 30])
def test_a_car_at_100_kmh_is_detected_as_often_and_with_no_more_ids(
    detector, aerial_image, frame_rate
):
    detections = detector(aerial_image).only(["car"])
    x1, y1, x2, y2 = detections.boxes[np.divide(*bx.get_sizes(detections.boxes).T) > 1.8][0]
    car = aerial_image[int(y1) - 3 : int(y2) + 4, int(x1) - 3 : int(x2) + 4]
    background, images, boxes = aerial_image.copy(), [], []
    background[60:130] = np.median(car[0], 0)  # A road.
    for index in range(16):  # It enters from the left.
        shift = round(100 / 3.6 * PIXELS_PER_METER * (index - 1) / frame_rate) - car.shape[1]
        images.append(image := background.copy())
        visible = car[:, max(-shift, 0) :]
        image[80 : 80 + len(car), max(shift, 0) :][:, : visible.shape[1]] = visible
        boxes.append(np.array([[shift + 3, 83, shift + car.shape[1] - 3, 77 + len(car)]]))
    ids = {False: [], True: []}
    for follow in ids:
        results = run_stream(detector, images, NANOSECONDS_PER_SECOND // frame_rate, follow=follow)
        for box, result in zip(boxes, results, strict=True):
            (row,), (iou,) = bx.find_best_matches(box, result.boxes)
            ids[follow] += [result.ids[row]] if iou > 0.5 and box[0, 0] >= 0 else []
    assert len(ids[True]) >= len(ids[False]) - 1 > 5
    assert len(set(ids[True])) <= len(set(ids[False]))


def test_a_static_scene_equals_the_still_and_needs_no_glimpses(detector, aerial_image):
    expected, results = detector(aerial_image), run_stream(detector, [aerial_image] * 15)
    for detections in results:
        np.testing.assert_allclose(detections.boxes, expected.boxes, atol=0.01)
        np.testing.assert_allclose(detections.scores, expected.scores, atol=1e-4)
    assert not any(result.work.glimpses or result.work.pixels for result in results[1:SWEEP_FRAMES])


def test_following_resumes_after_slow_frames_without_stale_boxes(detector, aerial_image):
    stream, indices = Stream(detector), [0, 1, 11, 21, 22, 23]
    results = [stream(aerial_image, index * PERIOD) for index in indices]
    assert list_survey_indices(results) == [0, 2, 3, 4]


def test_a_new_object_is_detected_and_a_removed_one_is_dropped(detector, aerial_image):
    box = detector(aerial_image).boxes[:1]
    (x1, y1, x2, y2), erased = box[0].astype(int) + np.array([-3, -3, 4, 4]), aerial_image.copy()
    erased[y1:y2, x1:x2] = np.median(aerial_image[y2 : y2 + 4, x1:x2], (0, 1))
    appearing = run_stream(detector, [erased] + [aerial_image] * SWEEP_FRAMES)
    assert [compute_recall(box, appearing[index]) for index in (0, -1)] == [0, 1]
    disappearing = run_stream(detector, [aerial_image] * 2 + [erased] * 4)
    assert [compute_recall(box, disappearing[index]) for index in (1, -1)] == [1, 0]


def test_every_scene_cut_triggers_a_survey(detector, aerial_image):
    images = [SyntheticScene(seed).render_view(0.5).image for seed in (101, 102, 103)]
    images += [np.zeros_like(aerial_image), images[0], aerial_image]
    images += [aerial_image[::2, ::2], aerial_image[::-1]]
    assert list_survey_indices(run_stream(detector, images)) == list(range(len(images)))


@pytest.mark.parametrize(
    "options", [{"follow": False}, {"period": NANOSECONDS_PER_SECOND // 10}, {"period": 1}]
)
def test_nothing_is_followed_if_disabled_or_the_period_is_out_of_range(
    detector, aerial_image, options
):
    results = run_stream(detector, [aerial_image] * 3, track=False, **options)
    assert list_survey_indices(results) == [0, 1, 2]
    assert results[-1].records() == detector(aerial_image).records()


def test_conf_does_not_change_the_followed_detections_above_it(detector, aerial_image):
    unfiltered, filtered = (
        run_stream(detector, [aerial_image] * 3, conf=conf, track=False)[-1] for conf in (0, 0.5)
    )
    assert len(unfiltered) > len(filtered) > 0
    assert unfiltered[unfiltered.scores >= 0.5].records() == filtered.records()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("size", [(1, 1), (999, 4), (48, 40), (320, 200), (2100, 90)])
def test_frames_of_any_size_are_followed_with_and_without_objects(detector, aerial_image, size):
    width, height = size
    noise = np.random.default_rng(0).integers(90, 130, (30, 300, 1), np.uint8)
    texture = cv2.cvtColor(cv2.resize(noise, (2400, 240)), cv2.COLOR_GRAY2BGR)
    for scene in (texture, np.hstack([aerial_image[150:]] * 2)):
        images = [scene[:height, index:][:, :width] for index in range(SWEEP_FRAMES + 3)]
        for detections in run_stream(detector, images, conf=0):
            assert ((detections.boxes >= 0) & (detections.boxes <= size * 2)).all()
