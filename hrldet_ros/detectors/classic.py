"""The detectors that TRC-ODF compares with: torchvision's Faster R-CNN and Hugging Face's DETR."""

import cv2
import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from hrldet_ros.common.arrays import Image
from hrldet_ros.config.choices import DEFAULT_CONF, DEFAULT_IOU
from hrldet_ros.config.library import DetrEntry, TorchvisionEntry
from hrldet_ros.ops import boxes as bx
from hrldet_ros.runtime.torch_backend import find_device
from hrldet_ros.structures.detections import MAX_THIRD_PARTY_DETECTIONS, Detections, Detector

_MIN_SCORE = 0.01


class FasterRcnn:
    def __init__(self, entry: TorchvisionEntry, device: str) -> None:
        from torchvision import models

        coco = models.detection.FasterRCNN_ResNet50_FPN_Weights.DEFAULT.meta["categories"][1:]
        self.name, self.labels, self.runtime = entry.name, entry.names or tuple(coco), "torch"
        self._device = find_device(device)
        self._model = models.get_model(
            entry.architecture,
            weights_backbone=None,
            num_classes=len(self.labels) + 1,
            min_size=entry.size,
            max_size=entry.size,
            box_score_thresh=_MIN_SCORE,
            box_detections_per_img=MAX_THIRD_PARTY_DETECTIONS,
        )
        if entry.weights.endswith(".safetensors"):
            weights = safetensors.torch.load_file(entry.weights)
        else:
            weights = torch.load(entry.weights, map_location="cpu", weights_only=True)
        self._model.load_state_dict(weights.get("model", weights))  # Bare, or in a checkpoint.
        self._model.to(self._device).eval()

    @torch.no_grad()
    def __call__(
        self, image: Image, conf: float = DEFAULT_CONF, iou: float = DEFAULT_IOU
    ) -> Detections:
        pixels = torch.from_numpy(cv2.cvtColor(image, cv2.COLOR_BGR2RGB)).to(self._device)
        (result,) = self._model([pixels.permute(2, 0, 1) / 255])
        return _create_detections(
            self, image, result["boxes"], result["scores"], result["labels"] - 1, conf, iou
        )


class Detr:
    def __init__(self, entry: DetrEntry, device: str) -> None:
        import transformers

        offline = {"local_files_only": True, "trust_remote_code": False}
        self._device, self._size = find_device(device), entry.size
        self._processor = transformers.AutoImageProcessor.from_pretrained(entry.model, **offline)
        self._model = transformers.AutoModelForObjectDetection.from_pretrained(
            entry.model, **offline
        )
        self._model.to(self._device).eval()
        names = self._model.config.id2label
        self.name, self.runtime = entry.name, "torch"
        self.labels = tuple(names.get(index, "N/A") for index in range(max(names) + 1))

    @torch.no_grad()
    def __call__(
        self, image: Image, conf: float = DEFAULT_CONF, iou: float = DEFAULT_IOU
    ) -> Detections:
        inputs = self._processor(
            cv2.cvtColor(image, cv2.COLOR_BGR2RGB),
            size={"shortest_edge": self._size, "longest_edge": self._size},
            input_data_format="channels_last",
            return_tensors="pt",
        )
        outputs = self._model(**inputs.to(self._device))
        (result,) = self._processor.post_process_object_detection(
            outputs, _MIN_SCORE, [image.shape[:2]]
        )
        return _create_detections(
            self, image, result["boxes"], result["scores"], result["labels"], conf, iou
        )


def _create_detections(
    detector: Detector,
    image: Image,
    boxes: Tensor,
    scores: Tensor,
    classes: Tensor,
    conf: float,
    iou: float,
) -> Detections:
    clipped = bx.clip_boxes(boxes.cpu().numpy(), image.shape[1], image.shape[0])
    result = Detections(
        clipped, scores.cpu().numpy(), classes.cpu().numpy(), detector.labels, detector.name
    )
    result = result[np.asarray(result.scores >= conf)]
    return result[bx.run_nms(result.boxes, result.scores, iou, result.classes)]
