"""From a drone's conventions for lens and angles to those of `CameraView`."""

import cv2
import numpy as np

from hrldet_ros.common.arrays import Array
from hrldet_ros.geolocation.camera import OPTICAL_TO_CAMERA, Intrinsics
from hrldet_ros.io.drone.metadata import FrameMetadata

_STORED_TO_UPRIGHT = {
    1: [[1, 0], [0, 1]],
    2: [[-1, 0], [0, 1]],
    3: [[-1, 0], [0, -1]],
    4: [[1, 0], [0, -1]],
    5: [[0, 1], [1, 0]],
    6: [[0, -1], [1, 0]],
    7: [[0, -1], [-1, 0]],
    8: [[0, 1], [-1, 0]],
}
"""By EXIF orientation, for offsets (right, down) from the image's center."""


def create_camera(metadata: FrameMetadata, image_size: tuple[int, int]) -> tuple[Intrinsics, Array]:
    """The intrinsics and the (3, 3) rotation of the upright image, which has `image_size`.

    For a mirrored orientation the matrix includes the reflection.
    """
    lens, heading, pitch = metadata.lens, metadata.heading, metadata.pitch
    assert lens is not None and heading is not None and pitch is not None
    to_upright = np.eye(3)
    to_upright[:2, :2] = _STORED_TO_UPRIGHT[metadata.orientation]
    stored_width = image_size[0] if to_upright[0, 0] else image_size[1]
    matrix = Intrinsics.from_focal_length(image_size, lens.focal_length * stored_width).matrix
    matrix[:2, 2] += to_upright[:2, :2] @ lens.principal_offset * stored_width
    distortion = list(lens.distortion)
    if distortion:  # The tangential coefficients (p2, p1) transform as a vector.
        distortion[3], distortion[2] = to_upright[:2, :2] @ (distortion[3], distortion[2])
    forward, left, up = np.eye(3)
    rotation = np.eye(3)
    steps = (up, 90 - heading), (left, -pitch), (forward, metadata.roll), (up, -metadata.pan)
    for axis, degrees in steps:
        rotation = rotation @ cv2.Rodrigues(axis * np.radians(degrees))[0]
    rotation = rotation @ OPTICAL_TO_CAMERA @ to_upright.T @ OPTICAL_TO_CAMERA.T
    return Intrinsics(image_size, matrix, tuple(distortion)), rotation
