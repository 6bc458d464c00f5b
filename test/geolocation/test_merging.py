"""One row per object: simulated surveys, and each rule of the merge on a few frames."""

from dataclasses import replace
from statistics import NormalDist

import cv2
import numpy as np
import pytest
from survey_simulation import (
    CAR_SIZE,
    REFERENCE,
    Survey,
    compute_homography,
    compute_squared_errors,
    create_detections,
    create_view,
    map_survey,
    project_boxes,
)

from hrldet_ros.geolocation.constellations import match_constellations
from hrldet_ros.geolocation.object_map import ObjectMap
from hrldet_ros.geolocation.reference import GeodeticReference
from hrldet_ros.structures.frame import NANOSECONDS_PER_SECOND

WHITE, RED = (235, 235, 235), (30, 30, 200)


def add_frame(
    object_map, view, positions, labels=None, color=WHITE, error=(0, 0), index=0, run=1, **fields
):
    """Add a frame of cars on featureless ground. Video, with `ids`, has 10 frames per second."""
    image = np.full((480, 640, 3), 90, np.uint8)
    boxes = np.zeros((0, 4))
    if len(positions):
        sizes = np.tile(CAR_SIZE, (len(positions), 1))
        boxes = project_boxes(view, compute_homography(view), np.array(positions, float), sizes)[0]
    for box in boxes.astype(int):
        cv2.rectangle(image, box[:2], box[2:], color, -1)
    view = replace(view, position=view.position + np.append(error, 0))
    detections = create_detections(view, boxes, labels or ["car"] * len(boxes), **fields)
    stamp = index * NANOSECONDS_PER_SECOND // 10 if "ids" in fields else None
    object_map.add_frame(detections, image, index, stamp, run)


def map_stills(*frames):
    """Each of `frames` holds the arguments of `add_frame` for one still from the origin."""
    object_map = ObjectMap()
    for index, arguments in enumerate(frames):
        add_frame(object_map, create_view(0, 0), index=index, **arguments)
    return object_map.compute_objects()


@pytest.mark.parametrize(
    "survey",
    [
        Survey("town", 11, error_model="independent"),
        Survey("town", 12, return_heading_error=180),
        Survey("town", 13, pitch=50),
        Survey("parking", 14, error_model="bias"),
        Survey("parking", 15, ground_slope=0.15),
        Survey("water", 16),
        Survey("town", 17, frame_rate=4, error_model="independent"),
        Survey("parking", 18, frame_rate=5),
    ],
    ids=lambda survey: f"{survey.layout}-{survey.seed}",
)
def test_survey_count_is_within_5_percent_and_positions_are_within_their_ellipses(survey):
    objects, ground_truth = map_survey(survey)
    assert len(objects) == pytest.approx(len(ground_truth), rel=0.05)
    assert np.median(compute_squared_errors(objects, ground_truth)) < 5.99
    assert len({(o.run, o.id) for o in objects}) == len(objects)


@pytest.mark.parametrize("frame_rate", [0.5, 4])
def test_each_moving_car_of_a_survey_is_one_row(frame_rate):
    objects, ground_truth = map_survey(Survey("town", 19, frame_rate, moving_count=3, recall=1))
    assert (sum(o.is_moving for o in objects), len(objects)) == (3, len(ground_truth) + 3)


@pytest.mark.parametrize("seed", range(5))
def test_two_boxes_of_one_frame_are_never_one_object(seed):
    rng = np.random.default_rng(seed)
    counts = rng.integers(0, 7, 6)
    objects = map_stills(*({"positions": rng.uniform(-2, 2, (count, 2))} for count in counts))
    assert len(objects) >= counts.max()
    assert max(o.sightings for o in objects) <= np.count_nonzero(counts)
    assert sum(o.sightings for o in objects) == counts.sum()


def test_a_box_with_two_labels_is_one_detection():
    frame = {"positions": [(0, 0), (0.1, 0)], "labels": ["van", "car"], "scores": [0.5, 0.8]}
    assert [(o.label, o.sightings) for o in map_stills(frame, frame)] == [("car", 2)]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["car", "van", "car"], ["car"]),
        (["people", "pedestrian", "pedestrian"], ["pedestrian"]),
        (["car", "pedestrian", "car"], ["car", "pedestrian"]),
    ],
)
def test_only_confusable_labels_merge(labels, expected):
    objects = map_stills(*({"positions": [(0, 0)], "labels": [label]} for label in labels))
    assert [o.label for o in objects] == expected


@pytest.mark.parametrize(("color", "expected"), [((200, 200, 200), 1), (RED, 2)])
def test_color_separates_objects_within_the_uncertainty(color, expected):
    objects = map_stills({"positions": [(0, 0)]}, {"positions": [(1, 0)], "color": color})
    assert len(objects) == expected


@pytest.mark.parametrize(("east", "expected"), [(5, 0.225), (80, 0.9)])
def test_empty_frames_lower_the_score_only_where_they_cover_the_object(east, expected):
    object_map = ObjectMap()
    add_frame(object_map, create_view(0, 0), [(0, 0)])
    for index in range(1, 6):
        add_frame(object_map, create_view(east, index), [], index=index)
    assert [o.score for o in object_map.compute_objects()] == [expected]


