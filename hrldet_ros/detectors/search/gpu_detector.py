"""HRL-Det on a GPU.

A single-level frame is one upload and one CUDA graph. The region search and follow mode depend on
the frame's content, so they run on the CPU, with each network as a CUDA graph.
"""

import functools
import shlex
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import Tensor

from hrldet_ros.common.arrays import Array, Image
from hrldet_ros.common.errors import HrldetError
from hrldet_ros.config.choices import DEFAULT_IOU, Precision
from hrldet_ros.config.model_directory import SHIPPED_DIRECTORY, ModelDirectory
from hrldet_ros.config.search_settings import SearchSettings
from hrldet_ros.detectors.search.detector import SearchDetector
from hrldet_ros.detectors.search.gpu_graphs import CACHED_GRAPHS, FrameGraph, NetworkGraph
from hrldet_ros.detectors.search.pipeline import RawPredictions
from hrldet_ros.detectors.search.proposals import Network
from hrldet_ros.detectors.search.regions import MAX_SINGLE_LEVEL_SIDE
from hrldet_ros.detectors.search.shapes import (
    StageShapes,
    get_batch_size,
    get_dynamic_survey_name,
    list_static_shapes,
)
from hrldet_ros.models.search_model import SearchModel
from hrldet_ros.runtime import gpu, parity
from hrldet_ros.runtime.samples import create_synthetic_frames
from hrldet_ros.runtime.selection import RuntimeSpec
from hrldet_ros.runtime.stages import TENSOR_NAMES, Stages, get_model_cache_key
from hrldet_ros.runtime.tensorrt_backend import Engine, get_engine_name, open_engine_cache
from hrldet_ros.runtime.torch_backend import TorchStage
from hrldet_ros.structures.detections import Detections
from hrldet_ros.structures.profiling import FrameProfile

_PARITY_FRAME_SIZE = (1280, 720)


