"""The operations of the frame pipeline that differ between a CPU and a GPU, and the CPU's."""

from collections.abc import Sequence
from typing import Protocol, cast

import numpy as np

from hrldet_ros.common.arrays import Array, ArrayOrTensor
from hrldet_ros.ops import boxes as bx
from hrldet_ros.ops import image_transforms

Size = tuple[int, int]


class ArrayOps(Protocol):
    """An implementation may drop invalid rows, or keep them as padding to keep shapes static."""

    def create_constant(self, values: Array) -> ArrayOrTensor: ...

    def resize_image(self, image: ArrayOrTensor, sizes: Sequence[Size]) -> ArrayOrTensor:
        """Resize the (H, W, 3) `image` bilinearly to each (width, height) of `sizes` in turn."""

    def crop_zoom_windows(
        self, image: ArrayOrTensor, corners: ArrayOrTensor, scale: float
    ) -> ArrayOrTensor:
        """(N, height, width, 3) the windows with the (N, 2) top-left `corners`."""

    def crop_glimpses(
        self, image: ArrayOrTensor, windows: ArrayOrTensor, side: int
    ) -> ArrayOrTensor:
        """(N, side, side, 3) the (N, 4) xyxy `windows`, padded outside the image."""

    def count_rows(self, is_valid: ArrayOrTensor) -> int:
        """How many leading rows to process, where the valid rows come first."""

    def read_condition(self, condition: ArrayOrTensor) -> bool:
        """The value of a rarely true scalar. It may be assumed false, and checked later."""

    def select_top_k(self, values: ArrayOrTensor, count: int, minimum: float) -> ArrayOrTensor:
        """Indices of the `count` highest `values`, highest first, with ties in input order.
        Those below `minimum` are invalid."""

    def run_nms(
        self, boxes: ArrayOrTensor, is_valid: ArrayOrTensor, iou: float, classes: ArrayOrTensor
    ) -> ArrayOrTensor:
        """(N,) keep mask of greedy NMS over `boxes`, best first; per class unless it is None."""


class CpuOps:
    """NumPy and OpenCV. Invalid rows are dropped."""

    create_constant = staticmethod(np.asarray)
    read_condition = staticmethod(bool)
    resize_image = staticmethod(image_transforms.resize_image)
    crop_zoom_windows = staticmethod(image_transforms.crop_zoom_windows)
    crop_glimpses = staticmethod(image_transforms.crop_glimpses)

    def count_rows(self, is_valid: Array) -> int:
        return int(np.count_nonzero(is_valid))

    def select_top_k(self, values: Array, count: int, minimum: float) -> Array:
        rows = np.flatnonzero(values >= minimum)
        return rows[np.argsort(-values[rows], kind="stable")[:count]]

    def run_nms(self, boxes: Array, is_valid: Array, iou: float, classes: Array | None) -> Array:
        rows, is_kept = np.flatnonzero(is_valid), np.zeros(len(boxes), bool)
        classes = None if classes is None else classes[rows]
        is_kept[rows[bx.run_nms(boxes[rows], -rows, iou, classes)]] = True
        return is_kept


CPU_OPS = cast(ArrayOps, CpuOps())
