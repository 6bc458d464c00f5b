import cv2
import numpy as np
from drone_files import MarkerDetector
from helpers import create_detections

from hrldet_ros import Stream
from hrldet_ros.tracking.motion import CameraMotion
from hrldet_ros.tracking.tracker import Tracker

IDENTITY = np.eye(2, 3)
FRAME_PERIOD_NS = 40_000_000


def draw_markers(background, centers):
    """Darken `background`, so that `MarkerDetector` detects only the markers."""
    image = background // 2
    for center in centers:
        cv2.circle(image, center, 3, (255, 255, 255), -1)
    return image


def test_camera_motion_recovers_a_known_warp(aerial_image):
    height, width = aerial_image.shape[:2]
    warp = cv2.getRotationMatrix2D((width / 2, height / 2), 2, 1.03)
    warp[:, 2] += (50, -30)
    motion = CameraMotion()
    np.testing.assert_array_equal(motion(aerial_image), IDENTITY)
    actual = motion(cv2.warpAffine(aerial_image, warp, (width, height)))
    points = np.array([[200, 200, 1], [width - 200, height - 200, 1]]).T
    np.testing.assert_allclose(actual @ points, warp @ points, atol=3)


def test_featureless_image_gives_the_identity_transform():
    motion = CameraMotion()
    for shape in ((90, 160, 3), (90, 160, 3), (4, 999, 3)):
        np.testing.assert_array_equal(motion(np.zeros(shape, np.uint8)), IDENTITY)


def test_ids_persist_through_a_pan_of_several_box_widths(aerial_image):
    # The spacing equals the pan, so without motion compensation each ID would move to a neighbor.
    image = draw_markers(aerial_image, [(300 + 96 * index, 360) for index in range(6)])
    stream = Stream(MarkerDetector())
    first, second = stream(image[:, :-96], 0), stream(image[:, 96:], FRAME_PERIOD_NS)
    assert first.ids.tolist() == second.ids.tolist() == [1, 2, 3, 4, 5, 6]


def test_crossing_objects_keep_their_ids_through_a_gap():
    tracker = Tracker()
    for step in range(20):
        boxes = [[x, 0, x + 10, 20] for x in (4 * step, 80 - 4 * step) if step not in (9, 10, 11)]
        assert tracker(create_detections(boxes), IDENTITY, 0.04).tolist() == [1, 2][: len(boxes)]


def test_track_times_out_and_its_id_is_not_reused():
    tracker, box = Tracker(), create_detections([0, 0, 9, 9])
    tracker(box, IDENTITY, 0.1)
    for _ in range(20):
        tracker(create_detections([]), IDENTITY, 0.1)
    assert tracker(box, IDENTITY, 0.1).tolist() == [2]


def test_stills_have_no_ids_and_an_earlier_stamp_resets_the_tracker():
    stream, background = Stream(MarkerDetector()), np.zeros((90, 160, 3), np.uint8)
    left, right = (draw_markers(background, [(x, 45)]) for x in (20, 140))
    assert stream(left).ids is None
    frames = (left, FRAME_PERIOD_NS), (right, 2 * FRAME_PERIOD_NS), (right, 0)
    assert [stream(*frame).ids.tolist() for frame in frames] == [[1], [2], [1]]
