"""One round of a recipe: a training run whose model initializes the next round."""

from collections.abc import Mapping
from pathlib import Path

from hrldet_ros.config.model_directory import WEIGHTS_FILE, ModelDirectory, ModelSpec
from hrldet_ros.data.datasets.dataset import Dataset
from hrldet_ros.training.engine.loop import StageLimit
from hrldet_ros.training.run import train_search


def train_round(
    dataset: Dataset,
    spec: ModelSpec,
    output_directory: Path,
    stage_steps: Mapping[str, int],
    initial_model: ModelDirectory | None,
    seed: int = 0,
) -> ModelDirectory:
    """Return the model in `output_directory`, after training it if it does not exist yet.

    The limits are steps, not minutes, so that the result does not depend on the machine's speed.
    """
    if not (output_directory / WEIGHTS_FILE).exists():
        limits = {stage: StageLimit(steps=steps) for stage, steps in stage_steps.items()}
        train_search(dataset, spec, output_directory, limits, initial_model, seed=seed)
    return ModelDirectory.find(output_directory)
