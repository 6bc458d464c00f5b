"""A stage's progress bar, JSON Lines log, TensorBoard events and loss curves."""

import json
import sys
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path

from matplotlib.figure import Figure
from tensorboardX import SummaryWriter
from torch import Tensor
from tqdm import tqdm

from hrldet_ros.common.files import write_atomically
from hrldet_ros.training.engine import distributed

_LOG_INTERVAL_FRACTION, _LOG_INTERVAL_SECONDS = 0.02, 60.0  # Whichever elapses first.
_ENTRIES_PER_LINE = 5  # Log entries for each printed line, if stderr is not a terminal.


class TrainingLogger:
    """Writes beside `checkpoint`, from rank 0 only. `later_minutes` is as in `StageLimit`."""

    def __init__(self, checkpoint: Path, step: int, seconds: float, later_minutes: float) -> None:
        self._log_path, self._stage = checkpoint.with_suffix(".jsonl"), checkpoint.stem
        self._values: dict[str, list[Tensor | float]] = defaultdict(list)
        self._first_step, self._entry_count, self._later_minutes = step, 0, later_minutes
        self._last_entry = (seconds, 0.0, 0.0)  # Seconds, progress and seconds waited for data.
        self._resources = ExitStack()

    def record_values(self, **values: float | Tensor) -> None:
        """Add this step's values. A log entry has their means since the previous entry."""
        for name, value in values.items():
            self._values[name].append(value.detach() if isinstance(value, Tensor) else value)

    def finish_step(self, step: int, seconds: float, progress: float, waited: float) -> None:
        """`waited` is the cumulative time in seconds that the steps spent waiting for data."""
        if distributed.get_rank():
            self._values.clear()
            return
        remaining = seconds * (1 - progress) / max(progress, 1e-9) + 60 * self._later_minutes
        text = f"{self._stage:8}{progress:4.0%}, {tqdm.format_interval(remaining)} left in the run"
        self._progress_bar.set_description_str(text, refresh=False)
        self._progress_bar.update(progress - self._progress_bar.n)
        last_seconds, last_progress, last_waited = self._last_entry
        due_progress = min(1.0, last_progress + _LOG_INTERVAL_FRACTION)
        if progress < due_progress and seconds < last_seconds + _LOG_INTERVAL_SECONDS:
            return
        means = {name: round(float(sum(v) / len(v)), 4) for name, v in self._values.items()}
        self._progress_bar.set_postfix(dict([*means.items()][:3]), refresh=False)
        if self._progress_bar.disable and self._entry_count % _ENTRIES_PER_LINE == 0:
            print(text, *(f"{k} {v:g}" for k, v in means.items()), sep="; ", file=sys.stderr)
        if waited:
            means["waiting_for_data"] = round((waited - last_waited) / (seconds - last_seconds), 4)
        self._write_entry(step, seconds, means)
        self._values.clear()
        self._last_entry, self._entry_count = (seconds, progress, waited), self._entry_count + 1

    def close(self) -> None:
        self._resources.close()

    @cached_property
    def _progress_bar(self) -> tqdm:
        bar = tqdm(total=1, bar_format="{desc} |{bar}|{postfix}", disable=None)
        return self._resources.enter_context(bar)

    @cached_property
    def _summary_writer(self) -> SummaryWriter:
        directory = self._log_path.parent / "tensorboard" / self._stage
        writer = SummaryWriter(str(directory), purge_step=self._first_step + 1, flush_secs=10)
        return self._resources.enter_context(writer)

    def _write_entry(self, step: int, seconds: float, means: dict[str, float]) -> None:
        for name, value in means.items():
            self._summary_writer.add_scalar(f"{self._stage}/{name}", value, step)
        path, entries = self._log_path, [{"step": step, "seconds": round(seconds, 1)} | means]
        if not self._entry_count:  # Drop the entries after the checkpoint: those steps run again.
            entries = [e for e in read_log(path) if e["step"] <= self._first_step] + entries
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a" if self._entry_count else "w") as log:
            log.writelines(json.dumps(entry) + "\n" for entry in entries)


def read_log(path: Path) -> list[dict[str, float]]:
    entries = []
    for line in path.read_text().splitlines() if path.exists() else ():
        with suppress(json.JSONDecodeError):  # SIGKILL can truncate the last line.
            entries.append(json.loads(line))
    return entries


def draw_curves(log_paths: Iterable[Path], image_path: Path) -> None:
    """One row for each stage's log, and one plot for each of its first three values."""
    stages = {path.stem: entries for path in log_paths if (entries := read_log(path))}
    figure = Figure((9, 2.2 * max(1, len(stages))), layout="constrained")
    for row, (stage, entries) in enumerate(stages.items()):
        names = dict.fromkeys(name for entry in entries for name in [*entry][2:])
        for column, name in enumerate([*names][:3]):
            axes = figure.add_subplot(len(stages), 3, 3 * row + column + 1)
            axes.plot(*zip(*((e["step"], e[name]) for e in entries if name in e), strict=True))
            axes.set_title(f"{stage}: {name.replace('_', ' ')}", fontsize=10)
    figure.supxlabel("Steps", fontsize=10)
    with write_atomically(image_path) as temporary_path:
        figure.savefig(temporary_path)
