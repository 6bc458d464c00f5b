"""A user's object-free images, as additional training samples."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hrldet_ros.common.errors import HrldetError
from hrldet_ros.data.datasets.dataset import Dataset, Sample
from hrldet_ros.io.images import list_files, read_image_size

_GROUP = "/background"  # No data set has this group, so these images are never held out.


def add_background_images(dataset: Dataset, directories: Sequence[Path]) -> Dataset:
    """`dataset` and the images of `directories`, including subdirectories, with no labels."""
    if not directories:
        return dataset
    known = {sample.image.resolve(): sample for sample in dataset.samples}
    samples = list(dataset.samples)
    for directory in directories:
        if not directory.is_dir():
            raise HrldetError(f"--background {directory} is not a directory")
        subdirectories = sorted(path for path in directory.rglob("*") if path.is_dir())
        if not (paths := [path for d in (directory, *subdirectories) for path in list_files(d)]):
            raise HrldetError(f"--background {directory} contains no images")
        for path in paths:
            if not (sample := known.get(path.resolve())):
                sample = Sample.from_rows(path, read_image_size(path), (), _GROUP)
                known[path.resolve()] = sample
                samples.append(sample)
            if len(sample.boxes):
                raise HrldetError(
                    f"--background contains {path}, which has {len(sample.boxes)} labelled objects "
                    "in the data set; give a directory of images without objects"
                )
    return replace(dataset, samples=tuple(samples))