def test_repeated_sightings_do_not_reduce_the_uncertainty():
    frame = {"positions": [(0, 0), (9, 3), (-5, 12)], "error": (1.5, -1)}
    for once, repeated in zip(map_stills(frame), map_stills(*[frame] * 30), strict=True):
        assert repeated.sightings == 30
        np.testing.assert_allclose(repeated.covariance, once.covariance, atol=1e-4)
        assert (repeated.east, repeated.north) == pytest.approx((once.east, once.north), abs=0.02)


def test_detections_alone_register_frames_and_reveal_an_understated_error():
    rng, object_map = np.random.default_rng(0), ObjectMap()
    cars = [(-20, 3), (-9, -14), (-9, -11.4), (4, 7), (4, 9.6), (4, 12.2), (17, -6), (22, 15)]
    view = create_view(0, 0, position_sigma=1)
    quantiles = [NormalDist(0, 2).inv_cdf((index + 0.5) / 20) for index in range(20)]
    for index, error in enumerate(zip(quantiles, rng.permutation(quantiles), strict=True)):
        add_frame(object_map, view, cars, error=error, index=index)
    objects = object_map.compute_objects()
    assert [o.sightings for o in objects] == [20] * len(cars)
    errors = np.array([(o.east, o.north) for o in objects]) - cars
    assert errors.std(0).max() < 0.2
    assert min(o.covariance.diagonal().min() for o in objects) > 2.5  # Stated: 1. Actual: 4.


@pytest.mark.parametrize(("is_regular", "expected"), [(False, 12), (True, 0)])
def test_a_regular_row_is_an_ambiguous_constellation(is_regular, expected):
    points = 2.6 * np.arange(12) + (0 if is_regular else 6j * np.sin(np.arange(12) ** 2))
    first, second = (array.ravel() for array in np.meshgrid(points, points + 2, indexing="ij"))
    matches = match_constellations(
        first, second, np.zeros(144), np.full(144, 0.2), np.array([3, 0.05, 0.07])
    )
    assert sorted(matches) == [13 * index for index in range(expected)]


@pytest.mark.parametrize(("speed", "is_moving"), [(0, False), (6, True)])
def test_a_fragmented_track_is_one_row(speed, is_moving):
    object_map = ObjectMap()
    for index in range(70):
        positions = [] if 25 <= index < 45 else [(-20 + speed * index / 10, 0)]
        ids = np.array([7 if index < 25 else 9] * len(positions), int)
        add_frame(object_map, create_view(0, 0), positions, index=index, ids=ids)
    (actual,) = object_map.compute_objects()
    assert (actual.id, actual.sightings, actual.is_moving) == (7, 50, is_moving)
    assert (actual.first_seen, actual.last_seen) == (0, 6.9)
    assert actual.east == pytest.approx(-20 + speed * actual.seen_at, abs=0.3)


def test_a_track_that_switches_objects_gives_two_rows_with_their_own_ids_and_crops():
    object_map = ObjectMap()
    for index in range(20):
        position, color = ((0, 0), WHITE) if index < 10 else ((0, 2.6), RED)
        view, ids = create_view(0, 0), np.array([4])
        add_frame(object_map, view, [position], color=color, index=index, ids=ids)
    objects = object_map.compute_objects()
    assert [(o.id, o.is_moving, o.crop_frame_name) for o in objects] == [
        (4, False, 0),
        (5, False, 10),
    ]
    for actual, expected in zip(objects, (WHITE, RED), strict=True):
        crop = cv2.imdecode(np.frombuffer(actual.crop, np.uint8), cv2.IMREAD_COLOR)
        np.testing.assert_allclose(crop[len(crop) // 2, len(crop) // 2], expected, atol=12)


def test_runs_merge_by_latitude_and_longitude_for_any_local_origin():
    object_map, ids = ObjectMap(), np.array([1])
    add_frame(object_map, create_view(0, 0), [(3, 4)], ids=ids)
    view = replace(create_view(100, 0), reference=replace(REFERENCE, anchor=(100.0, 0.0)))
    add_frame(object_map, view, [(103, 4)], ids=ids, run=2)
    (actual,) = object_map.compute_objects()
    assert (actual.run, actual.sightings, actual.east, actual.north) == (1, 2, 3, 4)
    expected = REFERENCE.to_geodetic(np.array([[3.0, 4]]))[0]
    np.testing.assert_allclose((actual.latitude, actual.longitude), expected, atol=1e-7, rtol=0)
    np.testing.assert_allclose(object_map.flight_path, [(47.3977, 8.5456)] * 2, atol=1e-7, rtol=0)


def test_distant_sites_keep_their_coordinates():
    object_map, sites = ObjectMap(), [(47.0, 8.0), (-47.0, -172.0), (10.0, 179.99999)]
    for index, site in enumerate(sites * 2):
        view = replace(create_view(0, 0), reference=GeodeticReference(*site))
        add_frame(object_map, view, [(0, 0)], index=index)
    actual = [(o.latitude, o.longitude) for o in object_map.compute_objects()]
    np.testing.assert_allclose(actual, sites, atol=1e-7, rtol=0)


def test_frames_without_a_fix_give_no_objects():
    object_map = ObjectMap()
    add_frame(object_map, replace(create_view(0, 0), reference=None), [(0, 0)], ids=np.array([1]))
    assert (object_map.compute_objects(), object_map.flight_path) == ([], [])
    assert object_map.count_omitted() == 1
