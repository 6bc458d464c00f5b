"""The levels of a large frame: nested grids of regions, each the core of one survey window."""

import math
from typing import NamedTuple

import numpy as np

from hrldet_ros.common.arrays import Array
from hrldet_ros.detectors.search.zoom import ZoomGrid
from hrldet_ros.ops.image_transforms import ZOOM_WINDOW_SIZE, compute_survey_scale

_MARGIN = 16  # Window pixels on each side of a region, so neighboring windows overlap by twice it.
_REGION_SIZE = np.subtract(ZOOM_WINDOW_SIZE, 2 * _MARGIN, dtype=np.float32)
_MIN_SCALE_RATIO = 1.5  # Between the survey and the first level.


class RegionGrid(NamedTuple):
    """One level. Regions are numbered row by row, and each splits in four at the next level."""

    windows: ZoomGrid

    @classmethod
    def from_scale(cls, frame_size: tuple[int, int], scale: float) -> "RegionGrid":
        size, window_size = np.float32(frame_size), np.float32(ZOOM_WINDOW_SIZE) / scale
        counts = np.ceil((size * scale - _MARGIN) / _REGION_SIZE).clip(1)
        lefts, tops = (
            ((np.arange(count, dtype=np.float32) * step - _MARGIN) / scale).clip(0, max(last, 0))
            for count, step, last in zip(counts, _REGION_SIZE, size - window_size, strict=True)
        )
        return cls(ZoomGrid(lefts, tops, window_size, size, scale))

    @property
    def scale(self) -> float:
        return self.windows.scale

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.windows.tops), len(self.windows.lefts)

    @property
    def region_count(self) -> int:
        return math.prod(self.shape)

    @property
    def origins(self) -> Array:
        """(regions, 2) the top-left corner of each region, in frame pixels."""
        return np.indices(self.shape)[::-1].reshape(2, -1).T * _REGION_SIZE / self.scale

    @property
    def area_fractions(self) -> Array:
        """(regions,) the fraction of each region that lies inside the frame."""
        extents = (self.windows.frame_size - self.origins) * self.scale / _REGION_SIZE
        return np.asarray(extents.clip(max=1).prod(1))

    def get_corners(self, regions: Array) -> Array:
        """(N, 2) the top-left corner of each region's window, which stays inside the frame."""
        rows, columns = np.divmod(regions, self.shape[1])
        return np.stack([self.windows.lefts[columns], self.windows.tops[rows]], 1)

    def locate_points(self, points: Array) -> Array:
        """(...,) the region of each of the (..., 2) `points`, or the nearest one."""
        indices = (points * (self.scale / _REGION_SIZE)).astype(int)
        return np.ravel_multi_index((indices[..., 1], indices[..., 0]), self.shape, mode="clip")

    def find_parents(self, coarser: "RegionGrid") -> Array:
        """(regions,) the region of `coarser` that contains each one."""
        return coarser.locate_points(self.origins + 1)

    def sum_by_region(self, points: Array, values: Array) -> Array:
        """(regions, C) the sums of the (N, C) `values` at the (N, 2) `points`."""
        regions = self.locate_points(points)
        sums = [np.bincount(regions, column, self.region_count) for column in values.T]
        return np.stack(sums, 1).astype(np.float32)


def create_levels(frame_size: tuple[int, int], survey_size: int) -> list[RegionGrid]:
    """The scales 1/2^n, ..., 1/2, 1 that add resolution to the survey, coarsest first."""
    min_scale = _MIN_SCALE_RATIO * compute_survey_scale(*frame_size, survey_size)
    exponents = range(math.floor(-math.log2(min_scale)), -1, -1)
    return [RegionGrid.from_scale(frame_size, 0.5**exponent) for exponent in exponents]
