"""Choices and defaults that the command line shows. It imports nothing, so `--help` is quick."""

from dataclasses import dataclass
from typing import Literal

DEFAULT_MODEL = "visdrone"
DEFAULT_CONF = 0.3
"""Minimum score of a reported detection."""
DEFAULT_IOU = 0.55
"""IoU above which NMS removes the weaker of two boxes of one class."""
CAMERA_TOPIC = "/camera/image_raw"
Runtime = Literal["auto", "onnx-int8", "onnx", "torch", "cuda", "tensorrt"]
Policy = Literal["student", "teacher", "center", "none"]
Preset = Literal["flight", "large", "paper"]
Precision = Literal["fp32", "fp16", "int8"]
ExportFormat = Literal["onnx", "tensorrt", "torch2trt"]
RewardName = Literal["trc", "trc-paper", "trc-pooled", "confidence", "map"]
SelectorSize = Literal["small", "paper"]
Extractor = Literal["post-norm", "pre-norm", "batch-norm", "mlp", "imagenet"]
Modality = Literal["any", "visible", "thermal"]


@dataclass(frozen=True)
class RouterTraining:
    reward: RewardName = "trc"
    price: float = 0.05
    """Reward that a millisecond costs."""
    method: Literal["all", "dqn"] = "all"
    size: SelectorSize = "small"
    extractor: Extractor = "post-norm"
    views: int = 300
    """A data set with fewer images is filled up to this with variations of them."""
    seed: int = 0
