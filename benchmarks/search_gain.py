"""The AP that the search adds, against the same glimpse with heads that are trained without it.

python benchmarks/search_gain.py VISDRONE OUT

VISDRONE contains `train` and `val`. Each variant's heads get the same fine-tuning, over frozen
features. The displaced cases shift all proposals of an image in one random direction.
"""

import copy
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from frozen import TrainingObservations, ValidationSet, create_detector, find_base_model
from torch import Tensor, nn

from hrldet_ros.common.arrays import Array, Image
from hrldet_ros.config.model_directory import ModelSpec
from hrldet_ros.detectors.search.pipeline import SearchPipeline
from hrldet_ros.models.agent import Agent
from hrldet_ros.models.glimpse import Observation
from hrldet_ros.models.search_model import SearchModel
from hrldet_ros.ops import boxes as bx
from hrldet_ros.ops import image_transforms
from hrldet_ros.runtime.torch_backend import TorchStage
from hrldet_ros.structures.detections import Detections
from hrldet_ros.structures.profiling import FrameProfile
from hrldet_ros.structures.trace import SearchTrace
from hrldet_ros.training.data.proposals import GlimpseBatch
from hrldet_ros.training.engine.loop import StageLimit
from hrldet_ros.training.engine.method import METHODS
from hrldet_ros.training.engine.optimizer import Optimizer
from hrldet_ros.training.trainers.agent import train_agent
from hrldet_ros.training.trainers.glimpse import compute_head_losses

UPDATE_COUNT, BATCH_SIZE, IMAGE_COUNT = 1000, 256, 2400
CASES = {"stills": (960, 0), "survey 640": (640, 0), "2 px off": (960, 2), "6 px off": (960, 6)}
"""Each case's survey size, and the displacement of its proposals in frame pixels."""
SECOND_GLIMPSE_IOU = 0.7  # A box with a lower IoU with its proposal gets a second glimpse.


class TunableSearchStage(nn.Module):
    """A search stage with its own heads. `use_values` adds the agent's values to the logits."""

    def __init__(self, model: SearchModel, use_search: bool, use_values: bool = False) -> None:
        super().__init__()
        self.glimpse, self.agent = copy.deepcopy(model.glimpse), model.agent if use_search else None
        self.value_head = nn.Linear(2 * model.agent.max_steps, 1) if use_values else None
        if self.value_head:
            nn.init.zeros_(self.value_head.weight)
            nn.init.zeros_(self.value_head.bias)

    def forward(self, pixels: Tensor, proposals: Tensor) -> tuple[Tensor, ...]:
        observation = self.glimpse.compute_observation(pixels, proposals)
        logits, boxes, paths, actions = self.predict_outputs(observation)
        return boxes, logits.sigmoid(), paths, actions

    def predict_outputs(self, observation: Observation) -> tuple[Tensor, ...]:
        """Return the logits, the refined boxes, the search paths and the actions."""
        features, proposals = observation.features, observation.proposals
        paths, actions = proposals[:, None], torch.zeros(len(proposals), 1, dtype=torch.long)
        if agent := self.agent:
            with torch.no_grad():
                trajectories = agent.run_search(self.glimpse, observation, agent.student)
            features = trajectories.features[:, -1]
            paths, actions = trajectories.paths, trajectories.actions
        logits, boxes = self.glimpse.run_heads(
            features, observation.summary, proposals, paths[:, -1]
        )
        if self.value_head:
            with torch.no_grad():
                states = agent.student(*agent.rebuild_encoder_inputs(trajectories))
                values = [agent.value(states)[..., 0], agent.advantage(states)[..., -1]]
            logits = logits + self.value_head(10 * torch.cat(values, 1))
        return logits, boxes, paths, actions

    def train_heads(self, observations: TrainingObservations) -> "TunableSearchStage":
        glimpse, rng = self.glimpse, np.random.default_rng(0)
        heads = [glimpse.hidden, glimpse.class_head, glimpse.box_head, self.value_head]
        optimizer = Optimizer(nn.ModuleList(filter(None, heads)), 5e-4, 0.1)
        for step in range(UPDATE_COUNT):
            observation, target_boxes, classes = observations.sample_batch(BATCH_SIZE, rng)
            batch = GlimpseBatch(None, observation.proposals, target_boxes, classes)
            predictions = [self.predict_outputs(observation)[:2]]
            if self.agent:  # The box that is predicted at the proposal guides the search.
                inputs = observation.features, observation.summary, batch.proposals, batch.proposals
                predictions.append(glimpse.run_heads(*inputs))
            losses = sum(compute_head_losses(*prediction, batch) for prediction in predictions)
            loss = (losses[0] + 2 * losses[1]) / len(predictions)
            optimizer.minimize_at_progress(loss, step / UPDATE_COUNT)
        return self


