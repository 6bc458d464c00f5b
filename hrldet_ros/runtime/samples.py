"""Synthetic frames for tracing and parity checks."""

import cv2

from hrldet_ros.common.arrays import Image
from hrldet_ros.data.synthetic_scene import SyntheticScene


def create_synthetic_frames(size: tuple[int, int], count: int = 2) -> list[Image]:
    """`count` views of the synthetic scene at `size`, for when the user gives no images."""
    scene = SyntheticScene()
    return [cv2.resize(scene.render_view((i + 1) / (count + 1)).image, size) for i in range(count)]
