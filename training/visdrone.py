"""The recipe of the daylight models on all of VisDrone. NOT YET RUN. Run it again to resume.

python training/visdrone.py visdrone|visdrone-large VISDRONE_TRAIN BACKGROUND RSOD OUT

VISDRONE_TRAIN has all 6,471 training images, and BACKGROUND has tiles of object-free terrain. The
step counts assume the batches of a GPU with 40 GB or more. The model is written to OUT/model.
"""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from rounds import train_round
from terrain import create_satellite_samples, create_terrain_samples

from hrldet_ros.config.choices import Preset
from hrldet_ros.config.model_directory import ModelSpec
from hrldet_ros.data.datasets.dataset import Dataset, Sample
from hrldet_ros.data.datasets.formats import read_dataset
from hrldet_ros.data.synthetic_scene import VIEW_SIZE, SyntheticScene
from hrldet_ros.io.images import write_image
from hrldet_ros.training.data.background import add_background_images
from hrldet_ros.training.engine.stage_allocation import create_spec

VALIDATION_VIDEOS = ("0000196", "0000223", "0000263", "0000290", "0000303", "0000315", "0000345")
"""They have frames in both official splits. Nothing is trained or tuned on them."""
HELD_OUT_VIDEOS = (
    "0000013", "0000037", "0000048", "0000071", "0000072", "0000100", "0000102", "0000107",
    "0000109", "0000130", "0000133", "0000134", "0000135", "0000137", "0000144", "0000145",
    "0000150", "0000156", "0000157", "0000171", "0000176", "0000178", "0000179", "0000195",
    "0000201", "0000204", "0000218", "0000227", "0000236", "0000238", "0000252", "0000256",
    "0000258", "0000266", "0000267", "0000275", "0000284", "0000300", "0000304", "0000326",
    "0000331", "0000338", "9999975", "9999991",
)  # fmt: skip
SYNTHETIC_VIEW_COUNT = 16
POLICY_STEPS = {"agent": 1000, "distill": 200, "plan": 300, "regions": 450}


class Recipe(NamedTuple):
    preset: Preset
    training_size: int
    """The survey size for training the networks: between the inference size and its zoom."""
    network_steps: dict[str, int]
    search: dict[str, Any]
    """The search settings for inference. Tune them on the held-out videos."""


RECIPES = {
    "visdrone": Recipe(
        "flight",
        960,
        {"survey": 40_000, "glimpse": 20_000},
        {"survey_size": 736, "zooms": 3, "glimpses": 130, "price": 0.1},
    ),
    "visdrone-large": Recipe(
        "large",
        1440,
        {"survey": 15_000, "glimpse": 8_000},
        {"survey_size": 1440, "zooms": 4, "glimpses": 400, "price": 0.01},
    ),
}


def create_synthetic_samples(labels: tuple[str, ...], output_directory: Path) -> list[Sample]:
    """Write views of synthetic towns, so that the demo works. Its own town, seed 0, is excluded."""
    samples = []
    for seed in range(1, SYNTHETIC_VIEW_COUNT + 1):
        view = SyntheticScene(seed).render_view(seed / (SYNTHETIC_VIEW_COUNT + 1))
        write_image(path := output_directory / f"{seed}.jpg", view.image)
        rows = [
            (labels.index(name), *box) for name, box in zip(view.labels, view.boxes, strict=True)
        ]
        samples.append(Sample.from_rows(path, VIEW_SIZE, rows, "drawn"))
    return samples


def create_training_set(
    dataset_path: Path, tile_directory: Path, rsod_directory: Path, output_directory: Path
) -> Dataset:
    """Return VisDrone with terrain, satellite and synthetic images added."""
    dataset = read_dataset(dataset_path, "train").exclude_groups(VALIDATION_VIDEOS)
    object_sources = dataset.exclude_groups(HELD_OUT_VIDEOS)
    samples = (
        *dataset.samples,
        *create_terrain_samples(object_sources, tile_directory, output_directory / "terrain"),
        *create_satellite_samples(rsod_directory, output_directory / "satellite"),
        *create_synthetic_samples(dataset.labels, output_directory / "drawn"),
    )
    return add_background_images(replace(dataset, samples=samples), [tile_directory])


def create_specs(recipe: Recipe, dataset: Dataset) -> tuple[ModelSpec, ModelSpec]:
    """Return the spec for training the networks, and that for the policies and for inference."""
    spec = create_spec(dataset, None, recipe.training_size, preset=recipe.preset)
    spec = spec.with_changes("the recipe", held_out=HELD_OUT_VIDEOS, max_steps=3)
    search = spec.search.with_changes("search", **recipe.search)
    return spec, spec.with_changes("the recipe", search=search)


def main(
    name: str,
    dataset_path: Path,
    tile_directory: Path,
    rsod_directory: Path,
    output_directory: Path,
) -> None:
    recipe, networks_directory = RECIPES[name], output_directory / "networks"
    dataset = create_training_set(dataset_path, tile_directory, rsod_directory, output_directory)
    network_spec, final_spec = create_specs(recipe, dataset)
    networks = train_round(dataset, network_spec, networks_directory, recipe.network_steps, None)
    train_round(dataset, final_spec, output_directory / "model", POLICY_STEPS, networks)


if __name__ == "__main__":
    main(sys.argv[1], *map(Path, sys.argv[2:]))
