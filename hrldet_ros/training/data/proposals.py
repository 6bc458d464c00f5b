"""Training glimpses, cropped around the survey's actual proposals."""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from hrldet_ros.data.datasets.dataset import IGNORED, Dataset
from hrldet_ros.detectors.search.gpu_ops import iterate_nms
from hrldet_ros.detectors.search.proposals import MIN_PROPOSAL_SCORE, PROPOSAL_NMS_IOU
from hrldet_ros.models.geometry import apply_offsets, compute_paired_iou
from hrldet_ros.models.glimpse import Observation
from hrldet_ros.models.search_model import SearchModel
from hrldet_ros.models.survey import SurveyStage
from hrldet_ros.ops import boxes as bx
from hrldet_ros.ops.image_transforms import compute_glimpse_windows, compute_survey_sizes
from hrldet_ros.structures.trace import PROPOSAL_MATCH_IOU
from hrldet_ros.training.data import image_store
from hrldet_ros.training.data.colors import ColorSampler, apply_colors
from hrldet_ros.training.data.image_store import ImageStore, Labels, sample_boxes
from hrldet_ros.training.data.windows import Windows, orient_randomly, resample_windows, sample_mask
from hrldet_ros.training.engine.optimizer import use_mixed_precision
from hrldet_ros.training.engine.steps import Compiler, keep_eager

PROPOSALS_PER_IMAGE = 16
"""Each drawn image gives this many glimpses."""
_SURVEY_SCALES = (0.75, 1.25)  # About those of the survey and of the zoom at inference.
_STORED_PROPOSALS = 320
_MIN_PROPOSALS = 24  # Kept even below MIN_PROPOSAL_SCORE: on terrain, these are hard negatives.
_LABEL_JITTER = 0.12
_MINING_BATCH_SIZES = {"cpu": 1, "cuda": 8}


class GlimpseBatch(NamedTuple):
    """Boxes are cxcywh, where the glimpse runs from 0 to 1."""

    pixels: Tensor
    """(N, side, side, 3) uint8."""
    proposals: Tensor
    """(N, 4)."""
    labels: Tensor
    """(N, 4) the matched label, or the proposal itself if it has none."""
    classes: Tensor
    """(N,) -1 for an unmatched proposal."""


