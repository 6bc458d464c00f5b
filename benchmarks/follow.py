"""Accuracy, track IDs and CPU time on video with and without follow, interleaved on each frame.

python benchmarks/follow.py VISDRONE_VAL VISDRONE_MOT [CASE...]

Only the `real` cases are real video. The others are synthetic flights over the stills of `VAL`,
without the first 50, on which follow was tuned. The detector runs on one thread.
"""

import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import cv2
import numpy as np
from measurement import print_row
from tracking import TrackedFrame, score_sequences
from virtual_flight import LARGE_FLIGHT, VideoFrame, VirtualFlight, create_large_scene

import hrldet_ros
from hrldet_ros.config.choices import DEFAULT_CONF
from hrldet_ros.data.datasets.dataset import Sample
from hrldet_ros.data.datasets.formats import read_dataset
from hrldet_ros.evaluation.precision import compute_average_precision
from hrldet_ros.io.images import read_image
from hrldet_ros.ops import boxes as bx
from hrldet_ros.structures.detections import Detections, Detector
from hrldet_ros.structures.frame import NANOSECONDS_PER_SECOND
from hrldet_ros.tracking.motion import CameraMotion
from hrldet_ros.tracking.tracker import Tracker

TUNING_COUNT, STILL_STRIDE = 50, 16
LARGE_STRIDE = 7  # Between the scored frames of the 4K flight, whose stills are slow.
FLIGHTS = {
    "hover": VirtualFlight(pan_rate=0, frame_count=18),
    "pan": VirtualFlight(),
    "traffic": VirtualFlight(frame_count=36, moving_count=20),
    "traffic-15hz": VirtualFlight(15, 18, moving_count=20),
    "traffic-10hz": VirtualFlight(10, 12, moving_count=20),
    "4k": LARGE_FLIGHT,
}
COLUMNS = "Frames", "AP", "AP50", "Recall of moving", "IDF1", "Switches", "CPU ms", "p95"


@dataclass
class ModeResults:
    """Of all clips of one case, with or without follow."""

    follow: bool
    pairs: list[tuple[Detections, Sample]] = field(default_factory=list)
    sequences: list[list[TrackedFrame]] = field(default_factory=list)
    is_moving_found: list[bool] = field(default_factory=list)
    times: list[float] = field(default_factory=list)

    def start_clip(self, detector: Detector) -> None:
        self._stream = hrldet_ros.Stream(detector, conf=0, track=False, follow=self.follow)
        self._tracker = Tracker()  # Outside the stream, so that it has the default threshold.
        self.sequences.append([])

    def detect_objects(self, frame: VideoFrame) -> Detections:
        start = time.process_time()
        detections = self._stream(frame.image, frame.stamp)
        self.times.append(1000 * (time.process_time() - start))
        return detections

    def score_frame(self, frame: VideoFrame, motion: np.ndarray, seconds: float) -> None:
        detections, ground_truth = self.detect_objects(frame), frame.ground_truth
        self.pairs.append((replace(detections, trace=None), ground_truth))
        detections = detections[detections.scores >= DEFAULT_CONF]
        detections = replace(detections, ids=self._tracker(detections, motion, seconds))
        ious = bx.find_best_matches(ground_truth.boxes[frame.ids < 0], detections.boxes)[1]
        self.is_moving_found += (ious > 0.5).tolist()
        detections = detections[~bx.is_covered(detections.boxes, ground_truth.ignored)]
        self.sequences[-1].append((frame.ids, ground_truth.boxes, detections))

    def format_cells(self, labels: tuple[str, ...], has_ids: bool) -> list[object]:
        metrics = compute_average_precision(self.pairs, labels)
        cells: list[object] = [len(self.pairs), f"{metrics['ap']:.3f}", f"{metrics['ap50']:.3f}"]
        cells.append(f"{np.mean(self.is_moving_found):.3f}" if self.is_moving_found else "")
        tracking = score_sequences(self.sequences) if has_ids else None
        cells += [f"{tracking['IDF1']:.3f}", tracking["IDSW"]] if tracking else ["", ""]
        return [*cells, f"{np.mean(self.times):.1f}", f"{np.percentile(self.times, 95):.1f}"]


def compare_follow(case: str, detector: Detector, clips: Iterable[Iterable[VideoFrame]]) -> None:
    modes = ModeResults(False), ModeResults(True)
    stride = LARGE_STRIDE if FLIGHTS.get(case) is LARGE_FLIGHT else 1
    for clip in clips:
        estimate_motion, previous_stamp = CameraMotion(), -1
        for mode in modes:
            mode.start_clip(detector)
        for index, frame in enumerate(clip):
            if index % stride != stride - 1:
                modes[1].detect_objects(frame)
                continue
            seconds = (frame.stamp - previous_stamp) / NANOSECONDS_PER_SECOND
            motion, previous_stamp = estimate_motion(frame.image), frame.stamp
            for mode in modes:
                mode.score_frame(frame, motion, seconds)
    for mode in modes:
        cells = mode.format_cells(detector.labels, has_ids=case in FLIGHTS and stride == 1)
        print_row(case, "on" if mode.follow else "off", *cells)


def render_clips(flight: VirtualFlight, stills: Sequence[Sample]) -> Iterator[Iterable[VideoFrame]]:
    if flight is LARGE_FLIGHT:
        scenes = [create_large_scene(stills)]
    else:
        scenes = [(read_image(sample.image), sample) for sample in stills[::STILL_STRIDE]]
    return (flight.render_frames(*scene, seed) for seed, scene in enumerate(scenes))


def read_real_clip(samples: Sequence[Sample]) -> Iterator[VideoFrame]:
    """Stamped at 30 Hz, with row numbers for IDs. benchmarks/tracking.py scores the true ones."""
    for index, sample in enumerate(samples):
        stamp, ids = index * NANOSECONDS_PER_SECOND // 30, np.arange(len(sample.boxes))
        yield VideoFrame(stamp, read_image(sample.image), sample, ids)


def main(stills_path: str, video_path: str, *cases: str) -> None:
    cv2.setNumThreads(1)
    detector = hrldet_ros.load(threads=1)
    stills = read_dataset(Path(stills_path), "val").samples[TUNING_COUNT:]
    frames = list(read_dataset(Path(video_path), "val").samples)
    loop = frames + frames[-2:0:-1]
    clips = {name: lambda f=flight: render_clips(f, stills) for name, flight in FLIGHTS.items()}
    clips["real"] = lambda: [read_real_clip(frames)]
    clips["real-reversed"] = lambda: [read_real_clip(frames[::-1])]
    clips["real-looped"] = lambda: (read_real_clip(loop[i:] + loop[:i]) for i in (2, 6, 10, 16))
    print_row("Case", "Follow", *COLUMNS)
    for case in cases or clips:
        compare_follow(case, detector, clips[case]())


if __name__ == "__main__":
    main(*sys.argv[1:])
