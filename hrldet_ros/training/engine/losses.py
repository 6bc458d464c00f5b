"""The supervised losses of the survey and the glimpse."""

import torch
from torch import Tensor
from torch.nn import functional as F

from hrldet_ros.models.geometry import compute_corners, compute_paired_iou


def compute_quality_focal_loss(logits: Tensor, quality: Tensor) -> Tensor:
    """Element-wise cross-entropy to a soft target, times the squared error (Li et al., 2020)."""
    entropy = F.binary_cross_entropy_with_logits(logits, quality, reduction="none")
    return entropy * (logits.sigmoid() - quality).square()


def compute_diou_loss(boxes: Tensor, labels: Tensor) -> Tensor:
    """(...,) 1 - IoU, plus a center distance term for disjoint boxes (Zheng et al., 2020)."""
    (low, high), (label_low, label_high) = compute_corners(boxes), compute_corners(labels)
    diagonal = (torch.maximum(high, label_high) - torch.minimum(low, label_low)).square().sum(-1)
    distance = (boxes[..., :2] - labels[..., :2]).square().sum(-1)
    return 1 - compute_paired_iou(boxes, labels) + distance / diagonal
