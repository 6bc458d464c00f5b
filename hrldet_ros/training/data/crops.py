"""The survey's training batches: random crops at about the scale of inference."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hrldet_ros.config.model_directory import ModelSpec
from hrldet_ros.data.datasets.dataset import Dataset
from hrldet_ros.models.survey import STRIDE
from hrldet_ros.ops import boxes as bx
from hrldet_ros.ops.image_transforms import compute_survey_scale
from hrldet_ros.training.data import image_store, windows
from hrldet_ros.training.data.colors import ColorSampler, apply_colors
from hrldet_ros.training.data.image_store import PADDING, ImageStore, Labels, sample_boxes
from hrldet_ros.training.data.windows import Windows, sample_mask, sample_uniform
from hrldet_ros.training.engine.steps import Compiler, get_batch_pixels

_SIDES = {"cpu": (256, 512, 768), "cuda": (384, 512, 768)}
"""Of a crop, in the survey's input pixels."""
_MAX_OBJECT_FRACTION = 0.8  # Of a crop's side.
_MAX_CUT_FRACTION = 0.02  # Of the objects: those too large for a GPU's single crop side.
_SCALE_RANGE = (0.7, 1.6)  # Around the survey's own scale, so that one model serves several sizes.
_WIDE_SCALE_RANGE = (0.3, 3.0)  # For terrain, and for frames much larger or closer than the data.
_WIDE_SCALE_PROBABILITY = 0.15
_RANDOM_POSITION_PROBABILITY = 0.3


class CropBatch(NamedTuple):
    pixels: Tensor
    """(B, S, S, 3) uint8."""
    loss_mask: Tensor
    """(B, S/8, S/8) false in ignored regions."""
    crop_indices: Tensor
    """(G,) the crop of each label."""
    boxes: Tensor
    """(G, 4) cxcywh, crop pixels."""
    classes: Tensor
    """(G,) -1 in the rows that pad G to a static size."""


