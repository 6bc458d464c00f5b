"""Loads a library's entries as detectors that all report the library's labels."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from importlib.metadata import entry_points
from pathlib import Path
from typing import NamedTuple

from hrldet_ros.common.arrays import Image
from hrldet_ros.common.errors import HrldetError
from hrldet_ros.config import library as lib
from hrldet_ros.config.choices import DEFAULT_CONF, DEFAULT_IOU
from hrldet_ros.config.model_directory import ModelDirectory
from hrldet_ros.config.run_settings import StreamSettings
from hrldet_ros.detectors.tiles import TiledDetector
from hrldet_ros.ops import boxes as bx
from hrldet_ros.routing.search_models import LazySearchModel
from hrldet_ros.runtime.selection import RUNTIMES, resolve_runtime
from hrldet_ros.runtime.thread_allocation import ThreadAllocation
from hrldet_ros.structures.detections import (
    Detections,
    Detector,
    create_class_mapping,
    uses_gpu,
)
from hrldet_ros.structures.processor import FrameProcessor, FrameStep, create_processor

PLUGIN_GROUP = "hrldet_ros.detectors"


class LibraryDetector:
    """A detector under its entry's name, with its classes renamed, merged or dropped.

    If it has a `model`, the first use of `detector` loads that.
    """

    def __init__(
        self, entry: lib.Entry, source: "EntrySource", renamed: list[str], labels: tuple[str, ...]
    ) -> None:
        self.name, self.modality, self.labels = entry.name, entry.modality, labels
        self.model, self._source, self._tile = source.model, source, entry.tile
        self._class_mapping = create_class_mapping(renamed, labels)
        if not len(kept := self._class_mapping[self._class_mapping >= 0]):
            names = ", ".join(renamed)
            raise HrldetError(f"{self.name} has none of the library's labels, only {names}")
        self._merges_classes = len(set(kept)) < len(kept)

    @property
    def is_ready(self) -> bool:
        return not self.model or self.model.is_ready

    @property
    def runtime(self) -> str:
        return (self.model or self.detector).runtime

    @property
    def uses_gpu(self) -> bool:
        return RUNTIMES[self.runtime].device == "cuda" if self.model else uses_gpu(self.detector)

    @cached_property
    def detector(self) -> Detector:
        detector = self._source.get_detector()
        return TiledDetector(detector, self._tile) if self._tile else detector

    def __call__(
        self, image: Image, conf: float = DEFAULT_CONF, iou: float = DEFAULT_IOU
    ) -> Detections:
        return self.map_classes(self.detector(image, conf, iou), iou)

    def create_processor(self) -> FrameProcessor:
        return EntryProcessor(self, can_follow=bool(self.model) and not self._tile)

    def map_classes(self, result: Detections, iou: float) -> Detections:
        classes = self._class_mapping[result.classes]
        result = replace(result, classes=classes, labels=self.labels, detector=self.name)
        result = result[classes >= 0]
        if self._merges_classes:
            result = result[bx.run_nms(result.boxes, result.scores, iou, result.classes)]
        return result


class EntryProcessor(FrameProcessor):
    """Maps the classes of the processor that belongs to the detector inside `entry`."""

    def __init__(self, entry: LibraryDetector, can_follow: bool) -> None:
        super().__init__(entry)
        self._entry, self.can_follow = entry, can_follow

    @cached_property
    def _processor(self) -> FrameProcessor:
        return create_processor(self._entry.detector)

    @property
    def result_key(self) -> str:
        return self._processor.result_key

    def process_frame(
        self, image: Image, settings: StreamSettings, step: FrameStep | None
    ) -> Detections:
        detections = self._processor.process_frame(image, settings, step)
        return self._entry.map_classes(detections, settings.iou)

    def record_latency(self, detections: Detections, ms: float) -> None:
        self._processor.record_latency(detections, ms)


class EntrySource(NamedTuple):
    labels: tuple[str, ...]
    get_detector: Callable[[], Detector]
    model: LazySearchModel | None = None


def load_entries(
    library: lib.Library, runtime: str, threads: ThreadAllocation
) -> list[LibraryDetector]:
    """Search models are loaded on demand. Others are loaded now, which gives their labels."""
    spec, loaded, all_labels = library.spec, [], dict[str, str]()
    models: dict[tuple[Path, str], LazySearchModel] = {}

    def open_source(entry: lib.Entry) -> EntrySource:
        if not isinstance(entry, lib.SearchEntry):
            detector = _load_third_party(entry, runtime)
            return EntrySource(detector.labels, lambda: detector)
        directory = ModelDirectory.find(entry.model).with_search_settings(**entry.search_values)
        search_config, model = directory.spec.search, LazySearchModel(directory, runtime, threads)
        model = models.setdefault((directory.path, search_config.policy), model)
        return EntrySource(
            directory.spec.labels,
            lambda: model.get_detector().with_search_settings(search_config),
            model,
        )

    for entry in spec.detectors:
        try:
            source = open_source(entry)
        except ImportError as error:
            raise HrldetError(f"{entry.name} needs a package: pip install {error.name}") from error
        except Exception as error:  # Third-party loaders can raise anything on a user's file.
            raise HrldetError(f"cannot load {entry.name}: {error!s:.600}") from error
        labels, folded_labels = source.labels, {label.casefold() for label in source.labels}
        if unknown := [name for name in entry.classes if name.casefold() not in folded_labels]:
            raise HrldetError(f"{entry.name} has no class {unknown[0]}: {', '.join(labels)}")
        renamed = [map_label(map_label(label, entry.classes), spec.classes) for label in labels]
        loaded.append((entry, source, renamed))
        for label in renamed:
            all_labels.setdefault(label.casefold(), label)
    if unknown := [label for label in spec.labels if label.casefold() not in all_labels]:
        raise HrldetError(f"{library.path}: no detector finds {unknown[0]}; rename one's classes")
    return [LibraryDetector(*parts, spec.labels or tuple(all_labels.values())) for parts in loaded]


def map_label(label: str, classes: Mapping[str, str]) -> str:
    return next((new for old, new in classes.items() if old.casefold() == label.casefold()), label)


def _load_third_party(entry: lib.ThirdPartyEntry, runtime: str) -> Detector:
    if isinstance(entry, lib.PluginEntry):
        installed = entry_points(group=PLUGIN_GROUP)
        if entry.plugin not in installed.names:
            names = ", ".join(installed.names) or "none"
            raise HrldetError(f"the plug-ins in {PLUGIN_GROUP} are: {names}")
        return installed[entry.plugin].load()(**entry.options)
    fastest = resolve_runtime(runtime)[0]
    if isinstance(entry, lib.UltralyticsEntry):
        from hrldet_ros.detectors.yolo import UltralyticsDetector

        return UltralyticsDetector(entry, fastest)
    from hrldet_ros.detectors.classic import Detr, FasterRcnn

    if isinstance(entry, lib.DetrEntry):
        return Detr(entry, fastest.device)
    return FasterRcnn(entry, fastest.device)
