"""Recognizing a data set's format."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

from hrldet_ros.common.errors import HrldetError
from hrldet_ros.data.datasets import coco, cvat, darknet, dronevehicle, nwpu, visdrone, voc, yolo
from hrldet_ros.data.datasets.copies import assign_groups, find_training_copies
from hrldet_ros.data.datasets.dataset import Dataset, SkippedItem, SkipReason
from hrldet_ros.data.datasets.layout import (
    SPLITS,
    MissingSplitError,
    find_split_directory,
    identify_split,
)
from hrldet_ros.data.datasets.reading import DatasetParseContext
from hrldet_ros.data.datasets.unsupported import refuse_unsupported_format

# The first that recognizes a directory reads it: some data sets come in several formats at once.
_READERS: tuple[Callable[[Path, str, DatasetParseContext], Dataset | None], ...] = (
    visdrone.read_directory,
    dronevehicle.read_directory,
    nwpu.read_directory,
    voc.read_directory,
    yolo.read_directory,
    coco.read_directory,
    cvat.read_directory,
    partial(voc.read_directory, nested=True),
    darknet.read_directory,
)


def find_dataset(path: Path, split: str, lenient: bool = False) -> Dataset | None:
    """Read `split`, or all images if `path` has no splits. Return None if it is not a data set.

    Copies of training images are removed from a `val` or `test` split. With `lenient`, which is for
    training, a few unreadable lines or images are skipped, and a split of only copies is an error.
    """
    if not (result := _read_split(path, split, lenient)):
        if available := [name for name in SPLITS if name != split and _list_images(path, name)]:
            raise MissingSplitError(path, split, available)
        directories = (_list_candidate_directories(path, name) for name in (split, "train"))
        for candidate in dict.fromkeys(chain([path], *directories)):
            refuse_unsupported_format(candidate)
        return None
    dataset, context = result
    if not dataset.samples:
        raise HrldetError(f"{path} has labels but no {split} images")
    training_path = _find_training_path(path, context)
    if training_path and identify_split(split) != "train":
        dataset = _remove_training_copies(dataset, _list_images(training_path, "train"), lenient)
    return replace(dataset, samples=assign_groups(dataset.samples), is_split=bool(training_path))


def read_dataset(path: Path, split: str, lenient: bool = False) -> Dataset:
    if not path.exists():
        raise HrldetError(f"{path} does not exist")
    if not (dataset := find_dataset(path, split, lenient)):
        raise HrldetError(
            f"{path} is not a supported data set. Expected, there or in {split}/: "
            "images/ or sequences/ and annotations/*.txt (VisDrone), JPEGImages/ and "
            "Annotations/*.xml (Pascal VOC), data.yaml, obj.data or classes.txt (YOLO), "
            f"annotations.json or annotations/instances_{split}.json (COCO), annotations.xml "
            f"(CVAT), project-*.json (Label Studio), {split}img/ and {split}label/ "
            "(DroneVehicle), or ground truth/ and positive image set/ (NWPU VHR-10). "
            "A classification export, with a directory for each class, has no boxes"
        )
    return dataset


def _read_split(
    path: Path, split: str, lenient: bool, paths_only: bool = False
) -> tuple[Dataset, DatasetParseContext] | None:
    if path.is_file():
        context, suffix = DatasetParseContext(lenient, paths_only), path.suffix.lower()
        if suffix in yolo.SUFFIXES:
            return yolo.read_description(path, split, context), context
        if suffix == ".json":
            return coco.read_file(path, context), context
        if suffix == ".xml":
            return cvat.read_file(path, split, context), context
    for directory in _list_candidate_directories(path, split):
        for read_directory in _READERS:
            context = DatasetParseContext(lenient, paths_only)
            if dataset := read_directory(directory, split, context):
                context.has_splits |= directory != path
                return dataset, context
    return None


def _list_candidate_directories(path: Path, split: str) -> list[Path]:
    """Return `path`, its directory for `split`, and that again if it was unzipped into itself."""
    inner = find_split_directory(path, split) if path.is_dir() else None
    candidates = (path, inner, inner / inner.name) if inner else (path,)
    return [candidate for candidate in candidates if candidate.is_dir()]


def _list_images(path: Path, split: str) -> list[Path]:
    """Return the images of `split`, or none if it is missing or unreadable."""
    with suppress(HrldetError, OSError):
        if result := _read_split(path, split, lenient=True, paths_only=True):
            return result[1].image_paths
    return []


def _find_training_path(path: Path, context: DatasetParseContext) -> Path | None:
    """Return the path whose `train` split goes with the images that `context` took from `path`."""
    if context.has_splits:
        return path
    path = path.resolve()
    directory = path.parent if path.is_file() else path
    if path.is_file() and identify_split(path.stem.split("_")[-1]) in SPLITS[1:]:
        return directory  # instances_val.json, beside instances_train.json
    if identify_split(directory.name) in SPLITS[1:]:
        with suppress(OSError):
            return find_split_directory(directory.parent, "train")
    return None


def _remove_training_copies(dataset: Dataset, training: list[Path], lenient: bool) -> Dataset:
    images = [sample.image for sample in dataset.samples]
    if not (copies := find_training_copies(images, training) if training else {}):
        return dataset
    if len(copies) == len(images):
        message = (
            f"{images[0].parent}: each of the {len(images)} images is also in the train split, "
            "so they cannot validate a model that was trained on this data set"
        )
        if lenient:
            raise HrldetError(message)
        return replace(dataset, warnings=(message, *dataset.warnings))
    explanation = "left out as a copy of a training image"
    skipped = tuple(
        SkippedItem(SkipReason.TRAINING_COPY, f"{images[index]} (as {copy.name}): {explanation}")
        for index, copy in sorted(copies.items())
    )
    samples = tuple(sample for index, sample in enumerate(dataset.samples) if index not in copies)
    return Dataset(dataset.labels, samples, skipped + dataset.skipped, skipped + dataset.warnings)
