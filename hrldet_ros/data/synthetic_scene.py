"""A procedurally generated nadir view of a town, for the demo.

It exercises the pipeline, but does not measure accuracy on real images.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import cv2
import numpy as np

from hrldet_ros.common.arrays import Array, Image
from hrldet_ros.ops import boxes as bx

PIXELS_PER_METER = 12.0
VIEW_SIZE = (1280, 720)
_SCENE_SIZE = (2560, 1080)
_LANE_WIDTH = 3.6 * PIXELS_PER_METER
_VEHICLE_SIZES = {"car": (4.4, 1.8), "truck": (7.5, 2.4), "bus": (11.5, 2.6)}  # Meters.
_VEHICLE_COLORS = np.array(
    [(235, 235, 232), (38, 36, 34), (170, 168, 165), (45, 42, 175), (150, 85, 40), (60, 175, 215)]
)
_GLASS_COLOR = (52, 44, 38)


@dataclass(frozen=True, eq=False)
class SceneView:
    image: Image
    boxes: Array
    """(N, 4) xyxy of the vehicles, in this view's pixels; some cross its edge."""
    labels: tuple[str, ...]
    center: Array
    """(2,) xy of the view's center, in scene pixels."""


class SyntheticScene:
    """Fields, roads, roofs, trees and stationary vehicles, determined by the random `seed`."""

    def __init__(self, seed: int = 0) -> None:
        self._rng = rng = np.random.default_rng(seed)
        self._boxes: list[Array] = []
        self._labels: list[str] = []
        grass = rng.uniform((60, 105, 80), (85, 135, 120))
        ground = grass + self._create_noise(24, 12) + self._create_noise(200, 6)
        self._world = ground.clip(0, 255).astype("u1")
        for _ in range(30):
            self._draw_building()
        for _ in range(160):
            self._draw_tree()
        roads = [((1280.0, y + rng.uniform(-40, 40)), rng.uniform(-4, 4)) for y in (360, 740)]
        roads += [((x + rng.uniform(-150, 150), 540.0), rng.uniform(65, 115)) for x in (600, 1800)]
        for center, angle in roads:
            self._draw_road(np.array(center), angle)
        for center, angle in roads:
            self._draw_traffic(np.array(center), angle)
        blurred = cv2.GaussianBlur(self._world, (0, 0), 0.7)
        self._world = (blurred + self._create_noise(1280, 3)).clip(0, 255).astype("u1")

    def render_view(self, progress: float) -> SceneView:
        """Return the view at `progress`, from 0 (the start of the flight) to 1 (its end)."""
        margin = np.subtract(_SCENE_SIZE, VIEW_SIZE)
        left, top = (margin * (progress, 0.5 + 0.3 * np.sin(2 * np.pi * progress))).astype(int)
        boxes = np.array(self._boxes, np.float32) - np.array([left, top] * 2, np.float32)
        visible_areas = bx.compute_areas(bx.clip_boxes(boxes, *VIEW_SIZE))
        visible = np.flatnonzero(visible_areas > 0.4 * bx.compute_areas(boxes))
        image = self._world[top : top + VIEW_SIZE[1], left : left + VIEW_SIZE[0]].copy()
        center = np.divide(VIEW_SIZE, 2) + np.array([left, top])
        return SceneView(image, boxes[visible], tuple(self._labels[i] for i in visible), center)

    def render_flight(self, frame_count: int) -> Iterator[SceneView]:
        return (self.render_view(progress) for progress in np.linspace(0, 1, frame_count))

    def _create_noise(self, cell_count: int, sigma: float) -> Array:
        coarse = self._rng.normal(0, sigma, (cell_count // 2, cell_count)).astype(np.float32)
        return cv2.resize(coarse, _SCENE_SIZE, interpolation=cv2.INTER_CUBIC)[..., None]

    def _fill_rectangle(self, center: Array, size: Array, angle: float, color: Array) -> None:
        corners = cv2.boxPoints((center.tolist(), size.tolist(), angle))
        points = (corners * 16).astype(np.int32)
        cv2.fillConvexPoly(self._world, points, color.tolist(), cv2.LINE_AA, 4)

    def _draw_building(self) -> None:
        rng = self._rng
        center, size = rng.uniform(0, _SCENE_SIZE), rng.uniform(90, 200, 2)
        angle, roof = rng.uniform(-8, 8), rng.uniform((70, 80, 110), (150, 150, 180))
        self._fill_rectangle(center + 9, size, angle, np.array([45, 58, 50]))
        self._fill_rectangle(center, size, angle, roof)
        slope_center = center + _get_direction(angle) * size[0] / 4
        self._fill_rectangle(slope_center, size * (0.5, 1), angle, roof * 0.85)

    def _draw_tree(self) -> None:
        rng = self._rng
        center = rng.uniform(0, _SCENE_SIZE)
        for shade in np.linspace(0.55, 1.15, 14):
            x, y = (center + rng.normal(0, 9, 2)).astype(int).tolist()
            color = (np.array([48, 100, 58]) * shade).tolist()
            cv2.circle(self._world, (x, y), int(rng.uniform(5, 9) / shade), color, -1, cv2.LINE_AA)

    def _draw_road(self, center: Array, angle: float) -> None:
        self._fill_rectangle(center, np.array([3000, 2 * _LANE_WIDTH + 22]), angle, np.full(3, 165))
        self._fill_rectangle(
            center, np.array([3000, 2 * _LANE_WIDTH]), angle, np.array([112, 108, 106])
        )
        for offset in range(-1500, 1500, 72):
            dash_center = center + _get_direction(angle) * offset
            self._fill_rectangle(dash_center, np.array([32, 1]), angle, np.full(3, 225))

    def _draw_traffic(self, center: Array, angle: float) -> None:
        for heading in (angle, angle + 180):
            for offset in self._rng.uniform(-1300, 1300, 11):
                position = center + _get_direction(heading) * offset
                position += _get_direction(heading + 90) * _LANE_WIDTH / 2
                label = str(self._rng.choice(list(_VEHICLE_SIZES), p=(0.8, 0.12, 0.08)))
                self._draw_vehicle(label, position, heading + self._rng.uniform(-3, 3))

    def _draw_vehicle(self, label: str, center: Array, angle: float) -> None:
        size = np.array(_VEHICLE_SIZES[label]) * PIXELS_PER_METER * self._rng.uniform(0.92, 1.08)
        corners = cv2.boxPoints((center.tolist(), size.tolist(), angle))
        box = np.concatenate([corners.min(0), corners.max(0)])
        padded_box = box[None] + (-6, -6, 6, 6)
        if bx.compute_intersections(padded_box, np.reshape(self._boxes, (-1, 4))).any():
            return
        paint, glass = self._rng.choice(_VEHICLE_COLORS), np.array(_GLASS_COLOR)
        # Longitudinal offset, length and width, as fractions of the vehicle's size, and color.
        parts = {
            "car": [(-0.06, 0.62, 0.8, glass), (-0.09, 0.36, 0.72, paint)],
            "truck": [(0.42, 0.07, 0.85, glass), (-0.13, 0.72, 1.0, np.full(3, 205))],
            "bus": [(0.47, 0.04, 0.9, glass), (-0.2, 0.2, 0.55, paint * 0.7 + 40)],
        }[label]
        self._fill_rectangle(center + 3, size, angle, np.full(3, 58))
        self._fill_rectangle(center, size * (1, 0.8), angle, paint * 0.9)
        self._fill_rectangle(center, size * (0.92, 1), angle, paint)
        for offset, length, width, color in parts:
            position = center + _get_direction(angle) * offset * size[0]
            self._fill_rectangle(position, size * (length, width), angle, color)
        self._boxes.append(box)
        self._labels.append(label)


def _get_direction(degrees: float) -> Array:
    return np.array([np.cos(np.radians(degrees)), np.sin(np.radians(degrees))])
