"""Accumulates the per-frame results of one run and computes its metrics."""

import heapq
from collections import Counter
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from hrldet_ros.common.errors import HrldetError
from hrldet_ros.data.datasets.dataset import Sample
from hrldet_ros.evaluation.ground_truth import GroundTruth, map_detection_classes
from hrldet_ros.evaluation.matching import Matches, compute_threshold_metrics, match_detections
from hrldet_ros.evaluation.modes import FrameResult
from hrldet_ros.evaluation.precision import Pair, compute_average_precision
from hrldet_ros.ops import boxes as bx
from hrldet_ros.structures.frame import NANOSECONDS_PER_SECOND, Frame
from hrldet_ros.structures.trace import ACTIONS, PROPOSAL_MATCH_IOU, SearchTrace

_EXAMPLE_COUNT = 4


class Example(NamedTuple):
    """A frame for the report, ranked by its error count or, without labels, its detection count."""

    rank: tuple[int, int]
    frame: Frame
    ground_truth: Sample | None
    matches: Matches | None
    trace: SearchTrace | None


class MetricsAccumulator:
    """Stores every frame's boxes and latency, but only the `Frame`s of the top-ranked examples."""

    def __init__(self, labels: GroundTruth, conf: float) -> None:
        self.examples: list[Example] = []
        self._labels, self._conf = labels, conf
        self._pairs: list[Pair] = []
        self._matches: list[Matches] = []
        self._timeline: list[tuple[int | None, float | None]] = []
        self._route_counts = Counter[str]()
        self._search_totals = Counter[str]()
        self._action_counts = np.zeros(len(ACTIONS), int)
        self._detector_classes: set[str] = set()

    def add_result(self, result: FrameResult) -> None:
        sample, matches, rank = self._labels.find_sample(result.frame), None, -1
        self._timeline.append((result.frame.received, result.ms))
        if (detections := result.frame_detections) is not None:
            self._route_counts[detections.detector] += 1
            self._detector_classes.update(label.casefold() for label in detections.labels)
            if detections.trace:
                self._add_trace(detections.trace, sample)
            if not self._labels.names:
                rank = int((detections.scores >= self._conf).sum())
        if sample and result.scored_detections is not None:
            scored = map_detection_classes(result.scored_detections, self._labels.names)
            self._pairs.append((replace(scored, trace=None), sample))
            self._matches.append(matches := match_detections(scored, sample))
            rank = sum(int(mask.sum()) for mask in matches.compute_error_masks(self._conf))
        if rank >= 0:
            trace = None if detections is None else detections.trace
            example = Example((rank, -len(self._timeline)), result.frame, sample, matches, trace)
            self.examples = heapq.nlargest(_EXAMPLE_COUNT, [*self.examples, example])

    def compute_metrics(self) -> dict[str, Any]:
        times = [ms for _, ms in self._timeline if ms is not None]
        arrivals = np.array([time for time, _ in self._timeline if time is not None])
        seconds = (arrivals - arrivals[:1]) / NANOSECONDS_PER_SECOND
        metrics = {
            "frames": len(self._timeline),
            "scored_frames": len(self._pairs),
            "dropped": len(self._timeline) - len(times),
            "conf": self._conf,
            **{f"p{p}_ms": float(np.percentile(times, p)) if times else None for p in (50, 95, 99)},
            "routes": {name: n / len(times) for name, n in self._route_counts.most_common()},
            **self._compute_search_metrics(),
            "timeline": {
                "seconds": seconds.round(3).tolist() if len(seconds) else None,
                "ms": [None if ms is None else round(ms, 2) for _, ms in self._timeline],
            },
        }
        if names := self._labels.names:
            if not self._pairs:
                raise HrldetError("no frame has both labels and a result; check their stamps")
            period = float(np.median(np.diff(seconds))) if len(seconds) > 1 else 0
            minutes = len(self._pairs) * period / 60
            metrics |= compute_average_precision(self._pairs, names)
            metrics |= compute_threshold_metrics(self._matches, self._conf, minutes)
            unknown = [n for n in metrics["classes"] if n.casefold() not in self._detector_classes]
            metrics["unknown_classes"] = unknown
        return metrics

    def _add_trace(self, trace: SearchTrace, sample: Sample | None) -> None:
        totals = self._search_totals
        self._action_counts += trace.histogram
        totals.update(proposals=len(trace.actions), triggered=int(trace.triggered.sum()))
        if sample and len(sample.boxes):
            label_indices, initial_iou = bx.find_best_matches(trace.paths[:, 0], sample.boxes)
            rows = np.flatnonzero(initial_iou >= PROPOSAL_MATCH_IOU)
            iou_matrix = bx.compute_iou(trace.paths[rows, -1], sample.boxes)
            final_iou = iou_matrix[np.arange(len(rows)), label_indices[rows]]
            totals.update(matched=len(rows), initial=initial_iou[rows].sum(), final=final_iou.sum())

    def _compute_search_metrics(self) -> dict[str, Any]:
        totals = self._search_totals
        proposal_count, match_count = totals["proposals"], totals["matched"]
        if not proposal_count:
            return {}
        return {
            "search_steps": int(self._action_counts.sum()) / proposal_count,
            "search_triggered": totals["triggered"] / proposal_count,
            "seed_iou": float(totals["initial"] / match_count) if match_count else None,
            "searched_iou": float(totals["final"] / match_count) if match_count else None,
            "actions": dict(zip(ACTIONS, self._action_counts.tolist(), strict=True)),
        }
