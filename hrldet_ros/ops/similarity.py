"""(2, 3) similarity transforms between the frames of a video."""

import numpy as np

from hrldet_ros.common.arrays import Array
from hrldet_ros.ops import boxes as bx


def compose_transforms(first: Array, second: Array) -> Array:
    """The transform that applies `first` and then `second`."""
    return np.asarray(second @ np.vstack([first, (0, 0, 1)]))


def transform_boxes(boxes: Array, transform: Array) -> Array:
    """Move and scale (N, 4) xyxy `boxes`. They stay axis-aligned."""
    centers = bx.get_centers(boxes) @ transform[:, :2].T + transform[:, 2]
    sizes = np.hypot(*transform[0, :2]) * bx.get_sizes(boxes)
    return np.asarray(bx.from_centers_and_sizes(centers, sizes), boxes.dtype)
