"""The per-camera state that a `Stream` keeps for a shared detector."""

import numpy as np
from helpers import create_detections

from hrldet_ros import Stream
from hrldet_ros.structures.processor import FrameProcessor

SMALL_IMAGE, LARGE_IMAGE = np.zeros((32, 32, 3), np.uint8), np.zeros((64, 64, 3), np.uint8)


class StatelessDetector:
    """Has no `create_processor`. Only `LARGE_IMAGE` gets its own runtime and suggestion."""

    name, labels, runtime = "test", ("car", "bus"), "loaded"

    def __call__(self, image, conf=0.3, iou=0.5):
        self.thresholds = conf, iou
        details = {"runtime": "fallback", "suggestion": "export"} if len(image) > 32 else {}
        return create_detections([(0, 0, 9, 9)], **details)


class RecordingProcessor(FrameProcessor):
    def __init__(self, detector):
        super().__init__(detector)
        self.steps, self.latencies = [], []

    def process_frame(self, image, settings, step):
        self.steps.append(step)
        return create_detections([], detector="processor")

    def record_latency(self, detections, ms):
        self.latencies.append(ms)


class StatefulDetector(StatelessDetector):
    def __init__(self):
        self.processors = []

    def create_processor(self):
        self.processors.append(RecordingProcessor(self))
        return self.processors[-1]


def test_streams_that_share_a_detector_report_their_own_runtime_and_suggestion():
    detector = StatelessDetector()
    first, second = Stream(detector), Stream(detector)
    assert (first.runtime, first.suggestion) == ("loaded", "")
    first(LARGE_IMAGE)
    second(SMALL_IMAGE)
    assert (first.runtime, first.suggestion) == ("fallback", "export")
    assert (second.runtime, second.suggestion) == ("loaded", "")
    first(SMALL_IMAGE)
    assert (first.runtime, first.suggestion) == ("loaded", "")


def test_a_detector_without_create_processor_is_called_directly():
    stream = Stream(detector := StatelessDetector(), conf=0.2, iou=0.7, budget_ms=5)
    first, second = (stream(SMALL_IMAGE, index * 10**8) for index in range(2))
    assert detector.thresholds == (0.2, 0.7)
    assert first.ids.tolist() == second.ids.tolist()
    assert (len(second), stream.is_following) == (1, False)


def test_each_stream_and_each_reset_creates_a_processor():
    detector = StatefulDetector()
    video, stills = Stream(detector), Stream(detector)
    assert video(SMALL_IMAGE, 10**8).detector == stills(SMALL_IMAGE).detector == "processor"
    video(SMALL_IMAGE, 2 * 10**8)
    video(SMALL_IMAGE, 0)  # An earlier stamp resets the stream.
    video_processor, stills_processor, reset_processor = detector.processors
    assert [step.seconds for step in video_processor.steps] == [0, 0.1]
    assert stills_processor.steps == [None]
    assert [step.seconds for step in reset_processor.steps] == [0]
    assert [len(processor.latencies) for processor in detector.processors] == [2, 1, 1]
