"""The scalar metrics of an evaluation: their titles and formats, and `--require` limits."""

import difflib
import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hrldet_ros.common.errors import HrldetError

METRICS = {
    "frames": ("Frames", "d"),
    "scored_frames": ("Frames scored", "d"),
    "dropped": ("Frames dropped", "d"),
    "ap": ("AP", ".3f"),
    "ap50": ("AP50", ".3f"),
    "ap75": ("AP75", ".3f"),
    "ap_small": ("AP, small", ".3f"),
    "ap_medium": ("AP, medium", ".3f"),
    "ap_large": ("AP, large", ".3f"),
    "conf": ("Score threshold", ".2f"),
    "precision": ("Precision", ".3f"),
    "recall": ("Recall", ".3f"),
    "f1": ("F1", ".3f"),
    "false_alarms_per_frame": ("False alarms per frame", ".2f"),
    "false_alarms_per_minute": ("False alarms per minute", ".1f"),
    "mean_iou": ("Mean IoU of true positives", ".3f"),
    "trc_return": ("TRC return", ".0f"),
    "trc_per_object": ("TRC return, per object", ".0f"),
    "p50_ms": ("Latency p50, ms", ".1f"),
    "p95_ms": ("Latency p95, ms", ".1f"),
    "p99_ms": ("Latency p99, ms", ".1f"),
    "search_steps": ("Search steps per proposal", ".2f"),
    "search_triggered": ("Searches that trigger", ".1%"),
    "seed_iou": ("IoU of matched proposals", ".3f"),
    "searched_iou": ("IoU after the search", ".3f"),
}
"""By JSON key: title and format."""
_OPERATORS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
Metrics = Mapping[str, Any]


def format_metric_rows(runs: Sequence[Metrics]) -> list[list[str]]:
    """Return rows of a title and one cell per run. Metrics that no run has are omitted."""
    rows = [(title, spec, [run.get(key) for run in runs]) for key, (title, spec) in METRICS.items()]
    for name in dict.fromkeys(name for run in runs for name in run.get("classes", ())):
        entries = [run.get("classes", {}).get(name) for run in runs]
        cells = [entry and f"{entry['ap']:.3f} / {entry['ap50']:.3f}" for entry in entries]
        rows.append((f"AP / AP50, {name}", "", cells))
    for name in dict.fromkeys(name for run in runs for name in run["routes"]):
        rows.append((f"Frames to {name}", ".0%", [run["routes"].get(name) for run in runs]))
    return [
        [title, *("-" if value is None else format(value, spec) for value in values)]
        for title, spec, values in rows
        if any(value is not None for value in values)
    ]


def list_notes(run: Metrics) -> list[str]:
    """Return the warnings to display with the metrics of `run`."""
    notes = [*run["notes"], *run["losses"]]
    if "ap" not in run:
        notes.append(f"{run['source']} has no labels, so accuracy is not scored; see --labels")
    if unknown := run.get("unknown_classes"):
        notes.append(f"{run['model']} never reports {', '.join(unknown)}, which count as missed")
    return notes


@dataclass(frozen=True)
class Requirement:
    key: str
    comparison: str
    limit: float

    @classmethod
    def parse(cls, text: str) -> "Requirement":
        parts = re.fullmatch(r"\s*(\w+)\s*([<>]=?)\s*(-?\d*\.?\d+)\s*", text)
        if not parts:
            raise HrldetError(f"found {text!r}; expected a limit such as 'ap50>=0.3', in quotes")
        if (key := parts[1].lower()) not in METRICS:
            (nearest,) = difflib.get_close_matches(key, METRICS, 1, 0)
            raise HrldetError(f"unknown metric {parts[1]}; the nearest is {nearest}")
        return cls(key, parts[2], float(parts[3]))

    def describe_failure(self, run: Metrics) -> str | None:
        """Return None if `run` meets the requirement. A missing metric is a failure."""
        value = run.get(self.key)
        if value is not None and _OPERATORS[self.comparison](value, self.limit):
            return None
        actual = "not measured" if value is None else f"{value:.4g}"
        required = f"required {self.comparison} {self.limit:g}"
        return f"{run['model']} on {run['source']}: {self.key} is {actual}, {required}"
