"""A training run: the stages in order, in the directory that becomes the model directory."""

from collections.abc import Mapping
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import torch

from hrldet_ros.common.errors import HrldetError
from hrldet_ros.config.model_directory import ModelDirectory, ModelSpec
from hrldet_ros.data.datasets.dataset import Dataset
from hrldet_ros.models.paper_glimpse import PaperGlimpse
from hrldet_ros.models.search_model import SearchModel
from hrldet_ros.models.survey import SURVEY_ARCHITECTURES
from hrldet_ros.runtime.torch_backend import find_device
from hrldet_ros.training.calibration import calibrate_int8
from hrldet_ros.training.data.proposals import ProposalSampler
from hrldet_ros.training.engine import distributed
from hrldet_ros.training.engine.logger import draw_curves
from hrldet_ros.training.engine.loop import StageLimit
from hrldet_ros.training.engine.method import METHODS, AgentMethod
from hrldet_ros.training.engine.optimizer import use_mixed_precision
from hrldet_ros.training.engine.run_directory import CHECKPOINT_DIRECTORY, lock_run_directory
from hrldet_ros.training.engine.stage_allocation import STAGES, check_has_objects
from hrldet_ros.training.trainers.agent import train_agent
from hrldet_ros.training.trainers.distill import distill_student
from hrldet_ros.training.trainers.glimpse import train_glimpse
from hrldet_ros.training.trainers.planner import train_planner
from hrldet_ros.training.trainers.regions import train_regions
from hrldet_ros.training.trainers.survey import train_survey


def train_search(
    dataset: Dataset,
    spec: ModelSpec,
    output_directory: Path,
    limits: Mapping[str, StageLimit],
    start: ModelDirectory | None = None,
    device: str = "auto",
    seed: int = 0,
    method: AgentMethod | None = None,
    validation_set: Dataset | None = None,
) -> None:
    """Train the stages in `limits`, from `start` or from ImageNet weights, and save the model.

    Calling it again after an interruption resumes. The groups in `spec.held_out` are excluded.
    The AP on `validation_set`, by default those groups, decides whether the model may run in INT8.
    """
    held_out = dataset.select_groups(spec.held_out)
    dataset, method = dataset.exclude_groups(spec.held_out), method or METHODS[spec.preset]
    check_has_objects(dataset)
    if start and SURVEY_ARCHITECTURES[start.spec.preset] != SURVEY_ARCHITECTURES[spec.preset]:
        raise HrldetError(
            f"--from {start.name} has the {start.spec.preset} preset, which shares no weights with "
            f"the {spec.preset} preset; omit --from or --preset"
        )
    directory, requested_device = output_directory / CHECKPOINT_DIRECTORY, find_device(device)
    with (
        lock_run_directory(output_directory, dataset, spec, start, seed, method),
        ExitStack() as process_group,
    ):
        torch_device = process_group.enter_context(distributed.join_process_group(requested_device))
        torch.manual_seed(seed)
        model = _create_initial_model(spec, start).to(torch_device)
        torch.manual_seed(seed + (distributed.get_rank() << 32))
        if limit := limits.get("survey"):
            train_survey(model, dataset, directory / "survey.pt", limit, seed)
        if spec.preset == "flight" and not (start and start.spec.preset == "flight"):
            # Unlike ImageNet's, the survey's backbone is already trained on these objects.
            model.glimpse.trunk.load_state_dict(model.survey.trunk.state_dict(), strict=False)
        if isinstance(model.glimpse, PaperGlimpse):
            model.glimpse.precision = partial(use_mixed_precision, torch_device)
        model.eval()
        if limit := limits.get("glimpse"):
            train_glimpse(model, dataset, directory / "glimpse.pt", limit, seed)
        if limits.keys() & {"agent", "distill"}:
            sampler = ProposalSampler(model, dataset, torch_device)
            with closing(sampler.store):
                if limit := limits.get("agent"):
                    path = directory / "agent.pt"
                    train_agent(model, sampler.sample_observations, path, limit, method, seed)
                if (limit := limits.get("distill")) and spec.encoder == "ode":
                    distill_student(model, sampler, directory / "distill.pt", limit, seed)
        if (limit := limits.get("plan")) and spec.planner:
            train_planner(model, dataset, directory / "plan.pt", limit, seed)
        if distributed.get_rank():
            return
        process_group.close()  # The rest runs in one process.
        if limits.keys() & {"survey", "glimpse", "plan"}:
            model.ranges, model.regions = {}, None
        if "plan" in limits and spec.preset == "flight":
            calibrate_int8(model, dataset, validation_set or held_out)
        if (limit := limits.get("regions")) and spec.planner:
            train_regions(model, dataset, directory / "regions.pt", limit, seed)
        log_paths = (directory / f"{stage}.jsonl" for stage in STAGES)
        draw_curves(log_paths, output_directory / "curves.png")
        if held_out.samples:
            model.spec = spec.with_changes("the run", held_out_digest=held_out.compute_digest())
        model.save(output_directory)


def _create_initial_model(spec: ModelSpec, start: ModelDirectory | None) -> SearchModel:
    """The compatible weights of `start`, and ImageNet weights for the remaining backbones."""
    is_new_preset = not start or start.spec.preset != spec.preset
    try:
        model = SearchModel(spec, imagenet=is_new_preset)
    except OSError as error:
        raise HrldetError(
            f"cannot download the ImageNet weights ({error!s:.200}); "
            "connect to the internet once, or start from a model with --from"
        ) from error
    if start:
        start_model = SearchModel.load(start)
        model.ranges = start_model.ranges
        skipped: tuple[str, ...] = ("glimpse.", "agent.") if is_new_preset else ()
        if start.spec.encoder != spec.encoder:
            skipped += ("agent.",)
        if start.spec.labels != spec.labels:
            skipped += ("survey.out.", "glimpse.class_head.", "planner.")
        compatible = {
            k: v for k, v in start_model.state_dict().items() if not k.startswith(skipped)
        }
        model.load_state_dict(compatible, strict=False)
    return model
