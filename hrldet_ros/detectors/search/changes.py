"""Finds where a video has new content: area that came into view, and unexplained motion."""

import cv2
import numpy as np

from hrldet_ros.common.arrays import Array, Image
from hrldet_ros.ops.similarity import compose_transforms

CHECK_SECONDS = 0.06
"""The minimum interval between compared frames, so that a moving object shifts by a few pixels."""
_MIN_STRIDE, _MAX_THUMBNAIL_SIDE = 4, 960
_CELL_SIDE = 4  # Thumbnail pixels.
_MIN_DIFFERENCE = 25  # Gray levels.
_MIN_CHANGED_PIXELS, _MAX_CHANGED_PIXELS = 6.0, 200.0  # Of the thumbnail, in one window.
_THRESHOLD_FACTOR = 2.0
_MIN_ENTERED_FRACTION = 0.2  # Of one window.
_KERNEL = np.ones((3, 3), np.uint8)


class ChangeMap:
    """Accumulates changes per cell of a grid, which moves with the camera."""

    def __init__(self, image: Image) -> None:
        self._stride = max(_MIN_STRIDE, -(-max(image.shape[:2]) // _MAX_THUMBNAIL_SIDE))
        self._cell_pixels = self._stride * _CELL_SIDE
        rows, columns = (max(side // self._cell_pixels, 1) for side in image.shape[:2])
        self._changes = np.zeros((rows, columns), np.float32)
        """Unexplained differences. A sum of 1 is worth one window."""
        self._entered = self._changes.copy()
        """The fraction of each cell that has come into view."""
        self._is_changed, self._min_changed_pixels = self._changes > 0, _MIN_CHANGED_PIXELS
        self.reset(image)

    def reset(self, image: Image) -> None:
        """Discard the changes, because all of `image` has been searched."""
        self._changes[:] = self._entered[:] = 0
        self._thumbnail, self._motion = self._create_thumbnail(image), np.eye(2, 3)
        self.seconds = 0.0
        """Since the last comparison."""

    def advance_frame(self, motion: Array, seconds: float) -> None:
        self._motion = compose_transforms(self._motion, motion)
        self.seconds += seconds

    def compare_frame(self, image: Image, explained_boxes: Array) -> None:
        """Add the changes since the last comparison, except inside the (N, 4) `explained_boxes`."""
        previous, self._thumbnail = self._thumbnail, self._create_thumbnail(image)
        expected, size = self._thumbnail.copy(), self._changes.shape[::-1]
        motion = self._motion / (1, 1, self._stride)
        cv2.warpAffine(
            previous, motion, expected.shape[::-1], expected, borderMode=cv2.BORDER_TRANSPARENT
        )
        # A pixel within the range of its neighborhood may be aliasing or parallax.
        difference = cv2.max(
            cv2.subtract(self._thumbnail, cv2.dilate(expected, _KERNEL)),
            cv2.subtract(cv2.erode(expected, _KERNEL), self._thumbnail),
        )
        is_changed = cv2.threshold(difference, _MIN_DIFFERENCE, _CELL_SIDE**2, cv2.THRESH_BINARY)[1]
        counts = cv2.resize(is_changed, size, interpolation=cv2.INTER_AREA)
        is_changed_cell = counts > 1  # An isolated pixel is noise.
        explained_boxes = explained_boxes[self._intersect_cells(explained_boxes, is_changed_cell)]
        for left, top, right, bottom in self._locate_cells(explained_boxes).tolist():
            is_changed_cell[top:bottom, left:right] = False
        motion = self._motion / (1, 1, self._cell_pixels)
        self._changes = cv2.warpAffine(self._changes, motion, size)
        self._changes += counts * is_changed_cell / np.float32(self._min_changed_pixels)
        self._entered = cv2.warpAffine(self._entered, motion, size, borderValue=(1,))
        self._is_changed = is_changed_cell | (self._changes > 0.1) | (self._entered > 0.1)
        self._motion, self.seconds = np.eye(2, 3), 0.0

    def is_changed(self, boxes: Array) -> Array:
        """(N,) whether each of the xyxy `boxes` had a changed cell at the last comparison."""
        return self._intersect_cells(boxes, self._is_changed)

    def adapt_threshold(self, has_new_object: bool) -> None:
        """Call after each search of the windows, so that foliage and parallax cost few of them."""
        pixel_count = self._min_changed_pixels * _THRESHOLD_FACTOR ** (-1 if has_new_object else 1)
        self._min_changed_pixels = min(max(pixel_count, _MIN_CHANGED_PIXELS), _MAX_CHANGED_PIXELS)

    def take_windows(self, window_size: Array, limit: int) -> Array:
        """(N, 2) the centers of up to `limit` windows with the most change, which is cleared."""
        width, height = (window_size // self._cell_pixels).clip(1).astype(int)
        maps = [(self._changes, 1.0), (self._entered, _MIN_ENTERED_FRACTION * width * height)]
        centers = []
        for _ in range(limit):
            peaks = (_find_peak(values, minimum, width, height) for values, minimum in maps)
            if not (peak := next(filter(None, peaks), None)):
                break
            centers.append(peak)
            # Like the window itself, the cleared cells are shifted to lie inside the frame.
            last_corner = np.subtract(self._changes.shape[::-1], (width, height))
            corner = np.minimum(np.subtract(peak, (width / 2, height / 2)), last_corner)
            left, top = corner.clip(0).round().astype(int)
            for values, _ in maps:
                values[top : top + height, left : left + width] = 0
            maps.reverse()  # They alternate, or traffic would take every window.
        return np.reshape(centers, (-1, 2)) * self._cell_pixels

    def _locate_cells(self, boxes: Array) -> Array:
        """(N, 4) the range of cells of each box, with exclusive ends."""
        cells = (boxes // self._cell_pixels).clip(0, np.tile(self._changes.shape[::-1], 2) - 1)
        return np.asarray(cells + np.array([0, 0, 1, 1]), int)

    def _intersect_cells(self, boxes: Array, mask: Array) -> Array:
        (x1, y1, x2, y2), sums = self._locate_cells(boxes).T, cv2.integral(mask.view(np.uint8))
        return np.asarray(sums[y2, x2] + sums[y1, x1] > sums[y1, x2] + sums[y2, x1])

    def _create_thumbnail(self, image: Image) -> Image:
        height, width = np.multiply(self._changes.shape, _CELL_SIDE)
        covered = image[: height * self._stride, : width * self._stride]
        return cv2.cvtColor(cv2.resize(covered, (width, height)), cv2.COLOR_BGR2GRAY)


def _find_peak(
    values: Array, minimum: float, width: int, height: int
) -> tuple[float, float] | None:
    """The centroid (x, y) of the window with the highest sum, if that reaches `minimum`."""
    sums = cv2.boxFilter(
        values, -1, (width, height), normalize=False, borderType=cv2.BORDER_CONSTANT
    )
    _, best_sum, _, (x, y) = cv2.minMaxLoc(sums)
    if best_sum < minimum:
        return None
    left, top = max(x - width // 2, 0), max(y - height // 2, 0)
    moments = cv2.moments(values[top : y - height // 2 + height, left : x - width // 2 + width])
    return left + 0.5 + moments["m10"] / moments["m00"], top + 0.5 + moments["m01"] / moments["m00"]