class GpuDetector(SearchDetector):
    """On `tensorrt`, each network runs on its engine if one is built, and otherwise on torch."""

    def __init__(self, directory: ModelDirectory, runtime: RuntimeSpec, suggestion: str) -> None:
        spec, policy, self._directory = directory.spec, directory.spec.search.policy, directory
        self._device, self._engine_cache = gpu.get_device(), None
        if runtime.backend == "tensorrt":
            self._engine_cache = open_engine_cache(get_model_cache_key(directory, policy))
        self._get_graph = functools.lru_cache(CACHED_GRAPHS)(self._create_graph)
        self._get_engine = functools.cache(self._load_engine)
        self._lock = threading.Lock()  # The buffers are shared.
        model = SearchModel.load(directory)
        (frame,) = create_synthetic_frames(_PARITY_FRAME_SIZE, 1)
        # The reference runs on the CPU, because cuDNN computes FP32 convolutions in TF32.
        survey, search = model.create_stages(policy)
        reference = SearchDetector(
            "", spec, Stages(TorchStage(survey), TorchStage(search), "torch")
        )
        # Rounding can move a window, and with it many boxes, so the strict check has no zoom.
        configs = spec.search.with_changes(directory.name, zooms=0), spec.search
        references = {config: reference(frame, 0.0, search_config=config) for config in configs}

        survey, search = model.to(self._device).create_stages(policy)
        dynamic_survey, _, *regions = model.create_dynamic_stages(policy)
        gpu.cast_convolutions_to_fp16(model)
        self._modules = {
            "survey": survey,
            "zoom": survey,
            "search": search,
            "context": dynamic_survey,
        }
        survey_graph = self._create_network_graph(get_dynamic_survey_name(spec))
        search_graph = self._create_network_graph("search")
        stages = Stages(survey_graph, search_graph, runtime.name, *map(TorchStage, regions))
        super().__init__(directory.name, spec, stages, suggestion)
        self.pipeline = replace(self.pipeline, predict_static=self._predict_static)
        for config, expected in references.items():
            for _ in range(gpu.WARM_UP_CALLS + 1):  # The last call replays the graph.
                actual = self(frame, 0.0, search_config=config)
            precision: Precision = (
                "fp16" if actual.runtime == "cuda" and not config.zooms else "int8"
            )
            error = parity.compute_detections_error(expected, actual)
            parity.check_errors([error], precision, "the CUDA graph")

    def warm_up(self) -> None:
        """The parity check has done it."""

    def _detect_objects(
        self,
        image: Image,
        conf: float,
        iou: float,
        search_config: SearchSettings,
        predict: Callable[..., RawPredictions] | None = None,
    ) -> Detections:
        with self._lock:
            profile = FrameProfile()
            if not predict and (outputs := self._run_graph(image, iou, search_config, profile)):
                (boxes, scores, classes, is_kept), predictions = outputs
                columns = boxes, scores, classes, is_kept & (scores >= conf)
                # The time of a graph's first calls would mislead a budget.
                work = profile if profile.ms else None
                detections = self._create_detections(*columns, trace=predictions.trace, work=work)
            else:
                detections = super()._detect_objects(image, conf, iou, search_config, predict)
            if not self._engine_cache:
                return detections
            stages = list_static_shapes(self.spec, search_config, *image.shape[1::-1])
            engines = [self._get_engine(*stage) for stage in stages]
        if all(engines):
            return detections
        runtime = "tensorrt and cuda" if any(engines) else "cuda"
        suggestion = self._describe_export(image, search_config)
        return replace(detections, runtime=runtime, suggestion=suggestion)

    def _predict_static(
        self, image: Image, search_config: SearchSettings, profile: FrameProfile
    ) -> RawPredictions | None:
        outputs = self._run_graph(image, DEFAULT_IOU, search_config, profile)
        return outputs[1] if outputs else None

    def _run_graph(
        self, image: Image, iou: float, search_config: SearchSettings, profile: FrameProfile
    ) -> tuple[list[Array], RawPredictions] | None:
        if max(image.shape[:2]) > MAX_SINGLE_LEVEL_SIDE:
            return None
        static_config = search_config.model_copy(update={"windows": 0})  # A budget varies it.
        graph, shapes = self._get_graph(*image.shape[1::-1], static_config)
        is_warm = graph.runner.is_warm
        if outputs := graph(image, iou):
            static = shapes.create_profile()
            profile.pixels, profile.windows = static.pixels, static.windows
            profile.glimpses += static.glimpses
            if is_warm:
                profile.record_stage("graph")
        return outputs

    def _create_graph(
        self, width: int, height: int, search_config: SearchSettings
    ) -> tuple[FrameGraph, StageShapes]:
        spec = self.spec.model_copy(update={"search": search_config})
        shapes = StageShapes.from_frame_size(spec, width, height)

        def run_network(name: str, *inputs: Tensor) -> Any:
            return (self._get_engine(name, inputs[0].shape) or self._modules[name])(*inputs)

        networks = [functools.partial(run_network, name) for name in shapes._fields]
        inputs = spec.glimpse_side, search_config, (width, height), self._device
        return FrameGraph(networks, *inputs), shapes

    def _create_network_graph(self, name: str) -> NetworkGraph:
        def get_network(shape: tuple[int, ...]) -> Network:
            return self._get_engine(name, shape) or self._modules[name]

        get_size = functools.partial(get_batch_size, self._directory.spec, name)
        return NetworkGraph(get_size, get_network, self._device)

    def _load_engine(self, stage: str, shape: tuple[int, ...]) -> Engine | None:
        cache = self._engine_cache
        if cache and (path := cache.find_artifact(get_engine_name(stage, shape))):
            with suppress(HrldetError, OSError):
                return Engine(path.read_bytes(), TENSOR_NAMES[stage])
        return None

    def _describe_export(self, image: Image, search: SearchSettings) -> str:
        path, (height, width) = self._directory.path, image.shape[:2]
        model = shlex.quote(path.name if path.parent == SHIPPED_DIRECTORY else str(path))
        return (
            f"no TensorRT engine is built for these frames: run `hrldet export {model} "
            f"--out engines --format tensorrt --frame {width}x{height} --policy {search.policy} "
            f"--survey-size {search.survey_size} --zooms {search.zooms} "
            f"--glimpses {search.glimpses}`, then restart"
        )
