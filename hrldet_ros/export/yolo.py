"""An Ultralytics entry as a fixed-shape graph or engine that Ultralytics' own loader can run."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx

from hrldet_ros.common.arrays import Image
from hrldet_ros.config.library import UltralyticsEntry
from hrldet_ros.detectors.yolo import UltralyticsDetector, import_ultralytics_offline, load_model
from hrldet_ros.runtime import parity, tensorrt_backend
from hrldet_ros.runtime.graphs import OPSET
from hrldet_ros.runtime.selection import RUNTIMES


class YoloExport:
    """Exports `entry` for the shape of `frames`."""

    def __init__(self, entry: UltralyticsEntry, frames: Sequence[Image]) -> None:
        self._entry, self._frames = entry.model_copy(update={"export": ""}), frames
        self._reference = UltralyticsDetector(self._entry, RUNTIMES["torch"])
        self.inputs = [[self._reference.create_network_input(frame)] for frame in frames]
        self.name = tensorrt_backend.get_engine_name("yolo", self.inputs[0][0].shape)

    def create_graph(self) -> bytes:
        with TemporaryDirectory() as directory, import_ultralytics_offline() as ultralytics:
            # Ultralytics writes beside the weights, which are in the user's directory.
            copy = shutil.copy(self._entry.weights, Path(directory, "model.pt"))
            size = list(self.inputs[0][0].shape[2:])
            options = {"imgsz": size, "opset": OPSET, "simplify": False, "device": "cpu"}
            model = load_model(ultralytics, Path(copy))
            return Path(model.export(format="onnx", **options)).read_bytes()

    def build_engine(self, graph: bytes) -> bytes:
        """The loader finds the classes and the size in a JSON header, after its length."""
        metadata = {entry.key: entry.value for entry in onnx.load_from_string(graph).metadata_props}
        header = json.dumps(metadata).encode()
        return len(header).to_bytes(4, "little") + header + tensorrt_backend.build_engine(graph)

    def compute_errors(self, content: bytes, suffix: str, count: int) -> list[float]:
        """The error of the export `content` against the weights, on the first `count` frames."""
        with TemporaryDirectory() as directory:
            (path := Path(directory, f"model{suffix}")).write_bytes(content)
            entry = self._entry.model_copy(update={"export": str(path)})
            runtime = RUNTIMES["torch" if suffix == ".onnx" else "cuda"]
            exported = UltralyticsDetector(entry, runtime)
            pairs = ((self._reference(f, 0.0), exported(f, 0.0)) for f in self._frames[:count])
            return [parity.compute_detections_error(*pair) for pair in pairs]
