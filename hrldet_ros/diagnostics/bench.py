"""`hrldet bench`: the time of each stage, on this machine and the user's footage."""

import itertools
import time
from collections import defaultdict
from collections.abc import Iterator

import cv2
import numpy as np

from hrldet_ros.data.synthetic_scene import SyntheticScene
from hrldet_ros.io.detection_messages import serialize_detections
from hrldet_ros.io.images import decode_image
from hrldet_ros.io.sources import Source
from hrldet_ros.pipeline.stream import Stream
from hrldet_ros.structures.frame import NANOSECONDS_PER_SECOND, Frame

_TOTAL = "frame to boxes"
_STAGES = (
    "decode", "selector", "shrink", "survey", "zoom", "regions", "follow", "changes", "crop",
    "search", "merge", "graph", "motion, ids, other", _TOTAL, "message",
)  # fmt: skip
_FRAME_RATE = 30


def create_synthetic_source(size: tuple[int, int], count: int) -> Source:
    """JPEG frames of the synthetic scene, for a user without footage."""
    scene = SyntheticScene()

    def create_frame(index: int) -> Frame:
        view = scene.render_view(abs(index / 1000 % 2 - 1)).image
        jpeg = cv2.imencode(".jpg", cv2.resize(view, size))[1].tobytes()
        stamp = index * NANOSECONDS_PER_SECOND // _FRAME_RATE
        return Frame(index, lambda: decode_image(jpeg, "the synthetic scene"), stamp)

    return Source(map(create_frame, range(count)), count)


def time_frames(source: Source, stream: Stream, count: int) -> Iterator[dict[str, float]]:
    """Each frame's milliseconds by stage. Nothing overlaps, so the stages add up."""
    previous_end = time.perf_counter()
    for frame in itertools.islice(source.frames, count):
        # A file is decoded as it is read. For other sources that time is waiting, or rendering.
        start = previous_end if source.is_video_file else time.perf_counter()
        if (image := source.decode_frame(frame)) is not None:
            decode_end = time.perf_counter()
            detections = stream(image, frame.stamp)
            detect_end = time.perf_counter()
            serialize_detections(detections, 0, frame.frame_id)
            ms = 1000 * np.diff([start, decode_end, detect_end, time.perf_counter()])
            stage_ms = dict(detections.work.ms) if detections.work else {}
            if detections.route:
                stage_ms["selector"] = detections.route.selector_ms
            stage_ms["motion, ids, other"] = ms[1] - sum(stage_ms.values())
            yield stage_ms | dict(zip(("decode", _TOTAL, "message"), ms, strict=True))
        previous_end = time.perf_counter()


def format_timings(frames: list[dict[str, float]]) -> str:
    """The median and p95 are of the frames in which a stage ran; the mean is over all frames."""
    by_stage = defaultdict(list)
    for stage, ms in itertools.chain.from_iterable(frame.items() for frame in frames):
        by_stage[stage].append(ms)
    lines = [f"{'ms':20}{'frames':>8}{'median':>8}{'p95':>8}{'mean':>8}"]
    for stage in filter(by_stage.__contains__, _STAGES):
        times = by_stage[stage]
        statistics = *np.percentile(times, (50, 95)), sum(times) / len(frames)
        lines.append(f"{stage:20}{len(times):8}" + "".join(f"{ms:8.1f}" for ms in statistics))
    return "\n".join(lines)
