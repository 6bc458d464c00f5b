"""For the ablation: the `visdrone` model with a new agent that has no encoder, and 5 steps.

python training/no_ode.py VISDRONE OUT
"""

import sys
from pathlib import Path

from visdrone import POLICY_STEPS, VALIDATION_VIDEOS

from hrldet_ros.config.model_directory import ModelDirectory
from hrldet_ros.data.datasets.formats import read_dataset
from hrldet_ros.training.engine.loop import StageLimit
from hrldet_ros.training.engine.method import METHODS
from hrldet_ros.training.run import train_search


def main(dataset_path: Path, output_directory: Path) -> None:
    dataset = read_dataset(dataset_path, "train").exclude_groups(VALIDATION_VIDEOS)
    initial_model = ModelDirectory.find("visdrone")
    method = METHODS["flight"].switch_parts(off=["ode"])
    limits = {"agent": StageLimit(steps=POLICY_STEPS["agent"])}
    spec = method.apply_to_spec(initial_model.spec).with_changes("no_ode", max_steps=5)
    train_search(dataset, spec, output_directory, limits, initial_model, method=method)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
