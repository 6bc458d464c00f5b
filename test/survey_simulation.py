"""Simulated out-and-back surveys of the synthetic scene, for map merging tests and benchmarks."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import cv2
import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial.transform import Rotation

from hrldet_ros.data.synthetic_flight import ORIGIN
from hrldet_ros.data.synthetic_scene import PIXELS_PER_METER, SyntheticScene
from hrldet_ros.geolocation.camera import OPTICAL_TO_CAMERA, Intrinsics
from hrldet_ros.geolocation.object_map import MapObject, ObjectMap
from hrldet_ros.geolocation.projection import CameraView
from hrldet_ros.geolocation.reference import GeodeticReference
from hrldet_ros.ops import boxes as bx
from hrldet_ros.structures.detections import Detections
from hrldet_ros.structures.frame import NANOSECONDS_PER_SECOND
from hrldet_ros.tracking.motion import CameraMotion
from hrldet_ros.tracking.tracker import Tracker

LABELS = ("car", "van", "truck", "bus", "pedestrian", "people")
REFERENCE = GeodeticReference(*ORIGIN)
CAR_SIZE = np.array([4.4, 1.8])
MOVING_COLORS = ((200, 40, 200), (200, 200, 30), (30, 220, 30))
PIXELS_TO_METERS = np.array([1, -1]) / PIXELS_PER_METER
CORNERS = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]) / 2


class Site(SyntheticScene):
    """`layout`: `town`; `parking`, the town with rows of identical cars 2.6 m apart; `rows`, those
    rows on featureless ground; or `water`, a few scattered objects on featureless ground."""

    def __init__(self, layout: str, seed: int) -> None:
        super().__init__(seed)
        if layout in ("rows", "water"):
            self._world[:], self._boxes, self._labels = (110, 95, 70), [], []
        if layout == "water":
            for _ in range(8):
                self._draw_vehicle("car", self._rng.uniform((200, 200), (2300, 900)), 0)
        if layout in ("parking", "rows"):
            self._draw_parking_lot(has_markings=layout == "parking")
        self.image, self.labels = self._world, self._labels
        self.boxes = np.array(self._boxes)
        self.positions = bx.get_centers(self.boxes) * PIXELS_TO_METERS
        self.sizes = bx.get_sizes(self.boxes) / PIXELS_PER_METER

    def _draw_parking_lot(self, has_markings: bool) -> None:
        lot = np.array([800, 300, 1700, 780])
        if has_markings:
            is_kept = bx.compute_intersections(np.array(self._boxes), lot[None])[:, 0] == 0
            self._boxes = [box for box, kept in zip(self._boxes, is_kept, strict=True) if kept]
            self._labels = [name for name, kept in zip(self._labels, is_kept, strict=True) if kept]
            self._fill_rectangle(bx.get_centers(lot), bx.get_sizes(lot), 0, np.full(3, 108))
        size, spacing = CAR_SIZE[::-1] * PIXELS_PER_METER, 2.6 * PIXELS_PER_METER
        for top in (380, 540, 700):
            for column in range(self._rng.integers(14, 24)):
                center = np.array([880 + spacing * column, top])
                if has_markings:
                    line = center + np.array([spacing / 2, 0])
                    self._fill_rectangle(line, np.array([1, 64]), 0, np.full(3, 225))
                self._fill_rectangle(center, size, 0, np.full(3, 232))
                self._fill_rectangle(center, size * (0.8, 0.62), 0, np.full(3, 45))
                self._fill_rectangle(center, size * (0.72, 0.36), 0, np.full(3, 232))
                self._boxes.append(bx.from_centers_and_sizes(center, size))
                self._labels.append("car")


@dataclass(frozen=True)
class Survey:
    layout: str = "town"
    seed: int = 0
    frame_rate: float = 0.5
    """Below 1 Hz the frames are stills."""
    error_model: str = "correlated"
    """`correlated` over 20 s, `independent` per frame, or a constant `bias` per pass."""
    gnss_sigma: float = 2.0
    """Per axis, metres. Height, tilt and heading have errors of 1 m, 0.7 and 2 degrees."""
    stated_sigma: float = 2.0
    image_size: tuple[int, int] = (1280, 720)
    pitch: float = 90.0
    ground_height: float = 0.0
    """The telemetry assumes level ground at 0."""
    ground_slope: float = 0.0
    return_heading_error: float = 0.0
    """Degrees."""
    moving_count: int = 0
    recall: float = 0.85
    """Of the synthetic detector, which also gives a fifth of the cars the label van."""


@dataclass(frozen=True)
class SimulatedFrame:
    image: np.ndarray
    view: CameraView
    """As the telemetry reports it."""
    stamp: int
    boxes: np.ndarray
    indices: np.ndarray
    """Of each box in the site's vehicles. Moving cars follow those."""


