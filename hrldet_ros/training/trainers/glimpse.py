"""Stage 2: train the glimpse network and its heads on magnified crops of the proposals."""

from contextlib import closing
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from hrldet_ros.data.datasets.dataset import Dataset
from hrldet_ros.models.geometry import apply_offsets, compute_paired_iou
from hrldet_ros.models.search_model import SearchModel
from hrldet_ros.training.data.proposals import PROPOSALS_PER_IMAGE, GlimpseBatch, ProposalSampler
from hrldet_ros.training.engine import distributed, steps
from hrldet_ros.training.engine.loop import StageLimit, TrainingLoop
from hrldet_ros.training.engine.losses import compute_diou_loss, compute_quality_focal_loss
from hrldet_ros.training.engine.optimizer import create_convolution_optimizer, use_mixed_precision

_LEARNING_RATES = {"flight": 2e-3, "large": 2e-3, "paper": 1e-3}
_WEIGHT_DECAY = 0.1
_BATCH_FRACTION = 0.42  # Of the pixels in a survey batch.
_JITTER, _LABEL_FRACTION = 0.06, 0.15
_IOU_RAMP = (0.3, 0.8)
"""A refined box should score 0 at the first IoU with its label, and 1 at the second."""


def train_glimpse(
    model: SearchModel, dataset: Dataset, checkpoint: Path, limit: StageLimit, seed: int
) -> None:
    glimpse, spec, device = model.glimpse, model.spec, next(model.parameters()).device
    is_static, rate = spec.preset != "paper", _LEARNING_RATES[spec.preset]
    compile_function = steps.select_compiler(device, limit) if is_static else steps.keep_eager
    optimizer = create_convolution_optimizer(glimpse, device, rate, _WEIGHT_DECAY)
    loop = TrainingLoop(checkpoint, limit, {"glimpse": glimpse, "optimiser": optimizer}, seed)
    sampler = ProposalSampler(model, dataset, device, compile_function)
    image_pixels = PROPOSALS_PER_IMAGE * spec.glimpse_side**2
    image_count = max(1, round(_BATCH_FRACTION * steps.get_batch_pixels(device) / image_pixels))

    @compile_function
    def compute_batch_losses(batch: GlimpseBatch) -> Tensor:
        proposals = batch.proposals
        with use_mixed_precision(device):
            maps, summary, features = glimpse(batch.pixels, proposals)
        # At inference the heads run twice: at the proposal, and at the search's final box.
        first = glimpse.run_heads(features, summary, proposals, proposals)
        final_boxes = torch.lerp(proposals, first[1].detach(), torch.rand_like(proposals).sqrt())
        final_boxes = apply_offsets(final_boxes, 0.03 * torch.randn_like(final_boxes))
        with use_mixed_precision(device):
            features = glimpse.extract_features(maps, final_boxes, features, final_boxes[:, 2] > 0)
        second = glimpse.run_heads(features, summary, proposals, final_boxes)
        return (compute_head_losses(*first, batch) + compute_head_losses(*second, batch)) / 2

    def compute_losses() -> Tensor:
        return compute_batch_losses(sampler.sample_batch(image_count, _JITTER, _LABEL_FRACTION))

    with closing(sampler.store):
        refresh = partial(sampler.refresh, image_count)
        steps.run_steps(loop, optimizer, refresh, compute_losses, is_static)
    distributed.average_statistics(glimpse.eval())


def compute_head_losses(logits: Tensor, boxes: Tensor, batch: GlimpseBatch) -> Tensor:
    """(2,) class and box loss. The target of an unmatched proposal is 0 in every class."""
    is_matched, (low, high) = batch.classes >= 0, _IOU_RAMP
    quality = ((compute_paired_iou(boxes.detach(), batch.labels) - low) / (high - low)).clamp(0, 1)
    one_hot = batch.classes[:, None] == torch.arange(logits.shape[1], device=logits.device)
    class_loss = 2 * compute_quality_focal_loss(logits, one_hot * quality[:, None]).sum(1).mean()
    box_loss = (compute_diou_loss(boxes, batch.labels) * is_matched).sum()
    return torch.stack([class_loss, box_loss / is_matched.sum().clamp(min=1)])
