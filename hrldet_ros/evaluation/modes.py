"""The `--mode` values of `hrldet eval`. Each yields one `FrameResult` per frame."""

import itertools
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from hrldet_ros.common.arrays import Image
from hrldet_ros.io.sources import Source
from hrldet_ros.structures.detections import Detections
from hrldet_ros.structures.frame import Frame

DetectFunction = Callable[[Image, int | None], Detections]
"""A `Stream`."""
NO_DETECTIONS = Detections(
    np.empty((0, 4), np.float32), np.empty(0, np.float32), np.empty(0, int), ()
)


@dataclass(frozen=True, eq=False)
class FrameResult:
    frame: Frame
    scored_detections: Detections | None
    """The detections compared with the frame's labels; None excludes the frame from scoring."""
    frame_detections: Detections | None = None
    """The detections computed from this frame; None if it was dropped."""
    ms: float | None = None
    """The latency in milliseconds."""
    image: Image | None = None
    """The frame's pixels, if they were decoded."""


def run_every_frame(source: Source, detect: DetectFunction) -> Iterator[FrameResult]:
    """Latency is from the decoded frame to the boxes."""
    for frame, image in source.decode_frames():
        start = time.perf_counter()
        detections = detect(image, frame.stamp)
        latency_ms = 1000 * (time.perf_counter() - start)
        yield FrameResult(frame, detections, detections, latency_ms, image)


def read_recorded_results(
    source: Source, results: Mapping[int | None, tuple[int, Detections]]
) -> Iterator[FrameResult]:
    """Latency is from the recording of the frame to that of its detections."""
    for frame in source.frames:
        if frame.stamp in results:
            received, detections = results[frame.stamp]
            latency_ms = max(0, received - (frame.received or 0)) / 1e6
            yield FrameResult(frame, detections, detections, latency_ms)
        else:
            yield FrameResult(frame, None)


def simulate_real_time(
    source: Source, detect: DetectFunction, speed: float
) -> Iterator[FrameResult]:
    """Simulate the node on a computer `speed` times as fast as this one: when idle, it processes
    the newest frame. Latency is from a frame's arrival to its boxes, decoding included."""
    finish_time, latest = -np.inf, NO_DETECTIONS
    pending: list[tuple[float, Detections]] = []
    for frame, next_frame in itertools.pairwise(itertools.chain(source.frames, [None])):
        assert frame is not None
        arrival = frame.received or 0
        while pending and pending[0][0] <= arrival:
            latest = pending.pop(0)[1]
        start_time = max(finish_time, arrival)
        timer_start = time.perf_counter_ns()
        is_superseded = next_frame is not None and (next_frame.received or 0) <= start_time
        if is_superseded or (image := source.decode_frame(frame)) is None:
            yield FrameResult(frame, latest)
            continue
        detections = detect(image, frame.stamp)
        finish_time = start_time + round((time.perf_counter_ns() - timer_start) / speed)
        pending.append((finish_time, detections))
        yield FrameResult(frame, latest, detections, (finish_time - arrival) / 1e6, image)
