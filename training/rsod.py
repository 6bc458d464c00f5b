"""TRC-ODF's experiment on RSOD, small enough for a CPU. Run it again to resume.

python training/rsod.py RSOD OUT

RSOD has `images/` and `labels/` in YOLO's layout. The script prints a table of results, and plots
the selectors' training curves in OUT/curves.svg.
"""

import hashlib
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import yaml
from matplotlib.figure import Figure
from rounds import train_round

from hrldet_ros.common.arrays import Array
from hrldet_ros.common.memory import configure_allocator
from hrldet_ros.config.choices import RouterTraining
from hrldet_ros.config.library import LIBRARY_FILE, Library
from hrldet_ros.config.selector_directory import SELECTOR_WEIGHTS_FILE
from hrldet_ros.data.datasets.dataset import Dataset
from hrldet_ros.data.datasets.formats import read_dataset
from hrldet_ros.evaluation.matching import compute_threshold_metrics, match_detections
from hrldet_ros.evaluation.precision import compute_average_precision
from hrldet_ros.io.images import read_image
from hrldet_ros.models.selector import Selector
from hrldet_ros.routing.entries import load_entries
from hrldet_ros.runtime.cache import get_cache_directory
from hrldet_ros.runtime.thread_allocation import ThreadAllocation
from hrldet_ros.training.data.library_results import (
    SCORE_THRESHOLD,
    LibraryResults,
    collect_results,
)
from hrldet_ros.training.engine.logger import read_log
from hrldet_ros.training.engine.loop import StageLimit
from hrldet_ros.training.engine.stage_allocation import create_spec
from hrldet_ros.training.router_training import select_held_out, train_router

CLASS_NAMES = ["aircraft", "oiltank", "overpass", "playground"]
GENERALIST_STEPS = {"survey": 3000, "glimpse": 1500, "agent": 200, "distill": 60, "plan": 60}
SPECIALIST_STEPS = {"survey": 250, "glimpse": 200}
SPECIALIST_SURVEY_SIZES = {"aircraft": 704, "oiltank": 512, "overpass": 288, "playground": 288}
"""They make the class's median object 35 to 120 pixels wide."""
UPDATE_COUNT, SEEDS = 300, (0, 1, 2)
DEFAULT = RouterTraining(price=0.0)
DQN = replace(DEFAULT, method="dqn", reward="trc-paper")
IMAGENET = replace(DEFAULT, extractor="imagenet")
SELECTORS = {
    "dqn": (DQN, "held-out"),
    "default": (DEFAULT, "held-out"),
    "imagenet": (IMAGENET, "held-out"),
    "imagenet-on-train": (IMAGENET, "train"),
    "dqn-on-test": (DQN, "test"),
    "default-on-test": (DEFAULT, "test"),
    "imagenet-on-test": (IMAGENET, "test"),
}
"""Each one's settings and training images. The paper trains its selector on the test images."""
METRICS = ("ap50", "ap", "precision", "recall", "f1")


def split_rsod(rsod_directory: Path) -> tuple[Dataset, Dataset]:
    """Drop duplicate image files, and split the rest 3:2 into a training set and a test set."""
    layout = {"train": str(rsod_directory.resolve() / "images"), "names": CLASS_NAMES}
    with tempfile.TemporaryDirectory() as directory:
        (data_yaml := Path(directory, "data.yaml")).write_text(yaml.safe_dump(layout))
        samples = read_dataset(data_yaml, "train").samples
    distinct = {hashlib.sha256(sample.image.read_bytes()).digest(): sample for sample in samples}
    dataset = Dataset(tuple(CLASS_NAMES), tuple(distinct.values()))
    test_groups = dataset.choose_groups(0.4)
    return dataset.exclude_groups(test_groups), dataset.select_groups(test_groups)


