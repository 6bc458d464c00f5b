"""A GeoTIFF elevation model: heights in metres by latitude and longitude, read tile by tile."""

import functools
import warnings
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from hrldet_ros.common.arrays import Array
from hrldet_ros.common.errors import HrldetError
from hrldet_ros.geolocation.reference import VerticalDatum

MIN_CELL_SIZE = 0.25
"""Metres. A finer raster is averaged to about this size."""
_TILE_SIZE, _CACHED_TILE_COUNT = 256, 256  # 64 MB.
_VALID_HEIGHTS = (-500.0, 9000.0)  # Other values are nodata that the file does not declare.
_WGS84, _METERS_PER_DEGREE, _FOOT = "EPSG:4326", 111_320.0, 0.3048


def open_dem(path: str, unit: str) -> "Dem":
    """`unit` is the setting `dem_unit`. An unchanged file is opened once."""
    if not (file := Path(path).expanduser().resolve()).is_file():
        raise HrldetError(f"the DEM {path} is not a file")
    return _open_cached(file, unit, file.stat().st_mtime_ns)


@functools.lru_cache(4)
def _open_cached(path: Path, unit: str, _modification_time: int) -> "Dem":
    return Dem(path, unit)


class Dem:
    """Grid coordinates are (column, row), with integers at the centers of the cells."""

    def __init__(self, path: Path, unit: str) -> None:
        try:
            import rasterio
        except ImportError:
            raise HrldetError("`dem` needs rasterio: pip install 'hrldet_ros[dem]'") from None
        self.path = path
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
                self._raster = raster = rasterio.open(path, driver="GTiff")
        except rasterio.errors.RasterioError as error:
            raise HrldetError(f"cannot read the DEM {path} as a GeoTIFF: {error}") from None
        weakref.finalize(self, raster.close)
        components = list(_list_components(raster.crs.to_dict(projjson=True) if raster.crs else {}))
        if raster.transform.is_identity or not components or components[0]["type"] not in (
            "GeographicCRS", "ProjectedCRS", "DerivedGeographicCRS"
        ):  # fmt: skip
            raise HrldetError(f"the DEM {path} has no geographic or projected CRS and transform")
        if raster.count > 2:
            raise HrldetError(
                f"the DEM {path} has {raster.count} bands; expected one of heights, not an image"
            )
        self._crs = raster.crs
        axes = [axis for part in components for axis in part["coordinate_system"]["axis"]]
        self.datum: VerticalDatum | None = None
        """None if the file does not declare it."""
        if len(axes) > 2:
            self.datum = "ellipsoid" if "ellipsoid" in axes[2]["name"].lower() else "geoid"
        self._meters_per_unit = self._find_height_unit(unit, axes)
        if self._crs.is_geographic:
            cell_size = raster.res[1] * _METERS_PER_DEGREE
        else:
            cell_size = min(raster.res) * _get_meters_per_unit(axes[0])
        self._decimation = max(1, min(int(MIN_CELL_SIZE / cell_size), *raster.shape))
        self.cell_size = cell_size * self._decimation
        """Metres, approximately."""
        self._size = np.array([raster.width, raster.height]) // self._decimation
        self._get_tile = functools.lru_cache(_CACHED_TILE_COUNT)(self._read_tile)

    def convert_to_grid(self, geodetic: Array) -> Array:
        """(N, 2) grid coordinates of (N, 2) latitudes and longitudes; NaN if the CRS has none."""
        from rasterio import warp

        try:
            x, y = np.array(warp.transform(_WGS84, self._crs, geodetic[:, 1], geodetic[:, 0]))
        except Exception:  # GDAL's exception classes are private.
            return np.full_like(geodetic, np.nan)
        if self._crs.is_geographic:  # Longitudes may run to 360, or across the antimeridian.
            center = (self._raster.bounds.left + self._raster.bounds.right) / 2
            x = (x - center + 180) % 360 - 180 + center
        inverse = np.reshape(~self._raster.transform, (3, 3))
        with np.errstate(invalid="ignore"):
            grid = (np.column_stack([x, y]) @ inverse[:2, :2].T + inverse[:2, 2]) / self._decimation
        return np.where(np.isfinite(grid), grid - 0.5, np.nan)

    def sample_heights(self, grid: Array) -> Array:
        """(N,) bilinear heights at (N, 2) `grid`; NaN outside the raster and next to nodata."""
        heights = np.full(len(grid), np.nan)
        rows = np.flatnonzero(((grid >= -0.5) & (grid <= self._size - 0.5)).all(1))
        grid = grid[rows].clip(0, self._size - 1)
        tiles, cells = np.divmod(grid.astype(int), _TILE_SIZE)
        fractions, keys = grid % 1, tiles[:, 0] << 32 | tiles[:, 1]
        for key in np.unique(keys).tolist():
            tile, mask = self._get_tile(*divmod(key, 1 << 32)), keys == key
            (column, row), (u, v) = cells[mask].T, fractions[mask].T
            top = tile[row, column] * (1 - u) + tile[row, column + 1] * u
            bottom = tile[row + 1, column] * (1 - u) + tile[row + 1, column + 1] * u
            heights[rows[mask]] = top * (1 - v) + bottom * v
        return heights

    def sample_geodetic(self, geodetic: Array) -> Array:
        """As `sample_heights`, at (N, 2) latitudes and longitudes."""
        return self.sample_heights(self.convert_to_grid(geodetic))

    def _read_tile(self, tile_column: int, tile_row: int) -> Array:
        """With one more row and column than `_TILE_SIZE`, for interpolation."""
        import rasterio

        start, raster = np.array([tile_column, tile_row]) * _TILE_SIZE, self._raster
        size = np.minimum(_TILE_SIZE + 1, self._size - start)
        window = rasterio.windows.Window(*start * self._decimation, *size * self._decimation)
        options = {"masked": True, "resampling": rasterio.enums.Resampling.average}
        try:
            values = raster.read(1, window=window, out_shape=tuple(size[::-1]), **options)
        except rasterio.errors.RasterioError as error:
            raise HrldetError(f"the DEM {self.path} is damaged: {error}") from None
        heights = values.astype(float).filled(np.nan) * raster.scales[0] + raster.offsets[0]
        heights *= self._meters_per_unit
        heights[(heights < _VALID_HEIGHTS[0]) | (heights > _VALID_HEIGHTS[1])] = np.nan
        return np.pad(heights.astype(np.float32), ((0, 1), (0, 1)), mode="edge")

    def _find_height_unit(self, unit: str, axes: list[dict[str, Any]]) -> float:
        """Metres for each unit of the raster's values."""
        name = unit or (self._raster.units[0] or "").lower()
        if name.startswith(("met", "m ")) or name == "m":
            return 1.0
        if any(word in name for word in ("foot", "feet", "ft")):
            return _FOOT
        if len(axes) > 2:
            return _get_meters_per_unit(axes[2])
        if name or (self._crs.is_projected and _get_meters_per_unit(axes[0]) != 1):
            actual = f"the height unit {name!r}" if name else "no height unit, and a CRS in feet"
            raise HrldetError(
                f"the DEM {self.path} has {actual}; set `dem_unit` to `metre` or `foot`"
            )
        return 1.0


def _list_components(crs: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The horizontal and any vertical CRS of a PROJJSON object."""
    if "components" in crs:
        for component in crs["components"]:
            yield from _list_components(component)
    elif "source_crs" in crs:
        yield from _list_components(crs["source_crs"])
    elif crs:
        yield crs


def _get_meters_per_unit(axis: dict[str, Any]) -> float:
    return 1.0 if axis["unit"] == "metre" else float(axis["unit"]["conversion_factor"])
