"""An output directory holds one run. If that is unfinished, only the same command resumes it."""

import fcntl
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hrldet_ros.common.errors import HrldetError
from hrldet_ros.common.files import read_json, remove_temporary_files, write_atomically
from hrldet_ros.config import model_directory
from hrldet_ros.config.model_directory import WEIGHTS_FILE, ModelDirectory, ModelSpec
from hrldet_ros.data.datasets.dataset import Dataset
from hrldet_ros.training.engine import distributed
from hrldet_ros.training.engine.method import AgentMethod

CHECKPOINT_DIRECTORY = "checkpoints"
_RUN_FILE = f"{CHECKPOINT_DIRECTORY}/run.json"


def check_not_finished(result_path: Path, kind: str) -> None:
    """Raise if `result_path`, the last file that a run writes, exists."""
    if result_path.exists():
        directory = result_path.parent
        raise HrldetError(f"{directory} holds a finished {kind}; delete it or choose another --out")


def read_unfinished_spec(directory: Path) -> ModelSpec | None:
    """The settings of the unfinished run in `directory`, or None. Raises if it has finished."""
    check_not_finished(directory / WEIGHTS_FILE, "model")
    if not (directory / _RUN_FILE).exists():
        return None
    return ModelSpec.parse(read_json(directory / _RUN_FILE).get("settings"), directory / _RUN_FILE)


@contextmanager
def lock_run_directory(
    directory: Path,
    dataset: Dataset,
    spec: ModelSpec,
    start: ModelDirectory | None,
    seed: int,
    method: AgentMethod,
) -> Iterator[None]:
    """Lock `directory`. Raises if it is locked, or holds a finished run or a different one."""
    if distributed.get_rank():
        yield
        return
    read_unfinished_spec(directory)
    run = {
        "images": len(dataset.samples),
        "data": dataset.compute_digest(),
        "start": start and start.digest,
        "settings": spec.model_dump(mode="json"),
        "seed": seed,
        "parts": sorted(method.parts),
    }
    (directory / CHECKPOINT_DIRECTORY).mkdir(parents=True, exist_ok=True)
    with (directory / CHECKPOINT_DIRECTORY / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise HrldetError(f"another process is training in {directory}") from None
        _write_or_check_run_file(directory, run)
        remove_temporary_files(directory / CHECKPOINT_DIRECTORY)
        yield


def _write_or_check_run_file(directory: Path, run: dict[str, Any]) -> None:
    if not (spec := read_unfinished_spec(directory)):
        with write_atomically(directory / _RUN_FILE) as temporary_path:
            temporary_path.write_text(json.dumps(run, indent=2), encoding="utf-8")
        return
    saved = run | read_json(directory / _RUN_FILE) | {"settings": spec.model_dump(mode="json")}
    get_replacement = model_directory.get_replacement_digest
    if changed := [key for key in run if run[key] not in (saved[key], get_replacement(saved[key]))]:
        raise HrldetError(
            f"{directory} holds an unfinished run with other {' and '.join(changed)}; "
            "repeat its command to resume it, or choose another --out"
        )
