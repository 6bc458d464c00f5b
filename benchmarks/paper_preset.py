"""The size of a model of the paper preset, and its search after a short run. The command resumes.

python benchmarks/paper_preset.py VISDRONE OUT

The model keeps the shipped survey. Its searches start from that survey's proposals on images of
`val`, and are compared with those of an untrained agent.
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from hrldet_ros.config.model_directory import WEIGHTS_FILE, ModelDirectory
from hrldet_ros.data.datasets.formats import read_dataset
from hrldet_ros.models.agent import Agent
from hrldet_ros.models.geometry import compute_paired_iou
from hrldet_ros.models.glimpse import Observation
from hrldet_ros.models.search_model import SearchModel
from hrldet_ros.training.data.proposals import GlimpseBatch, ProposalSampler
from hrldet_ros.training.engine.logger import read_log
from hrldet_ros.training.engine.loop import StageLimit
from hrldet_ros.training.engine.method import METHODS
from hrldet_ros.training.engine.optimizer import use_mixed_precision
from hrldet_ros.training.engine.run_directory import CHECKPOINT_DIRECTORY
from hrldet_ros.training.engine.stage_allocation import create_spec
from hrldet_ros.training.rl.rewards import Reward, is_taken
from hrldet_ros.training.run import train_search

STAGE_STEPS = {"glimpse": 80, "agent": 1400, "distill": 10}
IMAGE_COUNT = 16


def count_gigaflops(module: torch.nn.Module, *inputs: torch.Tensor) -> float:
    """A multiply-add counts as two operations."""
    with FlopCounterMode(display=False) as counter:
        module(*inputs)
    return counter.get_total_flops() / 1e9


def train_model(dataset_path: Path, output_directory: Path) -> None:
    dataset, initial_model = read_dataset(dataset_path, "train"), ModelDirectory.find("visdrone")
    spec = create_spec(dataset, initial_model, preset="paper")
    limits = {stage: StageLimit(steps=steps) for stage, steps in STAGE_STEPS.items()}
    train_search(dataset, spec, output_directory, limits, initial_model, "cpu")


def print_model_size(model: SearchModel, batch: GlimpseBatch, observation: Observation) -> None:
    for name, part in (*model.named_children(), ("ResNet-34", model.glimpse.trunk), ("all", model)):
        print(f"{name}: {sum(p.numel() for p in part.parameters()) / 1e6:.2f} M parameters")
    crop_gigaflops = count_gigaflops(model.glimpse, batch.pixels[:1], batch.proposals[:1])
    print(f"One crop: {crop_gigaflops:.2f} GFLOPs")
    features = observation.features[:1]
    state = torch.nn.functional.pad(features, (0, model.agent.state_size - features.shape[1]))
    for name in ("teacher", "student"):
        encoder, action = model.agent.get_submodule(name), torch.zeros(1, dtype=torch.long)
        print(f"{name}: {count_gigaflops(encoder, state, action):.4f} GFLOPs per step")


def print_returns(model: SearchModel, batch: GlimpseBatch, observation: Observation) -> None:
    torch.manual_seed(0)
    reward = Reward.from_method(METHODS["paper"].switch_parts(off=["shaping"]))
    is_matched = batch.classes >= 0
    baseline = reward.compute_trigger_reward(batch.proposals, batch.labels, is_matched).mean()
    print(f"{len(is_matched)} proposals; an immediate trigger has a return of {baseline:.2f}")
    untrained_agent = Agent(model.glimpse.size, model.spec)
    for name, agent, encoder in (
        ("untrained", untrained_agent, untrained_agent.teacher),
        ("teacher", model.agent, model.agent.teacher),
        ("student", model.agent, model.agent.student),
    ):
        trajectories = agent.run_search(model.glimpse, observation, encoder)
        iou = compute_paired_iou(trajectories.paths, batch.labels[:, None])[is_matched].mean(0)
        returns = reward(trajectories, batch.labels, is_matched).sum(1)
        mean_steps = is_taken(trajectories.actions).sum(1).float().mean()
        print(
            f"{name}: return {returns.mean():.2f} ± {returns.std() / len(returns) ** 0.5:.2f}, "
            f"{mean_steps:.1f} steps, IoU from {iou[0]:.3f} to {iou[-1]:.3f}"
        )


def print_training_trends(output_directory: Path) -> None:
    """Print each logged value's mean over the first and the last fifth of its stage."""
    for stage in STAGE_STEPS:
        log = read_log(output_directory / CHECKPOINT_DIRECTORY / f"{stage}.jsonl")
        for name in [*log[-1]][2:]:
            values = [entry[name] for entry in log if name in entry]
            window = max(1, len(values) // 5)
            first, last = np.mean(values[:window]), np.mean(values[-window:])
            print(f"{stage} {name}: {first:.3f} to {last:.3f} over {log[-1]['step']} steps")


def main(dataset_path: Path, output_directory: Path) -> None:
    if not (output_directory / WEIGHTS_FILE).exists():
        train_model(dataset_path, output_directory)
    model, device = SearchModel.load(ModelDirectory.find(output_directory)), torch.device("cpu")
    with torch.no_grad():
        sampler = ProposalSampler(model, read_dataset(dataset_path, "val"), device)
        model.glimpse.precision = partial(use_mixed_precision, device)
        torch.manual_seed(0)
        sampler.refresh(IMAGE_COUNT)
        batch = sampler.sample_batch(IMAGE_COUNT)
        observation = model.glimpse.compute_observation(batch.pixels, batch.proposals)
        print_model_size(model, batch, observation)
        print_returns(model, batch, observation)
    print_training_trends(output_directory)


if __name__ == "__main__":
    main(*(Path(argument).absolute() for argument in sys.argv[1:]))
