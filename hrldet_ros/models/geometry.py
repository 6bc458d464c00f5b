"""Differentiable arithmetic on (..., 4) boxes in cxcywh format."""

import torch
from torch import Tensor


def compute_corners(boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Top-left and bottom-right, each (..., 2)."""
    center, half_size = boxes[..., :2], boxes[..., 2:] / 2
    return center - half_size, center + half_size


def compute_paired_iou(a: Tensor, b: Tensor) -> Tensor:
    """(...,) element-wise IoU."""
    (a_low, a_high), (b_low, b_high) = compute_corners(a), compute_corners(b)
    sides = (torch.minimum(a_high, b_high) - torch.maximum(a_low, b_low)).clamp(min=0)
    intersection = sides[..., 0] * sides[..., 1]
    return intersection / (a[..., 2] * a[..., 3] + b[..., 2] * b[..., 3] - intersection + 1e-9)


def encode_offsets(boxes: Tensor, origin: Tensor) -> Tensor:
    """(..., 4) shift in units of the origin's size, and log size ratio."""
    shift = (boxes[..., :2] - origin[..., :2]) / origin[..., 2:]
    return torch.cat([shift, torch.log(boxes[..., 2:] / origin[..., 2:])], -1)


def apply_offsets(origin: Tensor, offset: Tensor) -> Tensor:
    """The boxes at `offset` from `origin`: the inverse of `encode_offsets`."""
    center = origin[..., :2] + offset[..., :2] * origin[..., 2:]
    return torch.cat([center, origin[..., 2:] * torch.exp(offset[..., 2:])], -1)