@dataclass(frozen=True, kw_only=True)
class SecondGlimpsePipeline(SearchPipeline):
    """Repeats the glimpse for boxes that moved far, and counts both kinds in `glimpse_counts`."""

    glimpse_counts: Counter[str]

    def search_glimpses(
        self, image: Image, boxes: Array, profile: FrameProfile
    ) -> tuple[Array, Array, SearchTrace]:
        refined, scores, trace = super().search_glimpses(image, boxes, profile)
        rows = np.flatnonzero(bx.compute_iou(refined, boxes).diagonal() < SECOND_GLIMPSE_IOU)
        self.glimpse_counts.update(first=len(boxes), second=len(rows))
        if len(rows):
            refined[rows], second_scores, _ = super().search_glimpses(image, refined[rows], profile)
            scores[rows] = (scores[rows] + second_scores) / 2
        return refined, scores, trace


def run_displaced_surveys(
    validation: ValidationSet, survey_size: int, displacement: int
) -> list[tuple[Array, ...]]:
    rng, surveys = np.random.default_rng(0), []
    outputs = validation.run_surveys(survey_size)
    for (boxes, *other_outputs), image in zip(outputs, validation.images, strict=True):
        angle = rng.uniform(0, 2 * np.pi)
        scale = image_transforms.compute_survey_scale(*image.shape[1::-1], survey_size)
        shift = displacement * scale * np.array([np.cos(angle), np.sin(angle), 0, 0])
        surveys.append((boxes + shift.astype(np.float32), *other_outputs))
    return surveys


def score_variant(
    validation: ValidationSet,
    spec: ModelSpec,
    surveys: list[tuple[Array, ...]],
    stage: TunableSearchStage,
    use_second_glimpse: bool,
) -> str:
    counts = Counter[str]()

    def run_detector(index: int, image: Image) -> Detections:
        detector = create_detector(spec, surveys[index], TorchStage(stage))
        if use_second_glimpse:
            detector.pipeline = SecondGlimpsePipeline(
                **vars(detector.pipeline), glimpse_counts=counts
            )
        return detector(image, 0.0)

    metrics = validation.compute_metrics(run_detector)
    text = f"AP {metrics['ap']:.4f}, AP50 {metrics['ap50']:.4f}"
    if use_second_glimpse:
        text += f", {counts['second'] / counts['first']:.0%} with a second glimpse"
    return text


def main(dataset_path: Path, output_directory: Path) -> None:
    torch.manual_seed(0)
    observations = TrainingObservations(dataset_path, (0.0, 0.06, 0.12, 0.2), IMAGE_COUNT)
    model = SearchModel.load(base_model := find_base_model())
    # Without the ODE encoder, the agent trains ten times as fast.
    model.agent = Agent(model.glimpse.size, model.spec.model_copy(update={"encoder": "none"}))
    method, limit = METHODS["flight"].switch_parts(off=["ode"]), StageLimit(steps=2 * UPDATE_COUNT)
    sampler = observations.create_agent_sampler(0)
    train_agent(model, sampler, output_directory / "agent.pt", limit, method)
    no_search, with_search, with_values = (
        TunableSearchStage(model, *flags).train_heads(observations)
        for flags in ((False, False), (True, False), (True, True))
    )
    variants = {
        "No search": (no_search, False),
        "Search, heads trained on its final boxes": (with_search, False),
        "… and its values in the score": (with_values, False),
        "Search, and a second glimpse": (with_search, True),
        "No search, and a second glimpse": (no_search, True),
    }
    validation = ValidationSet(dataset_path)
    for case, (survey_size, displacement) in CASES.items():
        surveys = run_displaced_surveys(validation, survey_size, displacement)
        spec = base_model.with_search_settings(survey_size=survey_size).spec
        for name, variant in variants.items():
            print(
                f"{case}: {name}: {score_variant(validation, spec, surveys, *variant)}", flush=True
            )


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
