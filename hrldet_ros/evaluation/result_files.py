"""The `--json` file of `hrldet eval`, and recognition of its earlier output files."""

import json
from collections.abc import Sequence
from pathlib import Path

from hrldet_ros.common.files import has_prefix, has_title
from hrldet_ros.evaluation.metrics import Metrics


def write_scores(path: Path, runs: Sequence[Metrics]) -> None:
    path.write_text(_format_scores(runs), encoding="utf-8")


def is_scores_file(path: Path) -> bool:
    """Whether `path` has exactly the format that `write_scores` writes."""
    if not has_prefix(path, '{"format": 1, "runs": [{"source": '):
        return False
    text = path.read_text(encoding="utf-8")
    return _format_scores(json.loads(text)["runs"]) == text


def is_report_file(path: Path) -> bool:
    """Whether `path` begins as an `--html` report does."""
    return has_title(path, "hrldet evaluation")


def _format_scores(runs: Sequence[Metrics]) -> str:
    return json.dumps({"format": 1, "runs": runs}) + "\n"
