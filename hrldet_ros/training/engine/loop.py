"""The training loop of every stage: limits, random seed and checkpoints."""

import math
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from hrldet_ros.common.errors import HrldetError
from hrldet_ros.common.files import write_atomically
from hrldet_ros.training.engine.distributed import broadcast_from_rank_zero, get_rank
from hrldet_ros.training.engine.logger import TrainingLogger

_CHECKPOINT_SECONDS = 30.0
_OPTIONAL_PARTS = {"aids", "aids_optimiser"}  # Release 0.1.0 had no such networks.
_RESTART_SUGGESTION = "delete the file to restart the stage at step 0"


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


Parts = dict[str, Stateful]


@dataclass(frozen=True)
class StageLimit:
    """A stage ends after `minutes` or `steps`, whichever is first. Both count across resumes."""

    minutes: float = math.inf
    steps: float = math.inf
    later_minutes: float = 0.0
    """The duration of the run's later stages, for the estimate of the remaining time."""


class TrainingLoop:
    """Yields the stage's progress, from 0 up to 1, once per step.

    The constructor restores `parts` from `checkpoint`, so an interrupted stage resumes and a
    finished one yields nothing. The keys of `parts` are stored in the file. With `seed`, it also
    seeds torch, differently for each stage, rank and resumed step.
    """

    def __init__(
        self, checkpoint: Path, limit: StageLimit, parts: Parts, seed: int | None = None
    ) -> None:
        self.step, self.seconds, self._is_done, self._data_wait = 0, 0.0, False, 0.0
        self._checkpoint, self._parts = checkpoint, parts
        self._limit = broadcast_from_rank_zero(lambda: limit)  # All ranks stop at the same step.
        if saved := broadcast_from_rank_zero(self._read_checkpoint):
            if not parts.keys() - _OPTIONAL_PARTS <= saved["parts"].keys() <= parts.keys():
                raise HrldetError(
                    f"checkpoint {checkpoint} has the parts {sorted(saved['parts'])}, expected "
                    f"{sorted(parts)}; {_RESTART_SUGGESTION}"
                )
            self.step, self.seconds, self._is_done = saved["step"], saved["seconds"], saved["done"]
            for name, state in saved["parts"].items():
                parts[name].load_state_dict(state)
        if seed is not None:
            entropy = [seed, self.step, get_rank(), *checkpoint.stem.encode()]
            torch.manual_seed(np.random.SeedSequence(entropy).generate_state(1)[0])
        self._logger = TrainingLogger(checkpoint, self.step, self.seconds, limit.later_minutes)
        self.log = self._logger.record_values

    @property
    def progress(self) -> float:
        if self._is_done:
            return 1.0
        return min(1.0, max(self.seconds / 60 / self._limit.minutes, self.step / self._limit.steps))

    def __iter__(self) -> Iterator[float]:
        if self._is_done:
            return
        saved_at, now = self.seconds, time.monotonic()
        interval = min(_CHECKPOINT_SECONDS, max(2.0, 6 * self._limit.minutes))
        with closing(self._logger):
            while self.progress < 1:
                yield self.progress
                self.step += 1
                step_start, now = now, time.monotonic()
                self.seconds += broadcast_from_rank_zero(lambda: now - step_start)  # noqa: B023
                self._logger.finish_step(self.step, self.seconds, self.progress, self._data_wait)
                if self.seconds - saved_at > interval and self.progress < 1:
                    self._save_checkpoint()
                    saved_at = self.seconds
        self._is_done = True
        self._save_checkpoint()

    def reduce_time_limit(self, seconds: float) -> None:
        """Subtract `seconds` of setup time from the time limit, but at most half of it."""
        minutes = max(self._limit.minutes - seconds / 60, self._limit.minutes / 2)
        self._limit = broadcast_from_rank_zero(lambda: replace(self._limit, minutes=minutes))

    @contextmanager
    def count_data_wait(self) -> Iterator[None]:
        start = time.monotonic()
        yield
        self._data_wait += time.monotonic() - start

    def _read_checkpoint(self) -> dict[str, Any] | None:
        if not self._checkpoint.exists():
            return None
        try:
            return dict(torch.load(self._checkpoint, map_location="cpu", weights_only=True))
        except Exception as error:  # zipfile, pickle and torch errors share no other base class.
            problem = f"checkpoint {self._checkpoint} is damaged ({error!s:.200})"
            raise HrldetError(f"{problem}; {_RESTART_SUGGESTION}") from error

    def _save_checkpoint(self) -> None:
        if get_rank():
            return
        position = {"step": self.step, "seconds": self.seconds, "done": self._is_done}
        parts = {name: part.state_dict() for name, part in self._parts.items()}
        with write_atomically(self._checkpoint) as path, path.open("wb") as file:
            torch.save({"format": 1, **position, "parts": parts}, file)


def interpolate_cosine(start: float, end: float, progress: float) -> float:
    """Half a cosine from `start` at progress 0 to `end` at 1 (Eq. 28)."""
    return end + (start - end) / 2 * (1 + math.cos(math.pi * progress))
