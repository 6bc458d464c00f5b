"""HRL-Det as a `Detector`, and its implementation on the CPU."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from hrldet_ros.common.arrays import Array, Image
from hrldet_ros.config.choices import DEFAULT_CONF, DEFAULT_IOU
from hrldet_ros.config.model_directory import ModelSpec
from hrldet_ros.config.search_settings import SearchSettings
from hrldet_ros.detectors.search.follow import Follower
from hrldet_ros.detectors.search.pipeline import RawPredictions, SearchPipeline
from hrldet_ros.detectors.search.processor import DetectFunction, SearchProcessor
from hrldet_ros.ops.palettes import remove_false_color
from hrldet_ros.runtime.selection import RUNTIMES
from hrldet_ros.runtime.stages import Stages
from hrldet_ros.structures.detections import MAX_DETECTIONS, Detections, check_frame
from hrldet_ros.structures.processor import FrameProcessor, FrameStep
from hrldet_ros.structures.profiling import FrameProfile


class BaseSearchDetector(ABC):
    """A box-search model on any runtime."""

    def __init__(self, name: str, spec: ModelSpec, runtime: str, suggestion: str) -> None:
        self.name, self.spec, self.labels, self.runtime = name, spec, spec.labels, runtime
        self.uses_gpu = RUNTIMES[runtime].device == "cuda"
        self.suggestion = suggestion
        """Why no faster runtime was loaded, and what to do about it."""
        self.digest = ""
        """Of its weights, if they were loaded from a directory."""

    def __call__(
        self,
        image: Image,
        conf: float = DEFAULT_CONF,
        iou: float = DEFAULT_IOU,
        search_config: SearchSettings | None = None,
    ) -> Detections:
        """`search_config` replaces the model's settings for this frame, except its `policy`."""
        check_frame(image, conf, iou)
        search_config = search_config or self.spec.search
        return self._detect_objects(self.prepare_image(image), conf, iou, search_config)

    def prepare_image(self, image: Image) -> Image:
        return remove_false_color(image) if self.spec.grayscale else image

    def with_search_settings(self, search_config: SearchSettings) -> "BaseSearchDetector":
        """A copy that shares the networks, so `search_config` must have the same `policy`."""
        detector = copy.copy(self)
        detector.spec = self.spec.model_copy(update={"search": search_config})
        return detector

    def warm_up(self) -> None:  # noqa: B027
        """Allocate what a frame needs, so that the first one is not slower."""

    def create_processor(self) -> FrameProcessor:
        return SearchProcessor(self, self._detect_objects)

    @abstractmethod
    def _detect_objects(
        self, image: Image, conf: float, iou: float, search_config: SearchSettings
    ) -> Detections: ...

    def _create_detections(self, *columns: Array, **details: Any) -> Detections:
        """From the outputs of `SearchPipeline.merge_predictions`."""
        rows = np.flatnonzero(columns[3])[:MAX_DETECTIONS]
        boxes, scores, classes = (column[rows] for column in columns[:3])
        details = {"runtime": self.runtime, "suggestion": self.suggestion} | details
        return Detections(boxes, scores, classes, self.labels, self.name, **details)


class SearchDetector(BaseSearchDetector):
    """Runs the pipeline on NumPy arrays, so its work adapts to each frame."""

    def __init__(self, name: str, spec: ModelSpec, stages: Stages, suggestion: str = "") -> None:
        super().__init__(name, spec, stages.runtime, suggestion)
        networks = stages.survey, stages.survey, stages.search
        self.pipeline = SearchPipeline(*networks, spec.glimpse_side, region_policy=stages.regions)

    def warm_up(self) -> None:
        """Run both stages at full load, so that the first frame does not pay for allocation."""
        image = np.zeros((720, 1280, 3), np.uint8)
        self(image)
        if (count := self.spec.search.glimpses) and self.spec.preset != "paper":
            boxes = np.full((count, 4), (0, 0, 16, 16), np.float32)
            self.pipeline.search_glimpses(image, boxes, FrameProfile())

    def create_processor(self) -> FrameProcessor:
        follower = Follower(self.pipeline)

        def follow_objects(step: FrameStep) -> DetectFunction:
            return partial(self._detect_objects, predict=partial(follower.predict_raw, step))

        return SearchProcessor(self, self._detect_objects, follow_objects)

    def _detect_objects(
        self,
        image: Image,
        conf: float,
        iou: float,
        search_config: SearchSettings,
        predict: Callable[..., RawPredictions] | None = None,
    ) -> Detections:
        image, profile = np.ascontiguousarray(image), FrameProfile()
        predictions = (predict or self.pipeline.predict_raw)(image, search_config, profile)
        columns = self.pipeline.merge_predictions(image, predictions, conf, iou)
        profile.record_stage("merge")
        return self._create_detections(*columns, trace=predictions.trace, work=profile)