def create_view(east: float, north: float, yaw: float = 90.0, **fields) -> CameraView:
    """A nadir view of 64 m by 48 m from 40 m. `yaw` is counter-clockwise from east."""
    intrinsics = Intrinsics.from_focal_length((640, 480), 400)
    rotation = Rotation.from_euler("ZY", (yaw, 90), degrees=True).as_matrix()
    return CameraView(intrinsics, np.array([east, north, 40.0]), rotation, REFERENCE, **fields)


def create_detections(view: CameraView, boxes, labels, scores=0.9, ids=None) -> Detections:
    boxes = np.reshape(boxes, (-1, 4)).astype(np.float32)
    classes = np.array([LABELS.index(label) for label in labels], int)
    scores, ground = np.broadcast_to(scores, len(boxes)), view.locate_boxes(boxes)
    return Detections(boxes, scores, classes, LABELS, ids=ids, ground=ground)


def compute_homography(view: CameraView, height: float = 0.0, slope: float = 0.0) -> np.ndarray:
    """From east and north on the plane `z = height + slope * (north + 45)` to pixels."""
    plane = np.array([[1, 0, 0], [0, 1, 0], [0, slope, height + 45 * slope]], float)
    plane[:, 2] -= view.position
    return view.intrinsics.matrix @ OPTICAL_TO_CAMERA.T @ view.rotation.T @ plane


def render_ground(texture: np.ndarray, view: CameraView, homography: np.ndarray) -> np.ndarray:
    """`texture` has its top-left corner at the origin."""
    matrix = homography @ np.diag([*PIXELS_TO_METERS, 1])
    return cv2.warpPerspective(
        texture, matrix, view.intrinsics.image_size, borderValue=(110, 95, 70)
    )


def project_boxes(view: CameraView, homography: np.ndarray, positions, sizes):
    """Boxes of the rectangles on the ground that are 40% inside the image, and their indices."""
    corners = positions[:, None] + sizes[:, None] * CORNERS
    pixels = cv2.perspectiveTransform(corners.reshape(1, -1, 2), homography).reshape(-1, 4, 2)
    boxes = np.hstack([pixels.min(1), pixels.max(1)])
    clipped = bx.clip_boxes(boxes, *view.intrinsics.image_size)
    is_ahead = (np.column_stack([positions, np.ones(len(boxes))]) @ homography[2]) > 0
    indices = np.flatnonzero(is_ahead & (bx.compute_areas(clipped) > 0.4 * bx.compute_areas(boxes)))
    return clipped[indices], indices


