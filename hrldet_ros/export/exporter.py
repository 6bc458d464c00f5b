"""`hrldet export`: fixed-shape ONNX graphs and TensorRT engines, each checked against torch."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import cv2
import numpy as np
from torch import nn

from hrldet_ros.common.arrays import Array, Image
from hrldet_ros.common.errors import HrldetError
from hrldet_ros.config import library as lib
from hrldet_ros.config.choices import ExportFormat, Precision
from hrldet_ros.config.model_directory import ModelDirectory
from hrldet_ros.config.selector_directory import MODALITY_WEIGHTS_PATH
from hrldet_ros.detectors.search.proposals import find_proposals
from hrldet_ros.detectors.search.region_evidence import WINDOW_BATCH_SIZE
from hrldet_ros.detectors.search.region_grid import RegionGrid
from hrldet_ros.detectors.search.regions import MAX_SINGLE_LEVEL_SIDE
from hrldet_ros.detectors.search.shapes import StageShapes, get_dynamic_survey_name
from hrldet_ros.detectors.search.zoom import ZoomGrid
from hrldet_ros.detectors.tiles import compute_tiles
from hrldet_ros.models.search_model import SearchModel
from hrldet_ros.models.selector import load_thumbnail_network
from hrldet_ros.ops import image_transforms as transforms
from hrldet_ros.pipeline.outputs.guard import OutputGuard
from hrldet_ros.pipeline.outputs.writers import OutputFile
from hrldet_ros.runtime import graphs, parity, samples, selection, stages
from hrldet_ros.runtime import tensorrt_backend as trt
from hrldet_ros.runtime.export_requirements import check_export_requirements
from hrldet_ros.runtime.onnx_backend import OnnxStage
from hrldet_ros.runtime.thread_allocation import ThreadAllocation
from hrldet_ros.runtime.torch_backend import TorchStage

_CHECKED_FRAME_COUNT = 4  # Of the user's images.


@dataclass(frozen=True)
class Exporter:
    """The `export_` methods write files, and yield each one's path and its error against torch."""

    output_directory: Path
    format: ExportFormat
    precision: Precision
    size: tuple[int, int]
    """Width and height of the camera's frames."""
    guard: OutputGuard
    images: Sequence[Image] = ()
    _outputs: dict[Path, OutputFile] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.precision == "int8" and self.format == "torch2trt":
            raise HrldetError("torch2trt builds fp32 and fp16; for int8 use --format tensorrt")
        if self.precision == "int8" and not self.images:
            raise HrldetError("int8 is calibrated on your own footage: give --images")
        check_export_requirements(self.format)
        if self.format != "onnx":
            selection.resolve_runtime("tensorrt")

    def reserve_files(self, owners: Sequence[str]) -> None:
        """Before any work, check the existing files that an export of `owners` may replace.

        `owners` are names of models, libraries and library entries. The shapes in the file names
        are known only during the export, so files of all shapes are checked.
        """
        self.guard.reserve_parent("--out", self.output_directory)
        names = "|".join(re.escape(_sanitize_name(owner)) for owner in owners)
        stage = rf"(survey|zoom|context|search|yolo)-[\dx]+-{self.precision}|selector-[\dx]+-fp32"
        for path in self.output_directory.iterdir() if self.output_directory.is_dir() else ():
            if re.fullmatch(rf"({names})-({stage})\{self._suffix}", path.name):
                self._outputs[path] = self.guard.reserve_file("--out", path, _is_export_file)

    def export_model(
        self, directory: ModelDirectory, name: str, tile: int = 0
    ) -> Iterator[tuple[Path, float]]:
        spec, policy = directory.spec, directory.spec.search.policy
        if obstacle := selection.describe_export_obstacle(spec):
            raise HrldetError(f"{directory.name}: {obstacle}")
        survey, search = (model := SearchModel.load(directory)).create_stages(policy)
        cache_key, size = stages.get_model_cache_key(directory, policy), spec.search.survey_size
        exported_shapes = set[tuple[int, ...]]([()])
        for frames in self._generate_frames(tile):
            height, width = frames[0].shape[:2]
            shapes = StageShapes.from_frame_size(spec, width, height)
            pairs = [(frame, find_proposals(TorchStage(survey), frame, size)) for frame in frames]
            inputs = [[transforms.resize_for_survey(frame, size)] for frame in frames]
            yield self._export_stage(name, "survey", survey, inputs, cache_key)
            grid = ZoomGrid.from_frame_size(width, height, size)
            if grid and shapes.zoom not in exported_shapes:
                inputs = []
                for frame, proposals in pairs:
                    corners = grid.select_windows(proposals, spec.search)[0]
                    inputs.append([transforms.crop_zoom_windows(frame, corners, grid.scale)])
                yield self._export_stage(name, "zoom", survey, inputs, cache_key)
            if shapes.search not in exported_shapes:
                inputs = []
                for frame, proposals in pairs:  # The added box is for a frame without proposals.
                    boxes = np.vstack([proposals.boxes, (0, 0, 24, 24)], dtype=np.float32)
                    boxes = np.resize(boxes, (shapes.search[0], 4))
                    inputs.append(transforms.create_search_inputs(frame, boxes, spec.glimpse_side))
                yield self._export_stage(name, "search", search, inputs, cache_key)
            exported_shapes.update(shapes)
            if max(width, height) > MAX_SINGLE_LEVEL_SIDE:  # The region search's shapes.
                stage, module = (
                    get_dynamic_survey_name(spec),
                    model.create_dynamic_stages(policy)[0],
                )
                inputs = [[transforms.resize_for_survey(frame, size)[None]] for frame in frames]
                yield self._export_stage(name, stage, module, inputs, cache_key)
                level = RegionGrid.from_scale((width, height), 0.5)
                regions = np.linspace(0, level.region_count - 1, WINDOW_BATCH_SIZE).astype(int)
                corners = level.get_corners(regions)
                inputs = [[transforms.crop_zoom_windows(frame, corners, 0.5)] for frame in frames]
                yield self._export_stage(name, stage, module, inputs, cache_key)

    def export_library(self, library: lib.Library) -> Iterator[tuple[Path, float]]:
        """Export the router's own networks, and those entries that have an export."""
        directories = {"selector": library.path.parent} if library.spec.needs_selector else {}
        if library.spec.has_modalities:
            directories["modality"] = MODALITY_WEIGHTS_PATH.parent
        for name, directory in directories.items():
            frames = next(self._generate_frames(0))
            inputs = [[transforms.create_thumbnail(frame)[None]] for frame in frames]
            network = load_thumbnail_network(name, directory)
            cache_key = stages.get_thumbnail_cache_key(name, directory)
            yield self._export_stage(library.name, name, network, inputs, cache_key)
        for entry in library.spec.detectors:
            if isinstance(entry, lib.SearchEntry):
                model = ModelDirectory.find(entry.model).with_search_settings(**entry.search_values)
                yield from self.export_model(model, entry.name, entry.tile)
            elif isinstance(entry, lib.UltralyticsEntry) and entry.weights.endswith(".pt"):
                yield from self._export_ultralytics(entry)

    def _generate_frames(self, tile: int) -> Iterator[list[Image]]:
        """Yield sample frames for each input size of a detector: the frame, then a tile."""
        frames = [cv2.resize(image, self.size) for image in self.images]
        yield (frames := frames or samples.create_synthetic_frames(self.size))
        for x1, y1, x2, y2 in compute_tiles(*self.size, tile)[:1] if tile else ():
            yield [np.ascontiguousarray(frame[y1:y2, x1:x2]) for frame in frames]

    def _export_stage(
        self, owner: str, name: str, stage: nn.Module, inputs: list[list[Array]], cache_key: bytes
    ) -> tuple[Path, float]:
        # TensorRT can only cast uint8 inputs, and on a GPU the pixels are floats.
        inputs = [[column.astype(np.float32) for column in sample] for sample in inputs]
        # These are too small to gain from lower precision.
        precision = "fp32" if name in ("selector", "modality") else self.precision
        names, filename = stages.TENSOR_NAMES[name], trt.get_engine_name(name, inputs[0][0].shape)
        if self.format == "torch2trt":
            content = trt.build_with_torch2trt(stage, inputs[0], names, precision == "fp16")
        else:
            graph = graphs.trace_stage(name, stage, inputs[0])
            graph = graphs.finalize_graph(graph, precision, inputs)
            content = trt.build_engine(graph) if self.format == "tensorrt" else graph
        if self.format == "onnx":
            exported: stages.Stage = OnnxStage(content, ThreadAllocation())
        else:
            exported = trt.Engine(content, names).run_on_arrays
        reference, inputs = TorchStage(stage), inputs[:_CHECKED_FRAME_COUNT]
        errors = [parity.compute_stage_error(reference(*x), exported(*x)) for x in inputs]
        return self._write_export(owner, filename, precision, content, errors, cache_key)

    def _export_ultralytics(self, entry: lib.UltralyticsEntry) -> Iterator[tuple[Path, float]]:
        from hrldet_ros.export.yolo import YoloExport

        for frames in self._generate_frames(entry.tile):
            export = YoloExport(entry, frames)
            content = graphs.finalize_graph(export.create_graph(), self.precision, export.inputs)
            if self.format != "onnx":
                content = export.build_engine(content)
            errors = export.compute_errors(content, self._suffix, _CHECKED_FRAME_COUNT)
            cache_key, name = Path(entry.weights).read_bytes(), export.name
            yield self._write_export(entry.name, name, self.precision, content, errors, cache_key)

    @property
    def _suffix(self) -> str:
        return ".onnx" if self.format == "onnx" else ".engine"

    def _write_export(
        self,
        owner: str,
        filename: str,
        precision: Precision,
        content: bytes,
        errors: Sequence[float],
        cache_key: bytes,
    ) -> tuple[Path, float]:
        """Write `content` if `errors` are within tolerance. Engines also go to the cache."""
        stem = _sanitize_name(f"{owner}-{Path(filename).stem}-{precision}")
        path = self.output_directory / f"{stem}{self._suffix}"
        error = parity.check_errors(errors, precision, path.name)
        output = self._outputs.pop(path, None) or self.guard.reserve_file("--out", path)
        with output.stage_write() as temporary_path:
            temporary_path.write_bytes(content)
        if self.format != "onnx":
            trt.open_engine_cache(cache_key).store_artifact(filename, content)
        return path, error


def _sanitize_name(name: str) -> str:
    return re.sub(r"[^\w.+-]", "_", name)


def _is_export_file(path: Path) -> bool:
    """Whether a file with an export's name begins as our graphs or TensorRT's engines do."""
    with path.open("rb") as file:
        header = file.read(32)
    if path.suffix == ".onnx":  # The IR version, then the producer's name.
        return header[4:].startswith((b"pytorch", b"onnx.quantize"))
    return header.startswith((b"ftrt", b"ptrt")) or header[4:6] == b'{"'