class CropSampler:
    """Most crops contain an object, more often one of a rare class.

    A CPU learns fastest from small crops, and draws a larger side as often as objects need it. A
    GPU uses one side, since each shape needs its own compilation and graph.
    """

    def __init__(
        self, dataset: Dataset, spec: ModelSpec, device: torch.device, compile_function: Compiler
    ) -> None:
        image_weights = image_store.compute_image_weights(dataset, 0.5)
        self.store = ImageStore(dataset, image_weights, device)
        self._overhead, self._colors = spec.overhead, ColorSampler(spec.thermal, device)
        self._batch_pixels = get_batch_pixels(device)
        samples = dataset.samples
        scales = np.array([compute_survey_scale(*s.size, spec.search.survey_size) for s in samples])
        self._scales = torch.tensor(scales, dtype=torch.float32, device=device)
        self._sides: tuple[int, ...] = _SIDES[device.type]
        extents = np.concatenate([bx.get_sizes(s.boxes).max(1) for s in samples])
        extents *= scales.repeat([len(s.boxes) for s in samples])
        limits = _MAX_OBJECT_FRACTION * np.array(self._sides[:-1])
        classes = np.concatenate([sample.classes for sample in samples])
        weights = image_store.compute_class_weights(dataset)[classes]
        totals = np.bincount(limits.searchsorted(extents), weights, len(self._sides))
        self._side_probabilities = torch.from_numpy(totals / totals.sum())
        if device.type == "cuda":
            index = int((self._side_probabilities.cumsum(0) < 1 - _MAX_CUT_FRACTION).sum())
            self._sides, self._side_probabilities = (self._sides[index],), torch.ones(1)
        mean_count = np.average([len(s.boxes) for s in samples], weights=image_weights)
        self._labels_per_crop = min(self.store.max_label_count, 16 + math.ceil(mean_count))
        self._resample = compile_function(windows.resample_windows)
        self._apply_colors = compile_function(apply_colors)
        self._crop_labels = compile_function(_crop_labels)
        self._compute_loss_mask = compile_function(_compute_loss_mask)

    def refresh(self) -> None:
        """Call before each `sample_batch`, outside a CUDA graph."""
        self._side = self._sides[int(torch.multinomial(self._side_probabilities, 1))]
        self._crop_count = max(2, round(self._batch_pixels / self._side**2))
        self.store.refresh(self._crop_count)

    def sample_batch(self) -> CropBatch:
        store, side = self.store, self._side
        indices = store.sample_images(self._crop_count)
        labels = store.gather_labels(indices)
        crops = self._sample_windows(indices, labels)
        offsets, sizes = store.offsets[indices], store.sizes[indices]
        pixels = self._resample(store.pixels, offsets, sizes, crops, side, side)
        pixels = self._apply_colors(pixels, *self._colors.sample_transforms(len(indices)))
        boxes, is_object = self._crop_labels(labels, crops, side)
        is_object = is_object.flatten()
        if is_object.is_cuda:  # Objects beyond the static capacity become ignored regions.
            capacity = self._labels_per_crop * len(indices)
            rows = is_object.float().topk(capacity, sorted=False).indices
        else:
            rows = is_object.nonzero()[:, 0]
        is_target = is_object & torch.zeros_like(is_object).index_fill(0, rows, True)
        is_ignored = (labels.classes != PADDING) & ~is_target.view_as(labels.classes)
        return CropBatch(
            pixels,
            self._compute_loss_mask(boxes, is_ignored, side),
            rows // boxes.shape[1],
            torch.where(is_object[rows, None], bx.to_cxcywh(boxes.flatten(0, 1)[rows]), STRIDE),
            torch.where(is_object[rows], labels.classes.flatten()[rows], -1),
        )

    def _sample_windows(self, indices: Tensor, labels: Labels) -> Windows:
        sizes, has_objects = self.store.sizes[indices], labels.weights.amax(1) > 0
        is_wide = sample_mask(_WIDE_SCALE_PROBABILITY, has_objects)
        wide_low, wide_high = map(math.log, _WIDE_SCALE_RANGE)
        low = torch.where(is_wide | ~has_objects, wide_low, math.log(_SCALE_RANGE[0]))
        high = torch.where(is_wide, wide_high, math.log(_SCALE_RANGE[1]))
        log_scales = sample_uniform(low, high, low)[:, None]
        scales = self._scales[indices, None] * (log_scales + sample_uniform(-0.1, 0.1, sizes)).exp()
        spans = self._side / scales
        boxes = sample_boxes(labels.boxes, labels.weights.cumsum(1), 1)[:, 0]
        slack = (spans - 0.7 * boxes[:, 2:]).clamp(min=0)
        near_object = boxes[:, :2] + sample_uniform(-0.45, 0.45, sizes) * slack
        uses_object = has_objects & ~sample_mask(_RANDOM_POSITION_PROBABILITY, has_objects)
        centers = torch.where(uses_object[:, None], near_object, sample_uniform(0, sizes, sizes))
        margins = sizes - spans
        origins = (centers - spans / 2).clamp(margins.clamp(max=0), margins.clamp(min=0))
        return windows.orient_randomly(origins + spans / 2, spans, ~has_objects | self._overhead)


def _crop_labels(labels: Labels, crops: Windows, side: int) -> tuple[Tensor, Tensor]:
    """(B, K, 4) xyxy clipped to the crops, and (B, K) whether enough of an object is visible."""
    unclipped = bx.from_cxcywh(side * crops.map_boxes(labels.boxes))
    boxes = unclipped.clamp(0, side)
    is_visible = bx.compute_areas(boxes) > 0.4 * bx.compute_areas(unclipped)
    return boxes, is_visible & (bx.get_sizes(boxes).amin(-1) >= 1.5) & (labels.classes >= 0)


def _compute_loss_mask(boxes: Tensor, is_ignored: Tensor, side: int) -> Tensor:
    """(B, side/8, side/8) false in the cells that an ignored xyxy box touches."""
    edges = torch.arange(0, side, STRIDE, device=boxes.device)
    touches = (edges + STRIDE > boxes[..., :2, None]) & (edges < boxes[..., 2:, None])
    columns, rows = (touches & is_ignored[..., None, None]).float().unbind(2)
    return rows.transpose(1, 2) @ columns == 0
