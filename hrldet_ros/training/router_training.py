"""`hrldet train router`: from a library file to a directory with the library and its selector."""

import hashlib
import itertools
import math
import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
import yaml

from hrldet_ros.common.arrays import Array
from hrldet_ros.common.errors import HrldetError
from hrldet_ros.common.files import write_atomically
from hrldet_ros.config.choices import RouterTraining
from hrldet_ros.config.library import LIBRARY_FILE, Library, SearchEntry
from hrldet_ros.config.model_directory import ModelDirectory
from hrldet_ros.config.selector_directory import (
    SELECTOR_SPEC_FILE,
    SELECTOR_WEIGHTS_FILE,
    SelectorSpec,
)
from hrldet_ros.data.datasets.dataset import Dataset
from hrldet_ros.models.selector import Selector
from hrldet_ros.models.storage import save_weights
from hrldet_ros.routing.entries import map_label
from hrldet_ros.routing.router import Router
from hrldet_ros.runtime.cache import get_cache_directory
from hrldet_ros.runtime.thread_allocation import ThreadAllocation
from hrldet_ros.training.data.library_results import collect_results, generate_views
from hrldet_ros.training.engine.loop import StageLimit
from hrldet_ros.training.engine.run_directory import check_not_finished
from hrldet_ros.training.trainers.selector import TRAINERS, SelectorTrainingSet

_MARGIN_FRACTION = 0.15  # Of the mean difference between a view's highest and lowest reward.


def select_held_out(dataset: Dataset, library: Library) -> Dataset:
    """The images that all detectors held out, or all images if none was trained on `dataset`."""
    models = (e.model for e in library.spec.detectors if isinstance(e, SearchEntry))
    group_lists = [library.spec.held_out, *(ModelDirectory.find(m).spec.held_out for m in models)]
    for held_out in [groups for groups in group_lists if dataset.select_groups(groups).samples]:
        dataset = dataset.select_groups(held_out)
    if not dataset.samples:
        raise HrldetError("the library's models held out different images; use another data set")
    return dataset


def train_router(
    library: Library,
    datasets: Sequence[Dataset],
    output_directory: Path,
    limit: StageLimit,
    settings: RouterTraining,
) -> str:
    """All `datasets` have equal weight. Returns a table of mean rewards on the training views."""
    if not library.spec.needs_selector:
        raise HrldetError(f"{library.path} has one detector for a frame, and needs no selector")
    check_not_finished(output_directory / SELECTOR_WEIGHTS_FILE, "selector")
    identities, (data, ms) = (
        library.compute_identities(),
        collect_views(library, datasets, settings),
    )
    if np.isnan(costs := np.ma.masked_invalid(ms).mean(0).filled(np.nan)).any():
        entry = library.spec.detectors[np.isnan(costs).argmax()]
        raise HrldetError(f"{entry.name} takes {entry.modality} frames; add a data set with some")
    reward_ranges = np.nanmax(data.rewards, 1) - np.nanmin(data.rewards, 1)
    spec = SelectorSpec(
        size=settings.size,
        extractor=settings.extractor,
        entries=identities,
        margin=round(_MARGIN_FRACTION * float(reward_ranges @ data.probabilities), 3),
        costs=dict(zip(identities, costs.round(2).tolist(), strict=True)),
        training=asdict(settings),
    )
    _copy_library(library, output_directory / LIBRARY_FILE)
    torch.manual_seed(settings.seed)
    try:
        selector = Selector(spec, imagenet=True)
    except OSError as error:
        problem = f"cannot download the ImageNet weights ({error!s:.200})"
        raise HrldetError(f"{problem}; connect once, or choose another --extractor") from error
    digest = hashlib.sha256(spec.model_dump_json().encode() + data.rewards.tobytes()).hexdigest()
    checkpoint = output_directory / f"checkpoints/{digest[:12]}/selector.pt"
    TRAINERS[settings.method](selector, data, checkpoint, limit, settings.seed)
    with write_atomically(output_directory / SELECTOR_SPEC_FILE) as temporary_path:
        temporary_path.write_text(spec.model_dump_json(indent=2) + "\n", encoding="utf-8")
    save_weights(selector, output_directory / SELECTOR_WEIGHTS_FILE)
    return _format_mean_rewards(selector, data, list(identities))


def collect_views(
    library: Library, datasets: Sequence[Dataset], settings: RouterTraining
) -> tuple[SelectorTrainingSet, Array]:
    """Also returns the (V, entries) milliseconds."""
    router = Router.load_without_selector(library, "auto", ThreadAllocation())
    detectors, parts = router.detectors, []
    router.warm_up()
    identities, cache_directory = library.compute_identities(), get_cache_directory() / "outcomes"
    for dataset in datasets:
        names = [map_label(label, library.spec.classes) for label in dataset.labels]
        samples = dataset.map_labels(names, detectors[0].labels).samples
        if not any(len(sample.boxes) for sample in samples):
            raise HrldetError(f"the library has none of the classes {', '.join(dataset.labels)}")
        views_per_image = math.ceil(settings.views / len(samples))
        views = itertools.chain.from_iterable(
            generate_views(sample, views_per_image, index) for index, sample in enumerate(samples)
        )
        view_count = views_per_image * len(samples)
        results = collect_results(
            detectors,
            identities,
            views,
            view_count,
            cache_directory,
            router.select_probable_entries,
        )
        rewards = results.compute_rewards(settings.reward, settings.price)
        probabilities = np.full(view_count, 1 / view_count / len(datasets))
        parts.append((results.thumbnails, rewards, probabilities, results.ms))
    *columns, ms = map(np.concatenate, zip(*parts, strict=True))
    return SelectorTrainingSet(*columns), ms


def _copy_library(library: Library, path: Path) -> None:
    """Paths become relative to the copy, so that it can be moved together with its models."""
    if path.exists():
        if Library.find(path).spec != library.spec:
            raise HrldetError(f"{path} is another library; choose another --out")
        return
    content = library.spec.model_dump(mode="json", exclude_unset=True)
    for entry in content["detectors"]:
        for key in {"model", "weights", "export"} & set(entry):
            if Path(entry[key]).is_absolute():
                entry[key] = "./" + os.path.relpath(entry[key], path.parent.resolve())
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(yaml.safe_dump(content, sort_keys=False), encoding="utf-8")


@torch.no_grad()
def _format_mean_rewards(selector: Selector, data: SelectorTrainingSet, names: list[str]) -> str:
    batches = torch.from_numpy(data.thumbnails).split(64)
    q_values = torch.cat([selector(batch)[0] for batch in batches])
    columns = dict(zip(names, data.rewards.T, strict=True))
    columns["the router"] = data.compute_chosen_rewards(np.arange(len(q_values)), q_values)
    columns["the oracle"] = np.nanmax(data.rewards, 1)
    rows = (
        f"{np.ma.average(np.ma.masked_invalid(rewards), weights=data.probabilities):8.1f}  {name}"
        for name, rewards in columns.items()
    )
    title = f"Mean reward on its own {len(q_values)} training views, of each entry's modality:"
    return "\n".join([title, *rows])
