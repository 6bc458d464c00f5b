"""Stage 1: train the survey network for dense detection on crops."""

from contextlib import closing
from pathlib import Path

import torch
from torch import Tensor

from hrldet_ros.data.datasets.dataset import Dataset
from hrldet_ros.models.geometry import compute_paired_iou
from hrldet_ros.models.search_model import SearchModel
from hrldet_ros.models.survey import STRIDE, decode_boxes
from hrldet_ros.training.data.crops import CropBatch, CropSampler
from hrldet_ros.training.engine import distributed
from hrldet_ros.training.engine.loop import StageLimit, TrainingLoop
from hrldet_ros.training.engine.losses import compute_diou_loss, compute_quality_focal_loss
from hrldet_ros.training.engine.optimizer import create_convolution_optimizer, use_mixed_precision
from hrldet_ros.training.engine.steps import run_steps, select_compiler

_LEARNING_RATES = {"cpu": 2e-3, "cuda": 3e-3}  # A GPU's batches are larger.
_WEIGHT_DECAY = 0.05
_CELLS_PER_LABEL = 4
_NEIGHBORHOOD_SIDE = 7
_MAX_CELL_OFFSET = 0.14  # From a label's center, as a fraction of its side.


def train_survey(
    model: SearchModel, dataset: Dataset, checkpoint: Path, limit: StageLimit, seed: int
) -> None:
    survey, device = model.survey, next(model.parameters()).device
    compile_function, learning_rate = select_compiler(device, limit), _LEARNING_RATES[device.type]
    optimizer = create_convolution_optimizer(survey, device, learning_rate, _WEIGHT_DECAY)
    loop = TrainingLoop(checkpoint, limit, {"survey": survey, "optimiser": optimizer}, seed)
    sampler = CropSampler(dataset, model.spec, device, compile_function)
    network, compute_loss = compile_function(survey.forward), compile_function(compute_survey_loss)

    def compute_losses() -> Tensor:
        batch = sampler.sample_batch()
        with use_mixed_precision(device):
            output = network(batch.pixels)
        return compute_loss(output, batch)

    with closing(sampler.store):
        run_steps(loop, optimizer, sampler.refresh, compute_losses)
    distributed.average_statistics(survey.eval())


def compute_survey_loss(output: Tensor, batch: CropBatch) -> Tensor:
    """(2,) class and box loss under task-aligned assignment (Feng et al., 2021).

    Each label takes the best `_CELLS_PER_LABEL` of the 3x3 cells around its center. Many labels are
    smaller than a cell, so being inside the box cannot be the test. A large label's center is not
    known to one cell, so it takes the same fraction of up to 7x7 cells.
    """
    side, class_count = output.shape[-1], output.shape[1] - 4
    table = output.permute(0, 2, 3, 1).flatten(0, 2)
    labels, classes = batch.boxes[:, None], batch.classes[:, None]
    neighbors = torch.arange(_NEIGHBORHOOD_SIDE**2, device=output.device)
    steps = torch.stack([neighbors // _NEIGHBORHOOD_SIDE, neighbors % _NEIGHBORHOOD_SIDE], -1)
    steps = steps - _NEIGHBORHOOD_SIDE // 2
    cells = (labels[..., :2] / STRIDE).long() + steps  # (G, 49, 2)
    is_near = (steps.abs() <= (_MAX_CELL_OFFSET / STRIDE * labels[..., 2:]).clamp(min=1)).all(-1)
    is_candidate = is_near & ((cells >= 0) & (cells < side)).all(-1) & (classes >= 0)
    rows = (batch.crop_indices[:, None] * side + cells[..., 1]) * side + cells[..., 0]  # (G, 49)
    # The other rows are all different, so that a GPU's atomic operations on them do not contend.
    other_rows = torch.arange(rows.numel(), device=rows.device).view_as(rows) % len(table)
    rows, classes = torch.where(is_candidate, rows, other_rows), classes.clamp(min=0)
    codes = table.gather(0, rows.reshape(-1, 1).expand(-1, 4)).view(*rows.shape, 4)
    boxes = decode_boxes(codes, cells)

    with torch.no_grad():
        iou = compute_paired_iou(boxes, labels)
        distance = ((cells + 0.5) * STRIDE - labels[..., :2]) / (STRIDE + labels[..., 2:] / 4)
        centerness = torch.exp(-distance.square().sum(-1))
        scores = table[rows, 4 + classes].sigmoid()
        alignment = scores.sqrt() * (iou + 0.02) ** 3 * centerness * is_candidate
        ranks = (alignment[:, None] > alignment[:, :, None]).sum(-1)
        alignment = alignment * (ranks < is_near.sum(1, keepdim=True) * _CELLS_PER_LABEL // 9)
        weights = alignment / alignment.amax(1, keepdim=True).clamp(min=1e-12)
        # A cell that two labels select goes to the one with the higher priority.
        priorities = weights * centerness
        highest = _scatter_maximum(len(table), rows, priorities)
        weights = weights * (priorities >= 0.9999 * highest[rows])  # For fused kernels' rounding.
        quality = weights.sqrt() * (iou * (weights > 0)).amax(1, keepdim=True)
        targets = _scatter_maximum(len(table) * class_count, rows * class_count + classes, quality)
        loss_mask = batch.loss_mask.flatten() | (highest > 0)

    class_loss = compute_quality_focal_loss(table[:, 4:], targets.view(-1, class_count))
    class_loss = class_loss.sum(1) * loss_mask
    box_loss = compute_diou_loss(boxes, labels) * weights
    return torch.stack([class_loss.sum(), box_loss.sum()]) / weights.sum().clamp(min=len(output))


def _scatter_maximum(length: int, indices: Tensor, values: Tensor) -> Tensor:
    return values.new_zeros(length).scatter_reduce(0, indices.flatten(), values.flatten(), "amax")
