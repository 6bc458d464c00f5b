"""The recipe of the shipped `visdrone` model's region policy. Run it again to resume.

python training/regions.py VISDRONE_TRAIN BACKGROUND OUT

The model's other networks are frozen. BACKGROUND has tiles of object-free terrain.
"""

import sys
from dataclasses import replace
from pathlib import Path

from rounds import train_round
from visdrone import HELD_OUT_VIDEOS, POLICY_STEPS, VALIDATION_VIDEOS

from hrldet_ros.common.memory import configure_allocator
from hrldet_ros.config.model_directory import ModelDirectory
from hrldet_ros.data.datasets.formats import read_dataset
from hrldet_ros.training.data.background import add_background_images


def main(dataset_path: Path, tile_directory: Path, output_directory: Path) -> None:
    configure_allocator()
    dataset = read_dataset(dataset_path, "train").exclude_groups(
        VALIDATION_VIDEOS + HELD_OUT_VIDEOS
    )
    samples = tuple(sample for sample in dataset.samples if len(sample.boxes))  # Others are towns.
    dataset = add_background_images(replace(dataset, samples=samples), [tile_directory])
    model, steps = ModelDirectory.find("visdrone"), {"regions": POLICY_STEPS["regions"]}
    train_round(dataset, model.spec, output_directory, steps, model)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