class ProposalSampler:
    """Surveys each image as it enters the cache, and samples proposals by score and class weight.

    The survey's false positives are thereby the glimpse's negatives (hard negative mining).
    """

    def __init__(
        self,
        model: SearchModel,
        dataset: Dataset,
        device: torch.device,
        compile_function: Compiler = keep_eager,
    ) -> None:
        self.store = ImageStore(dataset, image_store.compute_image_weights(dataset, 0.75), device)
        self._survey = SurveyStage(model.survey.to(device), None, None).eval()
        self._spec, self._glimpse = model.spec, model.glimpse
        self._colors = ColorSampler(model.spec.thermal, device)
        self._proposals = torch.ones(len(dataset.samples), _STORED_PROPOSALS, 4, device=device)
        self._cumulative_weights = torch.ones_like(self._proposals[..., 0])
        self._mining_batch_size = _MINING_BATCH_SIZES[device.type]
        self._resample = compile_function(resample_windows)
        self._apply_colors = compile_function(apply_colors)
        self._match_proposals = compile_function(_match_proposals)

    def refresh(self, image_count: int) -> None:
        """Call before each `sample_batch`, outside a CUDA graph."""
        indices_by_size = defaultdict(list)
        for index in self.store.refresh(image_count):
            scale = _SURVEY_SCALES[int(torch.randint(len(_SURVEY_SCALES), ()))]
            survey_size = round(scale * self._spec.search.survey_size)
            input_size = compute_survey_sizes(*self.store.samples[index].size, survey_size)[-1]
            indices_by_size[input_size].append(index)
        for input_size, indices in indices_by_size.items():
            for batch in torch.tensor(indices).split(self._mining_batch_size):
                self._mine_proposals(batch.to(self.store.device), input_size)

    def sample_batch(
        self, image_count: int, jitter: float = 0.0, label_fraction: float = 0.0
    ) -> GlimpseBatch:
        """`jitter` displaces each proposal by that fraction of its size. `label_fraction` of the
        proposals are displaced labels, which covers the objects that the survey misses."""
        store, side = self.store, self._spec.glimpse_side
        indices = store.sample_images(image_count)
        labels = store.gather_labels(indices)
        cumulative_weights = self._cumulative_weights[indices]
        proposals = sample_boxes(self._proposals[indices], cumulative_weights, PROPOSALS_PER_IMAGE)
        has_objects = labels.weights.amax(1, keepdim=True) > 0
        uses_label = (has_objects & sample_mask(label_fraction, proposals[..., 0]))[..., None]
        objects = sample_boxes(labels.boxes, labels.weights.cumsum(1), PROPOSALS_PER_IMAGE)
        proposals = torch.where(uses_label, objects, proposals)
        noise = torch.randn_like(proposals) * torch.where(uses_label, _LABEL_JITTER, jitter)
        proposals = apply_offsets(proposals, noise)
        boxes, classes, _ = self._match_proposals(proposals, labels)

        proposals, boxes, classes = (x.flatten(0, 1) for x in (proposals, boxes, classes))
        indices = indices[:, None].expand(-1, PROPOSALS_PER_IMAGE).flatten()
        spans = bx.get_sizes(compute_glimpse_windows(bx.from_cxcywh(proposals)))
        is_overhead = torch.full_like(classes, self._spec.overhead, dtype=torch.bool)
        windows = orient_randomly(proposals[:, :2], spans, is_overhead)
        pixels = self._resample(
            store.pixels, store.offsets[indices], store.sizes[indices], windows, side, side
        )
        strips = pixels.view(-1, 4 * side, side, 3)  # Four glimpses share a color transform.
        strips = self._apply_colors(strips, *self._colors.sample_transforms(len(strips)))
        proposals, boxes = windows.map_boxes(torch.stack([proposals, boxes], 1)).unbind(1)
        pixels = strips.view_as(pixels)
        return GlimpseBatch(pixels, proposals.contiguous(), boxes.contiguous(), classes)

    @torch.no_grad()
    def sample_observations(
        self, image_count: int, jitter: float
    ) -> tuple[Observation, Tensor, Tensor]:
        """The agent's observations of new proposals, their labels, and whether they match one."""
        self.refresh(image_count)
        batch = self.sample_batch(image_count, jitter)
        observation = self._glimpse.compute_observation(batch.pixels, batch.proposals)
        return observation, batch.labels, batch.classes >= 0

    @torch.no_grad()
    def _mine_proposals(self, indices: Tensor, input_size: tuple[int, int]) -> None:
        store, sizes = self.store, self.store.sizes[indices]
        windows = Windows(sizes / 2, sizes.float().diag_embed())
        pixels = resample_windows(store.pixels, store.offsets[indices], sizes, windows, *input_size)
        padding = (0,) * 7 + (self._mining_batch_size - len(indices),)  # cuDNN plans each shape.
        with use_mixed_precision(store.device):
            outputs = self._survey(F.pad(self._colors.recolor_images(pixels), padding))
        # The survey returns them in descending order of score.
        boxes, scores = outputs[0][: len(indices)], outputs[1][: len(indices)].amax(2)
        count = max(_MIN_PROPOSALS, int((scores >= MIN_PROPOSAL_SCORE).sum(1).max()))
        boxes = boxes[:, :count] * (sizes / boxes.new_tensor(input_size)).tile(2)[:, None]
        scores, ranks = scores[:, :count], torch.arange(boxes.shape[1], device=store.device)
        is_candidate = (scores >= MIN_PROPOSAL_SCORE) | (ranks < _MIN_PROPOSALS)
        overlaps = compute_paired_iou(boxes[:, :, None], boxes[:, None]) > PROPOSAL_NMS_IOU
        is_kept, _ = iterate_nms(overlaps, is_candidate)
        scores, order = (scores * is_kept).topk(min(_STORED_PROPOSALS, len(ranks)))
        proposals = boxes.take_along_dim(order[..., None], 1)
        weights = scores.sqrt() * _match_proposals(proposals, store.gather_labels(indices))[2]
        weights = F.pad(weights.clamp(min=1e-12), (0, _STORED_PROPOSALS - proposals.shape[1]))
        self._proposals[indices, : proposals.shape[1]] = proposals
        self._cumulative_weights[indices] = weights.cumsum(1)


def _match_proposals(proposals: Tensor, labels: Labels) -> tuple[Tensor, Tensor, Tensor]:
    """For (B, S, 4) cxcywh proposals: `GlimpseBatch.labels`, `GlimpseBatch.classes`, and a factor
    on the sampling weight, which is 0 for an unmatched proposal in an ignored region."""
    boxes, classes = labels.boxes[:, None], labels.classes[:, None]
    iou, rows = (compute_paired_iou(proposals[:, :, None], boxes) * (classes >= 0)).max(2)
    is_inside = ((proposals[:, :, None, :2] - boxes[..., :2]).abs() < boxes[..., 2:] / 2).all(3)
    is_counted, is_matched = ~(is_inside & (classes == IGNORED)).any(2), iou >= PROPOSAL_MATCH_IOU
    nearest_boxes = labels.boxes.take_along_dim(rows[..., None], 1)
    return (
        torch.where(is_matched[..., None], nearest_boxes, proposals),
        torch.where(is_matched, labels.classes.gather(1, rows), -1),
        torch.where(is_matched, labels.weights.gather(1, rows).sqrt(), is_counted.float()),
    )
