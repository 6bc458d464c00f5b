"""HRL-Det's Table 3 on the flight preset: new agents over the shipped model's frozen features.

python benchmarks/method.py VISDRONE OUT [VARIANT ...]

VISDRONE contains `train` and `val`. Finished runs are stored in OUT, so the command resumes.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from frozen import TrainingObservations, ValidationSet, create_detector, find_base_model
from measurement import print_row

from hrldet_ros.common.arrays import Array, Image
from hrldet_ros.models.agent import Agent
from hrldet_ros.models.glimpse import Observation
from hrldet_ros.models.search_model import SearchModel, SearchStage
from hrldet_ros.runtime.stages import Stage
from hrldet_ros.structures.detections import Detections
from hrldet_ros.training.engine.logger import read_log
from hrldet_ros.training.engine.loop import StageLimit
from hrldet_ros.training.engine.method import METHODS, PARTS, AgentMethod
from hrldet_ros.training.trainers.agent import train_agent

UPDATE_COUNT, IMAGE_COUNT, SEEDS = 400, 1800, (0, 1, 2)
ALL_PARTS = METHODS["flight"].switch_parts(set(PARTS) - {"paper-reward"})
VARIANTS = {
    "whole": ALL_PARTS,
    "no-node-bse": ALL_PARTS.switch_parts(off=["ode"]),
    "no-lyapunov-reward": ALL_PARTS.switch_parts(
        off=["step-reward", "shaping", "lyapunov", "early-stop"]
    ),
    "no-entropy-masking": ALL_PARTS.switch_parts(off=["soft", "temperature", "kl", "masking"]),
    "paper-reward": ALL_PARTS.switch_parts(["paper-reward"]),
    "default": METHODS["flight"],
}
COLUMN_DECIMALS = {"ap": 4, "ap50": 4, "searched_iou": 3, "search_steps": 2, "search_triggered": 3}


class AgentExperiment:
    """Computes the training and validation observations once, for all agents."""

    def __init__(self, dataset_path: Path) -> None:
        self._training = TrainingObservations(dataset_path, (0.02, 0.05, 0.08), IMAGE_COUNT)
        self._validation = ValidationSet(dataset_path)
        self._model = SearchModel.load(find_base_model())
        self._surveys = self._validation.run_surveys(self._model.spec.search.survey_size)
        observations: list[Observation] = []

        @torch.no_grad()
        def record_observation(*inputs: Array) -> list[Array]:
            observation = self._model.glimpse.compute_observation(*map(torch.from_numpy, inputs))
            observations.append(observation)
            outputs = SearchStage(self._model, "none").search_from_observation(observation)
            return [output.numpy() for output in outputs]

        for index, image in enumerate(self._validation.images):
            self._run_detector(index, image, record_observation)
        self._proposal_counts = [len(observation.proposals) for observation in observations]
        self._observations = Observation(*map(torch.cat, zip(*observations, strict=True)))

    def evaluate_method(self, method: AgentMethod, seed: int, directory: Path) -> dict[str, float]:
        """Train a new agent with its checkpoint in `directory`, and return its metrics."""
        torch.manual_seed(seed)
        model, limit = self._model, StageLimit(steps=UPDATE_COUNT)
        model.agent = Agent(model.glimpse.size, method.apply_to_spec(model.spec))
        sampler = self._training.create_agent_sampler(seed)
        train_agent(model, sampler, directory / "agent.pt", limit, method, seed)
        with torch.no_grad():
            outputs = SearchStage(model, "teacher").search_from_observation(self._observations)
        image_outputs = zip(
            *(output.split(self._proposal_counts) for output in outputs), strict=True
        )

        def get_next_outputs(*_: Array) -> list[Array]:
            return [output.numpy() for output in next(image_outputs)]

        metrics = self._validation.compute_metrics(
            lambda index, image: self._run_detector(index, image, get_next_outputs)
        )
        seconds = read_log(directory / "agent.jsonl")[-1]["seconds"]
        return {key: metrics[key] for key in (*COLUMN_DECIMALS, "seed_iou")} | {"seconds": seconds}

    def _run_detector(self, index: int, image: Image, search_stage: Stage) -> Detections:
        return create_detector(self._model.spec, self._surveys[index], search_stage)(image, 0.0)


def main(dataset_path: str, output_directory: str, *variant_names: str) -> None:
    experiment = None
    print_row("", *COLUMN_DECIMALS)
    for name in variant_names or VARIANTS:
        runs, cells = [], []
        for seed in SEEDS:
            metrics_path = Path(output_directory, f"{name}-{seed}", "figures.json")
            if not metrics_path.exists():
                experiment = experiment or AgentExperiment(Path(dataset_path))
                metrics = experiment.evaluate_method(VARIANTS[name], seed, metrics_path.parent)
                metrics_path.write_text(json.dumps(metrics))
            runs.append(json.loads(metrics_path.read_text()))
        for key, decimals in COLUMN_DECIMALS.items():
            values = [run[key] for run in runs]
            cells.append(f"{np.mean(values):.{decimals}f} ± {np.std(values, ddof=1):.{decimals}f}")
        print_row(name, *cells)
    print(f"The proposals' IoU before the search is {runs[0]['seed_iou']:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
