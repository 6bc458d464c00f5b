"""`hrldet train search` and `hrldet distill`: read a data set, train, and score the model."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from hrldet_ros.common.errors import HrldetError
from hrldet_ros.common.files import write_atomically
from hrldet_ros.common.memory import configure_allocator
from hrldet_ros.config.choices import Preset
from hrldet_ros.config.model_directory import ModelDirectory, ModelSpec
from hrldet_ros.data.datasets.dataset import Dataset
from hrldet_ros.data.datasets.formats import read_dataset
from hrldet_ros.data.datasets.summary import summarize_dataset
from hrldet_ros.evaluation.precision import compute_average_precision
from hrldet_ros.pipeline.loading import load
from hrldet_ros.training.calibration import SCORED_IMAGE_COUNT, detect_samples
from hrldet_ros.training.data.background import add_background_images
from hrldet_ros.training.engine import distributed
from hrldet_ros.training.engine.loop import StageLimit
from hrldet_ros.training.engine.method import METHODS
from hrldet_ros.training.engine.run_directory import CHECKPOINT_DIRECTORY, read_unfinished_spec
from hrldet_ros.training.engine.stage_allocation import allocate_minutes, create_spec
from hrldet_ros.training.run import train_search

_FINALIZATION_SECONDS = 30.0  # To calibrate, save, draw and export.
_SCORING_SECONDS = {"flight": 0.05, "large": 0.2, "paper": 20.0}  # For each image, on two cores.
_MIN_TRAINING_FRACTION = 0.5  # Of --minutes, however long reading and scoring take.


@dataclass(frozen=True)
class TrainingRequest:
    dataset: Path
    output_directory: Path
    minutes: float
    start: str | None = None
    survey_size: int | None = None
    preset: Preset | None = None
    enabled_parts: Sequence[str] = ()
    disabled_parts: Sequence[str] = ()
    thermal: bool | None = None
    overhead: bool | None = None
    background: Sequence[Path] = ()


def train_from_request(request: TrainingRequest, device: str, seed: int, start_time: float) -> None:
    """`request.minutes` counts from `start_time`, the `time.monotonic()` of the command's start."""
    configure_allocator()
    output_directory, is_rank_zero = request.output_directory, not distributed.get_rank()
    unfinished = read_unfinished_spec(output_directory) if is_rank_zero else None
    start = ModelDirectory.find(request.start) if request.start else None
    preset = request.preset or (start.spec.preset if start else "flight")
    method = METHODS[preset].switch_parts(request.enabled_parts, request.disabled_parts)
    data = read_dataset(request.dataset, "train", lenient=True)
    if unfinished and set(data.labels) < set(unfinished.labels):
        # Release 0.3.0 counted Roboflow's project category as a class.
        data = data.map_labels(data.labels, unfinished.labels)
    size = request.survey_size or (unfinished.search.survey_size if unfinished else None)
    spec = create_spec(data, start, size, seed, preset, method)
    if unfinished:
        stored_fields = {"held_out", "thermal", "overhead", "planner", "max_steps", "search"}
        stored = unfinished.model_dump(include=stored_fields)
        stored["search"]["survey_size"] = size
        spec = spec.with_changes("the run", **stored)
    spec = spec.with_changes("the options", thermal=request.thermal, overhead=request.overhead)
    validation_set, split_name = _select_validation_set(request.dataset, data, spec)
    if is_rank_zero:
        print(summarize_dataset(data))
        count = len(data.select_groups(spec.held_out).samples)
        print(f"{count} images held out; survey size {spec.search.survey_size}", flush=True)
    data, image_count = add_background_images(data, request.background), len(validation_set.samples)
    reserved = time.monotonic() - start_time + _FINALIZATION_SECONDS
    reserved += _SCORING_SECONDS[preset] * image_count
    reserved += _SCORING_SECONDS["flight"] * min(image_count, SCORED_IMAGE_COUNT)  # Calibration.
    minutes = max(request.minutes - reserved / 60, _MIN_TRAINING_FRACTION * request.minutes)
    limits = allocate_minutes(minutes, preset)
    train_search(data, spec, output_directory, limits, start, device, seed, method, validation_set)
    if is_rank_zero:
        if data.skipped:
            with write_atomically(output_directory / CHECKPOINT_DIRECTORY / "skipped.txt") as path:
                path.write_text("\n".join(map(str, data.skipped)), "utf-8", "surrogateescape")
        _print_scores(output_directory, validation_set, split_name, ["student"])


def distill_from_dataset(
    model: str, dataset: Path, output_directory: Path, minutes: float, device: str
) -> None:
    teacher, limits = ModelDirectory.find(model), {"distill": StageLimit(minutes=minutes)}
    if teacher.spec.encoder != "ode":
        raise HrldetError(f"{model} has no ODE encoder to distill")
    data = read_dataset(dataset, "train", lenient=True)
    train_search(data, teacher.spec, output_directory, limits, teacher, device)
    if not distributed.get_rank():
        validation_set, split_name = _select_validation_set(dataset, data, teacher.spec)
        _print_scores(output_directory, validation_set, split_name, ["teacher", "student"])


def _select_validation_set(path: Path, data: Dataset, spec: ModelSpec) -> tuple[Dataset, str]:
    """The `val` split if it is disjoint from `train`, or else the held-out images; and its name."""
    with suppress(HrldetError):
        val = read_dataset(path, "val", lenient=True)
        training_paths = {sample.image.resolve() for sample in data.samples}
        if not any(sample.image.resolve() in training_paths for sample in val.samples):
            return val.map_labels(val.labels, spec.labels), "val"
    return data.select_groups(spec.held_out).map_labels(data.labels, spec.labels), "held-out"


def _print_scores(directory: Path, data: Dataset, split_name: str, policies: Sequence[str]) -> None:
    print(f"Saved {directory.resolve()}", flush=True)
    for policy in policies:
        (pairs,) = detect_samples([load(directory.resolve(), "auto", policy=policy)], data.samples)
        metrics = compute_average_precision(pairs, data.labels) if pairs else {"ap": None}
        if metrics["ap"] is None:
            print(f"{policy}: not scored, since no labelled image was held out")
        else:
            scores = f"AP {metrics['ap']:.3f}, AP50 {metrics['ap50']:.3f}"
            print(f"{policy}: {scores} on {len(pairs)} {split_name} images")
