"""Ultralytics detectors for a library: a generalist, and specialists for groups of classes."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import cv2
import matplotlib
import numpy as np
import yaml

from hrldet_ros.common.errors import HrldetError
from hrldet_ros.common.files import write_atomically
from hrldet_ros.config.library import LIBRARY_FILE
from hrldet_ros.data.datasets.dataset import Dataset, Sample
from hrldet_ros.detectors.yolo import import_ultralytics_offline, load_model
from hrldet_ros.io.images import read_image, write_image
from hrldet_ros.ops import boxes as bx
from hrldet_ros.runtime.torch_backend import find_device
from hrldet_ros.structures.detections import find_label_indices
from hrldet_ros.training.engine.run_directory import check_not_finished
from hrldet_ros.training.engine.stage_allocation import HELD_OUT_FRACTION

_VALIDATION_IMAGE_COUNT = 16  # Ultralytics requires a validation set, so training images serve.


def train_detectors(
    dataset: Dataset,
    groups: Sequence[Sequence[str]],
    output_directory: Path,
    start: str,
    size: int,
    minutes: float,
    device: str = "auto",
    seed: int = 0,
) -> Path:
    """One detector for each group of classes, each with an equal part of `minutes`.

    `start` is an architecture, such as `yolo11n`, or a `.pt` file. Returns the library file.
    """
    check_not_finished(library_path := output_directory / LIBRARY_FILE, "library")
    if Path(start).suffix and not (start.endswith(".pt") and Path(start).is_file()):
        raise HrldetError(f"{start} is neither an existing .pt file nor a name such as yolo11n")
    _check_start_model(start)
    held_out = dataset.choose_groups(HELD_OUT_FRACTION, seed)
    subsets = [_select_classes(dataset.exclude_groups(held_out), names) for names in groups]
    entries = []
    for index, subset in enumerate(subsets):
        role = "generalist" if len(subset.labels) == len(dataset.labels) else "specialist"
        if not (path := output_directory / f"{index}-{role}.pt").exists():
            _train_detector(subset, path, start, size, minutes / len(subsets), device, seed)
        name = role if role == "generalist" else "+".join(subset.labels)
        entries.append({"name": name, "kind": "ultralytics", "weights": path.name, "size": size})
    with write_atomically(library_path) as temporary_path:
        content = {"detectors": entries, "held_out": list(held_out)}
        temporary_path.write_text(yaml.safe_dump(content, sort_keys=False), encoding="utf-8")
    return library_path


def _check_start_model(start: str) -> None:
    """Raise unless `start` is a detection model: the trainers of other tasks need other labels."""
    with import_ultralytics_offline() as ultralytics:
        try:
            if Path(start).suffix:
                task = load_model(ultralytics, Path(start)).task
            else:
                from ultralytics.nn import tasks

                task = tasks.guess_model_task(tasks.yaml_model_load(f"{start}.yaml")) or "detect"
        except Exception as error:  # Ultralytics' loader raises many types on users' files.
            raise HrldetError(f"cannot load --from {start}: {error!s:.600}") from error
    if task != "detect":
        raise HrldetError(
            f"--from {start} has the task {task}, which cannot be trained on axis-aligned boxes; "
            "expected a model of the task detect, such as yolo11n"
        )


def _select_classes(dataset: Dataset, names: Sequence[str]) -> Dataset:
    """The classes `names`. For a proper subset, only the images that contain one of them."""
    find_label_indices(names, dataset.labels)
    subset = dataset.map_labels(dataset.labels, tuple(names))
    samples = tuple(sample for sample in subset.samples if len(sample.boxes))
    if not samples:
        raise HrldetError(f"no training image contains {' or '.join(names)}")
    return subset if len(names) == len(dataset.labels) else Dataset(subset.labels, samples)


def _train_detector(
    dataset: Dataset, path: Path, start: str, size: int, minutes: float, device: str, seed: int
) -> None:
    directory = (path.parent / "checkpoints" / path.stem).absolute()
    last_path = directory / "run/weights/last.pt"
    for index, sample in enumerate(dataset.samples):
        for split in ("train", "val")[: 1 + (index < _VALIDATION_IMAGE_COUNT)]:
            _write_sample(sample, directory, f"{split}/{index}", size)
    config = {"path": str(directory), "train": "images/train", "val": "images/val"}
    (directory / "data.yaml").write_text(yaml.safe_dump(config | {"names": list(dataset.labels)}))
    with import_ultralytics_offline() as ultralytics:
        # It downloads a font unless it finds one, whether or not it draws.
        font = Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf")
        for name in ("Arial.ttf", "Arial.Unicode.ttf"):
            shutil.copyfile(font, ultralytics.utils.USER_CONFIG_DIR / name)
        source = start if Path(start).suffix else f"{start}.yaml"
        ultralytics.YOLO(str(last_path) if last_path.exists() else source).train(
            data=str(directory / "data.yaml"),
            imgsz=size,
            time=minutes / 60,
            batch=8,
            nbs=8,  # The default accumulates 64 images, too few updates for a short run.
            device=find_device(device).type,
            seed=seed,
            flipud=0.5,
            amp=False,  # Its check downloads a model.
            plots=False,
            val=False,
            project=str(directory),
            name="run",
            exist_ok=True,
        )
    with write_atomically(path) as temporary_path:
        shutil.copyfile(last_path, temporary_path)
    shutil.rmtree(directory / "images")


def _write_sample(sample: Sample, directory: Path, name: str, size: int) -> None:
    """Write the image, downscaled to `size` and with ignored regions in gray, and its labels."""
    image = read_image(sample.image)
    for x1, y1, x2, y2 in sample.ignored.astype(int):
        image[y1:y2, x1:x2] = 114
    scale = min(1.0, size / max(sample.size))
    resized = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    write_image(directory / f"images/{name}.jpg", resized)
    is_kept = ~bx.is_covered(sample.boxes, sample.ignored)
    rows = np.column_stack([sample.classes, bx.to_cxcywh(sample.boxes) / np.tile(sample.size, 2)])
    (label_path := directory / f"labels/{name}.txt").parent.mkdir(parents=True, exist_ok=True)
    np.savetxt(label_path, rows[is_kept], "%.6g")