def simulate_frames(survey: Survey, site: Site) -> Iterator[SimulatedFrame]:
    """East at 8 m/s and 60 m, then back 20 m further south with the nose turned."""
    rng = np.random.default_rng([survey.seed, 1])
    eastings = np.arange(20, 195, 8 / survey.frame_rate)
    intrinsics = Intrinsics.from_focal_length(survey.image_size, survey.image_size[0] * 0.5625)
    sigmas = np.array([survey.gnss_sigma, survey.gnss_sigma, 1, *np.radians([0.7, 0.7, 2])])
    correlation = {"independent": 0, "bias": 1}.get(
        survey.error_model, np.exp(-1 / (20 * survey.frame_rate))
    )
    moving_starts = np.array([(30, -12), (170, -70), (60, -80)])[: survey.moving_count]
    moving_velocities = np.array([(5, 0), (-7, 0), (3, 0)])[: survey.moving_count]
    errors, seconds = rng.normal(0, sigmas), 0.0
    for is_return, (north, yaw) in enumerate(((-35, 0), (-55, 180))):
        if is_return:
            seconds += 8
            retained = 0 if correlation == 1 else correlation ** (8 * survey.frame_rate)
            errors = retained * errors + (1 - retained**2) ** 0.5 * rng.normal(0, sigmas)
        rotation = Rotation.from_euler("ZY", (yaw, survey.pitch), degrees=True)
        for east in eastings[:: -1 if is_return else 1]:
            seconds += 1 / survey.frame_rate
            errors = correlation * errors + (1 - correlation**2) ** 0.5 * rng.normal(0, sigmas)
            actual = CameraView(intrinsics, np.array([east, north, 60.0]), rotation.as_matrix())
            homography = compute_homography(actual, survey.ground_height, survey.ground_slope)
            image = render_ground(site.image, actual, homography)
            # The moving cars have left before the return pass.
            moving = (moving_starts + moving_velocities * seconds)[: 0 if is_return else None]
            positions = np.vstack([site.positions, moving])
            sizes = np.vstack([site.sizes, np.tile(CAR_SIZE, (len(moving), 1))])
            boxes, indices = project_boxes(actual, homography, positions, sizes)
            for box, index in zip(boxes.astype(int), indices - len(site.positions), strict=True):
                if index >= 0:
                    cv2.rectangle(image, box[:2], box[2:], MOVING_COLORS[index], -1)
            heading_error = Rotation.from_euler(
                "z", is_return * survey.return_heading_error, degrees=True
            )
            reported = replace(
                actual,
                position=actual.position + errors[:3],
                rotation=(heading_error * Rotation.from_rotvec(errors[3:]) * rotation).as_matrix(),
                reference=REFERENCE,
                position_sigma=survey.stated_sigma,
            )
            yield SimulatedFrame(
                image, reported, round(seconds * NANOSECONDS_PER_SECOND), boxes, indices
            )


def map_survey(survey: Survey) -> tuple[list[MapObject], np.ndarray]:
    """Run a synthetic detector, the tracker and the map. Also returns (N, 2) positions of the
    static objects that were detected at least once."""
    site, rng = Site(survey.layout, survey.seed), np.random.default_rng([survey.seed, 2])
    object_map, tracker, motion, detected = ObjectMap(), Tracker(), CameraMotion(), set()
    labels = np.array([*site.labels, *["car"] * survey.moving_count])
    is_video, previous_stamp = survey.frame_rate >= 1, 0
    for index, frame in enumerate(simulate_frames(survey, site)):
        is_detected = rng.random(len(frame.boxes)) < survey.recall
        boxes, indices = frame.boxes[is_detected], frame.indices[is_detected]
        boxes = boxes + rng.normal(0, 0.05, boxes.shape) * np.tile(bx.get_sizes(boxes), 2)
        is_confused = (labels[indices] == "car") & (rng.random(len(boxes)) < 0.2)
        detections = create_detections(
            frame.view,
            bx.clip_boxes(boxes, *survey.image_size),
            np.where(is_confused, "van", labels[indices]),
            rng.uniform(0.5, 0.9, len(boxes)),
        )
        if is_video:
            seconds = (frame.stamp - previous_stamp) / NANOSECONDS_PER_SECOND
            previous_stamp = frame.stamp
            ids = tracker(detections, motion(frame.image), seconds)
            detections = replace(detections, ids=ids)
        object_map.add_frame(detections, frame.image, index, frame.stamp if is_video else None, 1)
        detected.update(indices[indices < len(site.positions)].tolist())
    return object_map.compute_objects(), site.positions[sorted(detected)]


def match_to_ground_truth(
    positions: np.ndarray, ground_truth: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Indices into both, by the least sum of distances after the common shift is removed."""
    differences = positions[:, None] - ground_truth
    shifts = np.stack(np.meshgrid(*[np.arange(-7, 7.1, 0.5)] * 2), -1).reshape(-1, 2)
    costs = [np.linalg.norm(differences - s, axis=2).min(1).clip(0, 3).sum() for s in shifts]
    distances = np.linalg.norm(differences - shifts[np.argmin(costs)], axis=2)
    return linear_sum_assignment(distances.clip(0, 8) ** 2)


def compute_squared_errors(objects: list[MapObject], ground_truth: np.ndarray) -> np.ndarray:
    """Squared Mahalanobis distance of each paired object. 5.99 bounds the 95% ellipse."""
    positions = REFERENCE.to_local(np.array([(o.latitude, o.longitude) for o in objects]))
    rows, columns = match_to_ground_truth(positions, ground_truth)
    errors = (positions[rows] - ground_truth[columns])[..., None]
    covariances = np.array([objects[row].covariance for row in rows])
    return (errors.swapaxes(1, 2) @ np.linalg.solve(covariances, errors)).ravel()
