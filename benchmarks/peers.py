"""The peer detectors in their fastest form: exported at a fixed shape, with uint8 input."""

import copy
import os
import warnings
from collections.abc import Callable
from pathlib import Path

os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false")
os.environ.update(OPENVINO_TELEMETRY_OPTOUT="1", NNCF_CI="1")

import cv2
import nncf
import numpy as np
import openvino
import torch
from measurement import time_call
from sahi.models.base import DetectionModel
from sahi.predict import get_sliced_prediction
from sahi.prediction import ObjectPrediction

from hrldet_ros.common.arrays import Array, Image
from hrldet_ros.config.choices import DEFAULT_IOU
from hrldet_ros.ops import boxes as bx
from hrldet_ros.ops.image_transforms import PADDING_VALUE
from hrldet_ros.runtime.onnx_backend import OnnxStage
from hrldet_ros.runtime.thread_allocation import ThreadAllocation
from hrldet_ros.structures.detections import MAX_THIRD_PARTY_DETECTIONS, Detections

ULTRALYTICS_CONF, ULTRALYTICS_IOU = 0.25, 0.7
"""Ultralytics' default thresholds, at which the peers are timed."""
_MAX_NMS_CANDIDATES = 3000


class _Uint8InputModel(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = copy.deepcopy(model).eval().fuse(verbose=False)
        self.model.model[-1].export, self.model.model[-1].format = True, "onnx"

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.model(pixels.permute(0, 3, 1, 2).float() * (1 / 255))


def letterbox_image(image: Image, size: tuple[int, int]) -> tuple[Array, float]:
    """Return (1, height, width, 3) RGB pixels, resized and padded to `size`, and the scale."""
    scale = min(np.divide(size, image.shape[1::-1]))
    resized = cv2.cvtColor(cv2.resize(image, None, fx=scale, fy=scale), cv2.COLOR_BGR2RGB)
    right, bottom = np.subtract(size, resized.shape[1::-1])
    padded = cv2.copyMakeBorder(resized, 0, bottom, 0, right, 0, value=[PADDING_VALUE] * 3)
    return padded[None], scale


def export_model(
    model: torch.nn.Module, size: tuple[int, int], stem: Path, calibration_images: list[Image]
) -> tuple[Path, Path]:
    """Write `stem`.onnx, and `stem`.xml in INT8. As in Ultralytics, box decoding stays in float."""
    fp32_path, int8_path = stem.with_suffix(".onnx"), stem.with_suffix(".xml")
    if not int8_path.exists():
        inputs = [letterbox_image(image, size)[0] for image in calibration_images]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            wrapper, example = _Uint8InputModel(model).eval(), torch.from_numpy(inputs[0])
            torch.onnx.export(wrapper, example, fp32_path, dynamo=False, opset_version=17)
        head = f".*model\\.{len(model.model) - 1}/"
        patterns = [head + name for name in ("Add.*", "Sub.*", "Mul.*", "Div.*", "dfl.*")]
        scope = nncf.IgnoredScope(patterns=patterns, validate=False)
        graph, preset = openvino.Core().read_model(fp32_path), nncf.QuantizationPreset.MIXED
        graph = nncf.quantize(graph, nncf.Dataset(inputs), preset=preset, ignored_scope=scope)
        openvino.save_model(graph, int8_path, compress_to_fp16=False)
    return fp32_path, int8_path


def _compile_openvino_model(path: Path, precision: str) -> Callable:
    options = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": precision}
    options["INFERENCE_NUM_THREADS"] = ThreadAllocation().thread_count
    request = openvino.Core().compile_model(path, "CPU", options).create_infer_request()
    return lambda pixels: request.infer([pixels], share_inputs=True, share_outputs=True)


class Peer:
    """One export on its fastest runtime on this machine. NNCF's INT8 runs only on OpenVINO."""

    def __init__(self, path: Path, size: tuple[int, int], labels: tuple[str, ...]) -> None:
        self.size, self.labels = size, labels
        self.run_openvino = _compile_openvino_model(path, "f32")
        runners = {"OpenVINO": self.run_openvino}
        if "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
            runners["OpenVINO bf16"] = _compile_openvino_model(path, "bf16")
        if path.suffix == ".onnx":
            runners["ONNX Runtime"] = OnnxStage(path.read_bytes(), ThreadAllocation())
        blank = np.zeros((1, size[1], size[0], 3), np.uint8)
        self.runtime = min(
            runners, key=lambda name: min(time_call(runners[name], blank)[1] for _ in range(15))
        )
        self._runner = runners[self.runtime]

    def run_network(self, image: Image) -> tuple[Array, float]:
        """Return the (4 + classes, anchors) output, and the scale of its boxes."""
        pixels, scale = letterbox_image(image, self.size)
        return self._runner(pixels)[0][0], scale

    def decode_output(
        self,
        output: Array,
        scale: float,
        conf: float = ULTRALYTICS_CONF,
        iou: float = ULTRALYTICS_IOU,
    ) -> Detections:
        """Each class that reaches `conf` gives a detection, as in Ultralytics' validator."""
        anchors = np.flatnonzero(output[4:].max(0) >= conf)
        classes, rows = np.nonzero(output[4:, anchors] >= conf)
        scores = output[4 + classes, anchors[rows]]
        order = np.argsort(-scores)[:_MAX_NMS_CANDIDATES]
        boxes = bx.from_cxcywh(output[:4, anchors[rows[order]]].T) / np.float32(scale)
        detections = Detections(boxes, scores[order], classes[order], self.labels)
        kept_rows = bx.run_nms(boxes, detections.scores, iou, detections.classes)
        return detections[kept_rows[:MAX_THIRD_PARTY_DETECTIONS]]


class SlicedPeer(DetectionModel):
    """Runs `peer` under SAHI, on slices of its input size and on the whole frame."""

    def __init__(self, peer: Peer, conf: float) -> None:
        self._peer = peer
        super().__init__(confidence_threshold=conf, load_at_init=False)

    def perform_inference(self, image: Image) -> None:
        output = self._peer.run_network(cv2.cvtColor(image, cv2.COLOR_RGB2BGR))
        conf = self.confidence_threshold
        self._original_predictions = self._peer.decode_output(*output, conf, DEFAULT_IOU)

    def _create_object_prediction_list_from_original_predictions(
        self, shift_amount_list=None, full_shape_list=None
    ) -> None:
        detections, shift = self._original_predictions, np.ravel(shift_amount_list).tolist()
        boxes, classes = detections.boxes.clip(0).tolist(), detections.classes.tolist()
        rows = zip(boxes, classes, detections.scores, strict=True)
        self._object_prediction_list_per_image = [
            [ObjectPrediction(b, c, str(c), score=float(s), shift_amount=shift) for b, c, s in rows]
        ]

    def __call__(self, image: Image) -> Detections:
        predictions = get_sliced_prediction(
            cv2.cvtColor(image, cv2.COLOR_BGR2RGB),
            self,
            *self._peer.size[::-1],
            postprocess_type="NMS",
            postprocess_match_metric="IOU",
            verbose=0,
        ).object_prediction_list
        rows = np.reshape(
            [[*p.bbox.to_xyxy(), p.score.value, p.category.id] for p in predictions], (-1, 6)
        )
        rows = rows[np.argsort(-rows[:, 4])]
        return Detections(rows[:, :4], rows[:, 4], rows[:, 5].astype(int), self._peer.labels)
