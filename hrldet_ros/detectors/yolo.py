"""Ultralytics' models (AGPL-3.0), with no network access and no change to process settings."""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch

from hrldet_ros.common.arrays import Array, Image
from hrldet_ros.common.errors import HrldetError
from hrldet_ros.config.choices import DEFAULT_CONF, DEFAULT_IOU
from hrldet_ros.config.library import UltralyticsEntry
from hrldet_ros.ops import boxes as bx
from hrldet_ros.runtime.cache import get_cache_directory
from hrldet_ros.runtime.selection import RuntimeSpec
from hrldet_ros.runtime.tensorrt_backend import get_engine_name, open_engine_cache
from hrldet_ros.structures.detections import MAX_THIRD_PARTY_DETECTIONS, Detections

_OFFLINE = {
    "YOLO_OFFLINE": "true",
    "YOLO_AUTOINSTALL": "false",
    "YOLO_VERBOSE": "false",
    "ULTRALYTICS_SAFE_LOAD": "true",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "NNCF_CI": "1",
    "ORT_DISABLE_TELEMETRY": "1",
}
_MIN_SCORE = 0.005
_CACHED_SHAPES = 4
_TASKS_WITH_BOXES = ("detect", "segment", "pose", "obb")


@contextmanager
def import_ultralytics_offline() -> Iterator[Any]:
    """Yield the package, then restore the thread counts that it and its models change."""
    threads = cv2.getNumThreads(), torch.get_num_threads(), os.environ.get("OMP_NUM_THREADS")
    config = get_cache_directory() / "ultralytics"
    with suppress(OSError):  # Ultralytics then uses another directory.
        config.mkdir(parents=True, exist_ok=True)
    os.environ.update(_OFFLINE, YOLO_CONFIG_DIR=str(config))
    try:
        with np.printoptions():
            import ultralytics
            from ultralytics import utils

        # These are read at import, which the user's own program may have done before.
        if not getattr(utils, "SAFE_LOAD", False) or utils.ONLINE or utils.AUTOINSTALL:
            raise HrldetError(
                "Ultralytics is too old to load weights safely, or was imported before with its "
                "network on. Upgrade it, or first set YOLO_OFFLINE=true, YOLO_AUTOINSTALL=false "
                "and ULTRALYTICS_SAFE_LOAD=true"
            )
        yield ultralytics
    finally:
        cv2.setNumThreads(threads[0])
        torch.set_num_threads(threads[1])
        if threads[2] is None:
            os.environ.pop("OMP_NUM_THREADS", None)


def load_model(ultralytics: Any, file: Path) -> Any:
    """Return the `YOLO` object of `file`, set up for the task that its outputs belong to."""
    if file.suffix == ".pt":
        model = ultralytics.YOLO(str(file))  # It recognises RT-DETR.
        # A checkpoint without training arguments claims "detect", whatever its head is.
        if task := ultralytics.nn.tasks.guess_model_task(model.model.yaml):
            model.task = model.model.task = model.overrides["task"] = task
        return model
    from ultralytics.nn.backends.base import BaseBackend

    if not (task := BaseBackend.read_metadata(file).get("task")):
        raise HrldetError(
            f"{file.name} has no Ultralytics metadata, so its task (detect, obb, pose, segment) "
            "and its classes are unknown; export it with `yolo export` or `hrldet export`"
        )
    return ultralytics.YOLO(str(file), task=task)


def _extract_boxes(result: Any) -> tuple[Array, Array, Array]:
    """Return (N, 4) xyxy boxes in frame pixels, (N,) scores and (N,) class indices."""
    if result.obb is None:
        rows = result.boxes.data.float().cpu().numpy()
        return rows[:, :4], rows[:, 4], rows[:, 5].astype(int)
    rotated, (height, width) = result.obb.cpu().numpy(), result.orig_shape
    boxes = bx.clip_boxes(rotated.xyxy.astype(np.float32), width, height)
    is_visible = (bx.get_sizes(boxes) > 0).all(1)
    scores, classes = rotated.conf.astype(np.float32), rotated.cls.astype(int)
    return boxes[is_visible], scores[is_visible], classes[is_visible]


class _LoadedModel(NamedTuple):
    model: Any
    runtime: str
    size: int | list[int]


class UltralyticsDetector:
    """On `tensorrt`, a frame goes to the engine that is built for its shape, if there is one."""

    def __init__(self, entry: UltralyticsEntry, runtime: RuntimeSpec) -> None:
        file = Path(entry.export or entry.weights)
        if file.suffix in (".yaml", ".yml", ".torchscript"):
            raise HrldetError(f"loading {file.name} would run code from it; use a .pt or an .onnx")
        self.name, self._size, self._device = entry.name, entry.size, runtime.device
        self._default_model = self._load_file(file)
        self._engine_cache = None
        if runtime.backend == "tensorrt" and file.suffix == ".pt":
            self._engine_cache = open_engine_cache(file.read_bytes())
        self._get_model = functools.lru_cache(_CACHED_SHAPES)(self._select_model)
        names = self._default_model.model.predictor.model.names
        self.labels = tuple(names[index] for index in range(len(names)))
        self.runtime = self._default_model.runtime

    def __call__(
        self, image: Image, conf: float = DEFAULT_CONF, iou: float = DEFAULT_IOU
    ) -> Detections:
        loaded, suggestion = self._get_model(image.shape)
        result = self._run_model(loaded, image, max(conf, _MIN_SCORE), iou)
        details: dict[str, Any] = {"runtime": loaded.runtime, "suggestion": suggestion}
        detections = Detections(*_extract_boxes(result), self.labels, self.name, **details)
        return detections[np.argsort(-detections.scores, kind="stable")]

    def create_network_input(self, image: Image) -> Array:
        """(1, 3, H, W): the frame as Ultralytics scales and pads it."""
        return np.asarray(self._default_model.model.predictor.preprocess([image]).float().cpu())

    def _select_model(self, shape: tuple[int, ...]) -> tuple[_LoadedModel, str]:
        if not self._engine_cache:
            return self._default_model, ""
        name = get_engine_name("yolo", self.create_network_input(np.zeros(shape, np.uint8)).shape)
        if path := self._engine_cache.find_artifact(name):
            with suppress(Exception):  # Its loader fails in many ways, and the weights still work.
                return self._load_file(path), ""
        return self._default_model, (
            f"no TensorRT engine is built for {self.name}: run `hrldet export LIBRARY "
            "--out engines --format tensorrt --frame WIDTHxHEIGHT`, then restart"
        )

    def _load_file(self, file: Path) -> _LoadedModel:
        with import_ultralytics_offline() as ultralytics:
            model = load_model(ultralytics, file)
            if model.task not in _TASKS_WITH_BOXES:
                raise HrldetError(
                    f"{file.name} has the task {model.task}, which gives no boxes; "
                    f"expected one of {', '.join(_TASKS_WITH_BOXES)}"
                )
            loaded = _LoadedModel(model, f"ultralytics {file.suffix[1:] or 'export'}", self._size)
            self._run_model(loaded, np.zeros((64, 64, 3), np.uint8), DEFAULT_CONF, DEFAULT_IOU)
        return loaded._replace(size=model.predictor.imgsz)  # An export has its own.

    def _run_model(self, loaded: _LoadedModel, image: Image, conf: float, iou: float) -> Any:
        options = {
            "imgsz": loaded.size,
            "device": self._device,
            "max_det": MAX_THIRD_PARTY_DETECTIONS,
        }
        return loaded.model.predict(image, conf=conf, iou=iou, verbose=False, **options)[0]