def train_library(dataset: Dataset, output_directory: Path) -> Library:
    """Each specialist is the generalist, fine-tuned on one class's images at a suitable scale.

    All five detectors hold out the same images.
    """
    spec = create_spec(dataset, None).with_changes("the recipe", overhead=True)
    generalist = train_round(dataset, spec, output_directory / "generalist", GENERALIST_STEPS, None)
    for index, (name, survey_size) in enumerate(SPECIALIST_SURVEY_SIZES.items()):
        subset = replace(dataset, samples=tuple(s for s in dataset.samples if index in s.classes))
        spec = create_spec(subset, generalist, survey_size)
        train_round(subset, spec, output_directory / name, SPECIALIST_STEPS, generalist)
    entries = [{"name": n, "kind": "search", "model": n} for n in ("generalist", *CLASS_NAMES)]
    (output_directory / LIBRARY_FILE).write_text(yaml.safe_dump({"detectors": entries}))
    return Library.find(output_directory)


def score_choices(results: LibraryResults, choices: Array) -> list[float]:
    """The return, `METRICS` and selection accuracy, for an entry's index for each frame."""
    rows, rewards = np.arange(len(choices)), results.compute_rewards("trc-paper")
    pairs = [(results.detections[row][choices[row]], results.ground_truths[row]) for row in rows]
    metrics = compute_average_precision(pairs, tuple(CLASS_NAMES))
    matches = [match_detections(*pair) for pair in pairs]
    metrics |= compute_threshold_metrics(matches, SCORE_THRESHOLD, None)
    is_best = rewards[rows, choices] == rewards.max(1)
    return [metrics["trc_return"], *(100 * metrics[key] for key in METRICS), 100 * is_best.mean()]


def print_scores(name: str, results: LibraryResults, *runs: Array) -> None:
    """Print the mean over `runs` of choices, and the standard deviation if there are several."""
    scores = np.array([score_choices(results, choices) for choices in runs])
    cells = []
    for column, digits in zip(scores.T, (0, *[1] * len(METRICS), 0), strict=True):
        deviation = f" ± {column.std(ddof=1):.{digits}f}" if len(runs) > 1 else ""
        cells.append(f"{column.mean():.{digits}f}{deviation}")
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main(rsod_directory: Path, output_directory: Path) -> None:
    configure_allocator()
    training_set, test_set = split_rsod(rsod_directory)
    library = train_library(training_set, output_directory)
    views = ((read_image(sample.image), sample) for sample in test_set.samples)
    detectors, test_count = load_entries(library, "auto", ThreadAllocation()), len(test_set.samples)
    cache = get_cache_directory() / "outcomes"
    results = collect_results(detectors, library.compute_identities(), views, test_count, cache)
    datasets = {"held-out": select_held_out(training_set, library), "test": test_set}
    datasets["train"] = training_set
    print(
        f"{len(training_set.samples)} training images, of which {len(datasets['held-out'].samples)}"
        f" are for the selector; {test_count} test images"
    )
    print("| | Return | AP50 | AP | Precision | Recall | F1 | Selection |")
    print_scores("Generalist", results, np.zeros(test_count, int))
    print_scores("Oracle", results, results.compute_rewards("trc-paper").argmax(1))
    print_scores("Own specialist", results, np.array([1 + s.classes[0] for s in test_set.samples]))
    axes = Figure((5.5, 3.6), layout="constrained").subplots()
    for name, (settings, split) in SELECTORS.items():
        runs, limit = [], StageLimit(steps=UPDATE_COUNT)
        for seed in SEEDS:
            directory, settings = output_directory / f"{name}-{seed}", replace(settings, seed=seed)
            if not (directory / SELECTOR_WEIGHTS_FILE).exists():
                train_router(library, [datasets[split]], directory, limit, settings)
            with torch.no_grad():
                (q_values,) = Selector.load(directory)(torch.from_numpy(results.thumbnails))
            runs.append(q_values.argmax(1).numpy())
        print_scores(name, results, *runs)
        if settings.method == "all":
            log = read_log(next(directory.glob("checkpoints/*/selector.jsonl")))
            axes.plot([row["step"] for row in log], [row["reward"] for row in log], label=name)
    axes.set(xlabel="Updates", ylabel="Mean TRC reward of the training choices")
    axes.legend()
    axes.figure.savefig(output_directory / "curves.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
