"""Runs a stream over a source, and formats its results."""

import json
import statistics
import time
from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from hrldet_ros.common.arrays import Image
from hrldet_ros.common.files import has_prefix
from hrldet_ros.io.sources import Source
from hrldet_ros.pipeline.stream import Stream
from hrldet_ros.structures.detections import Detections, uses_gpu
from hrldet_ros.structures.frame import Frame


@dataclass(frozen=True, eq=False)
class ReplayResult:
    frame: Frame
    image: Image
    detections: Detections
    ms: float
    """From the decoded frame to the final boxes."""

    def to_json(self) -> str:
        record: dict[str, object] = {
            "frame": self.frame.name,
            "detector": self.detections.detector,
            "ms": round(self.ms, 2),
            "detections": self.detections.records(),
        }
        if route := self.detections.route:
            record["route"] = {"reason": route.reason, "q_values": route.q_values}
        if self.detections.work and self.detections.work.unsearched_regions:
            record["unsearched_regions"] = self.detections.work.unsearched_regions
        if self.frame.stamp is not None:
            record["stamp"] = self.frame.stamp
        return json.dumps(record)


def replay_source(source: Source, stream: Stream) -> Iterator[ReplayResult]:
    # A survey on the CPU needs every core: decoding beside it gains little, and breaks a budget.
    is_following = stream.is_following and not (source.is_stills or stream.settings.budget_ms)
    has_idle_core = is_following or uses_gpu(stream.detector)
    for frame, image in source.prefetch_frames() if has_idle_core else source.decode_frames():
        start = time.perf_counter()
        detections = stream(image, frame.stamp)
        yield ReplayResult(frame, image, detections, 1000 * (time.perf_counter() - start))


@dataclass
class ReplaySummary:
    """Counts over a whole source."""

    labels: Counter[str] = field(default_factory=Counter)
    times: "array[float]" = field(default_factory=lambda: array("f"))

    def add_frame(self, detections: Detections, ms: float) -> None:
        self.labels.update(detections.names)
        self.times.append(ms)

    def __str__(self) -> str:
        if not self.times:
            return "0 frames"
        counts = ", ".join(f"{count} {label}" for label, count in self.labels.most_common())
        frames = f"{len(self.times)} frame{'s' * (len(self.times) > 1)}"
        median = statistics.median(self.times)
        return f"{frames}, median {median:.1f} ms: {counts or 'nothing found'}"


def is_results_file(path: Path) -> bool:
    """Whether each line of `path` is from `ReplayResult.to_json`. The last may be truncated."""
    if not has_prefix(path, prefix := '{"frame": '):
        return False
    with path.open(encoding="utf-8") as file:
        return all(
            list(json.loads(line))[:4] == ["frame", "detector", "ms", "detections"]
            if line.endswith("\n")
            else line.startswith(prefix)
            for line in file
        )
