"""The report's map of a bag, built from the detections that the evaluation scores."""

from collections import Counter
from dataclasses import replace
from typing import Any

from hrldet_ros.common.arrays import Image
from hrldet_ros.common.errors import HrldetError
from hrldet_ros.config.choices import DEFAULT_CONF, DEFAULT_IOU
from hrldet_ros.config.run_settings import RunSettings
from hrldet_ros.evaluation.modes import NO_DETECTIONS, FrameResult
from hrldet_ros.io.sources import Source
from hrldet_ros.pipeline.stream import Stream
from hrldet_ros.structures.detections import Detections


class _PrecomputedDetector:
    """A `Detector` that returns `detections`, so that latency excludes tracking."""

    name = runtime = ""
    labels: tuple[str, ...] = ()
    detections = NO_DETECTIONS

    def __call__(
        self, image: Image, conf: float = DEFAULT_CONF, iou: float = DEFAULT_IOU
    ) -> Detections:
        return replace(self.detections[self.detections.scores >= conf], trace=None)


class ResultMapper:
    def __init__(self, source: Source, stream: Stream, detector: _PrecomputedDetector) -> None:
        from hrldet_ros.geolocation.object_map import ObjectMap

        self._source, self._stream, self._detector = source, stream, detector
        self._object_map, self._reason_counts = ObjectMap(), Counter[str]()

    def add_result(self, result: FrameResult) -> None:
        if result.frame_detections is None:
            return
        frame, stream = result.frame, self._stream
        image = self._source.decode_frame(frame) if result.image is None else result.image
        if image is not None:
            self._detector.detections = result.frame_detections
            detections = stream(image, frame.stamp)
            self._object_map.add_frame(detections, image, frame.name, frame.stamp, stream.run)
            self._reason_counts.update(filter(None, [stream.unlocated_reason]))

    def create_plan(self) -> dict[str, Any] | None:
        """None if no frame had a latitude and a longitude."""
        from hrldet_ros.pipeline.maps.report import create_plan

        for reason, count in self._reason_counts.most_common(1):
            self._source.notes.append(f"the map lacks {count} frames, because {reason}")
        plan = create_plan(self._object_map.compute_objects(), self._object_map.flight_path)
        return plan if plan["path"] or plan["objects"] else None


def open_mapper(source: Source, settings: RunSettings) -> ResultMapper | None:
    """None unless `source` is a bag with a map's telemetry. Call before reading frames."""
    if not source.bag:
        return None
    detector = _PrecomputedDetector()
    try:
        stream = Stream(detector, settings, classes=(), track=True)
        topics = stream.attach_source(source)
    except HrldetError as error:
        source.notes.append(f"the report has no map: {error}")
        return None
    return ResultMapper(source, stream, detector) if "fix" in topics else None
