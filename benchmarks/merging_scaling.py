"""CPU time and memory of `ObjectMap` against the size of a simulated flight.

python benchmarks/merging_scaling.py                   # Every case, each in its own process.
python benchmarks/merging_scaling.py PATTERN FRAMES    # survey, hover, video or video-hover.

Frames are 1280x720, with 50 cars each. Rendering is not timed. Memory is the growth of the peak.
"""

import resource
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
from scipy.spatial import KDTree

from hrldet_ros.geolocation import merging  # noqa: F401  Excludes its import from the timing.
from hrldet_ros.geolocation.camera import Intrinsics
from hrldet_ros.geolocation.object_map import ObjectMap
from hrldet_ros.structures.frame import NANOSECONDS_PER_SECOND

sys.path.insert(0, str(Path(__file__).parents[1] / "test"))
import survey_simulation as simulation

PATTERNS = ("survey", "hover", "video", "video-hover")
INTRINSICS = Intrinsics.from_focal_length((1280, 720), 480)
FOOTPRINT_AREA = 106.7 * 60
TEXTURE_RESOLUTION = 2  # Pixels per meter.


def create_path(pattern: str, frame_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Positions (N, 2) and yaws (N,). A survey has 70% forward overlap and 60% side overlap."""
    indices = np.arange(frame_count)
    if pattern.endswith("hover"):
        return np.full((frame_count, 2), (80.0, -80.0)), 0 * indices
    step = 8 / 30 if pattern == "video" else 18
    rows, columns = np.divmod(indices, leg_length := round(np.sqrt(frame_count * 42 / step)))
    columns = np.where(rows % 2, leg_length - 1 - columns, columns)
    return np.column_stack([80 + step * columns, -80 - 42.0 * rows]), 180 * (rows % 2)


def measure_case(pattern: str, frame_count: int) -> None:
    cv2.setNumThreads(1)
    rng, (cameras, yaws) = np.random.default_rng(0), create_path(pattern, frame_count)
    extent, spacing = np.abs(cameras).max(0) + 80, np.sqrt(FOOTPRINT_AREA / 50)
    shape = (extent[::-1] * TEXTURE_RESOLUTION).astype(int)
    texture = rng.integers(40, 200, shape, np.uint8)
    cars = np.stack(np.meshgrid(*(np.arange(0, side, spacing) for side in extent)), -1)
    cars = (cars.reshape(-1, 2) + rng.uniform(-3, 3, (cars.size // 2, 2))) * (1, -1)
    tree, sizes = KDTree(cars), np.broadcast_to(simulation.CAR_SIZE, cars.shape)
    object_map, visible_ids, sighting_count, add_seconds = ObjectMap(), set(), 0, 0.0
    initial_memory, errors = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, np.zeros(2)
    is_video = pattern.startswith("video")
    correlation = np.exp(-1 / 600) if is_video else 0
    for index, (camera, yaw) in enumerate(zip(cameras, yaws, strict=True)):
        view = replace(
            simulation.create_view(*camera, yaw, position_sigma=2), intrinsics=INTRINSICS
        )
        homography = simulation.compute_homography(view)
        matrix = homography @ np.diag([1 / TEXTURE_RESOLUTION, -1 / TEXTURE_RESOLUTION, 1])
        image = cv2.cvtColor(cv2.warpPerspective(texture, matrix, (1280, 720)), cv2.COLOR_GRAY2BGR)
        nearby = np.array(tree.query_ball_point(camera, 70))
        boxes, rows = simulation.project_boxes(view, homography, cars[nearby], sizes[nearby])
        errors = correlation * errors + np.sqrt(1 - correlation**2) * rng.normal(0, 2, 2)
        detections = simulation.create_detections(
            replace(view, position=view.position + np.append(errors, 0)),
            boxes + rng.normal(0, 1, boxes.shape),
            ["car"] * len(boxes),
            ids=nearby[rows] + len(cars) * (index // 300) if is_video else None,
        )
        visible_ids.update(nearby[rows].tolist())
        sighting_count += len(boxes)
        start = time.process_time()
        object_map.add_frame(detections, image, index, index * NANOSECONDS_PER_SECOND // 30, 1)
        add_seconds += time.process_time() - start
    start = time.process_time()
    object_count = len(object_map.compute_objects())
    merge_seconds = time.process_time() - start
    megabytes = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - initial_memory) / 1024
    print(
        f"{pattern} | {frame_count} | {sighting_count} | {object_count}/{len(visible_ids)} | "
        f"{1000 * add_seconds / frame_count:.2f} | {merge_seconds:.2f} | {megabytes:.0f}"
    )


def main() -> None:
    if len(sys.argv) > 1:
        return measure_case(sys.argv[1], int(sys.argv[2]))
    print("pattern | frames | sightings | objects/true | add_frame ms | merge s | MB", flush=True)
    for pattern in PATTERNS:
        for frame_count in ("200", "2000"):
            subprocess.run([sys.executable, __file__, pattern, frame_count], check=True)


if __name__ == "__main__":
    main()
