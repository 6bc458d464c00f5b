"""`--map` and `--html`: collects a run's frames, and writes its objects in each format."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from hrldet_ros.common.errors import HrldetError
from hrldet_ros.pipeline.maps import files
from hrldet_ros.pipeline.outputs.guard import OutputGuard
from hrldet_ros.pipeline.replay import ReplayResult

if TYPE_CHECKING:
    from hrldet_ros.geolocation.object_map import MapObject

_REPORT_SUFFIXES = (".html", ".htm")


class MapOutputs:
    def __init__(
        self, guard: OutputGuard, map_paths: Sequence[Path], report_path: Path | None
    ) -> None:
        # Deferred, so that a run without a map starts faster.
        from hrldet_ros.geolocation.object_map import ObjectMap
        from hrldet_ros.pipeline.maps.report import is_map_report

        self._object_map = ObjectMap()
        self._map_files, self._report_files = [], []
        for path in map_paths:
            if path.suffix.lower() in _REPORT_SUFFIXES:
                self._report_files.append(guard.reserve_file("--map", path, is_map_report))
            elif path.suffix.lower() in files.SUFFIXES:
                self._map_files.append(guard.reserve_file("--map", path, files.is_map_file))
            else:
                suffixes = ", ".join((*files.SUFFIXES, *_REPORT_SUFFIXES))
                raise HrldetError(f"--map takes a file ending in {suffixes}; found {path}")
        if report_path:
            self._report_files.append(guard.reserve_file("--html", report_path, is_map_report))

    def add_result(self, result: ReplayResult, run: int) -> None:
        frame = result.frame
        stamp = frame.received if frame.file else frame.stamp
        self._object_map.add_frame(result.detections, result.image, frame.name, stamp, run)

    @functools.cached_property
    def objects(self) -> list["MapObject"]:
        """Cached, so read it only after the last frame."""
        return self._object_map.compute_objects()

    def count_omitted(self) -> int:
        return self._object_map.count_omitted()

    def write_files(self, source_name: str, warnings: Sequence[str]) -> None:
        """A report shows `source_name` and `warnings`."""
        from hrldet_ros.pipeline.maps.report import create_plan, write_map_report

        for output in self._map_files:
            with output.stage_write() as path:
                files.write_map_file(path, self.objects)
        for output in self._report_files:
            plan = create_plan(self.objects, self._object_map.flight_path)
            with output.stage_write() as path:
                write_map_report(path, plan, source_name, warnings)
