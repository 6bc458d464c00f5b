"""Affine windows of images: random orientations, and the labels and pixels that a window shows."""

import math
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from hrldet_ros.ops.image_transforms import PADDING_VALUE

_REORIENT_PROBABILITY = 0.08  # For a camera that is not declared `overhead`.
_ROLL_PROBABILITY, _MAX_ROLL_RADIANS = 0.25, math.radians(12)


class Windows(NamedTuple):
    """The point u of a window's unit square is `centers + axes @ (u - 0.5)` in image pixels."""

    centers: Tensor
    """(B, 2)."""
    axes: Tensor
    """(B, 2, 2)."""

    def map_boxes(self, boxes: Tensor) -> Tensor:
        """(B, K, 4) cxcywh in image pixels to cxcywh in the unit square.

        A rotated box becomes the bounding box of its inscribed ellipse, which is exact for quarter
        turns. The bounding box of its corners would overstate an object's size.
        """
        a, b, c, d = self.axes.flatten(1).unbind(1)
        inverse = (torch.stack([d, -b, -c, a], 1) / (a * d - b * c)[:, None]).view(-1, 1, 2, 2)
        centers = (inverse * (boxes[..., :2] - self.centers[:, None])[:, :, None]).sum(-1) + 0.5
        return torch.cat([centers, (inverse * boxes[:, :, None, 2:]).square().sum(-1).sqrt()], -1)


def sample_uniform(low: float | Tensor, high: float | Tensor, like: Tensor) -> Tensor:
    """Random float32 values with the shape and device of `like`."""
    return low + (high - low) * torch.rand_like(like, dtype=torch.float32)


def sample_mask(probability: float | Tensor, like: Tensor) -> Tensor:
    return sample_uniform(0, 1, like) < probability


def orient_randomly(centers: Tensor, spans: Tensor, is_overhead: Tensor) -> Windows:
    """Windows of (B, 2) `spans`, mirrored at random and sometimes rolled by a few degrees.

    Those that are (B,) `is_overhead` take any of the eight orientations; the others rarely do.
    """
    reorients = is_overhead | sample_mask(_REORIENT_PROBABILITY, is_overhead)
    flips = torch.stack([sample_mask(0.5, reorients), reorients & sample_mask(0.5, reorients)], 1)
    roll = sample_uniform(-_MAX_ROLL_RADIANS, _MAX_ROLL_RADIANS, reorients)
    roll = roll * sample_mask(_ROLL_PROBABILITY, reorients)
    rotation = torch.stack([roll.cos(), -roll.sin(), roll.sin(), roll.cos()], 1).view(-1, 2, 2)
    axes = rotation * torch.where(flips, -spans, spans)[:, None]
    transposes = (reorients & sample_mask(0.5, reorients))[:, None, None]
    return Windows(centers, torch.where(transposes, axes.flip(2), axes))


def resample_windows(
    pixels: Tensor, offsets: Tensor, sizes: Tensor, windows: Windows, width: int, height: int
) -> Tensor:
    """(B, height, width, 3) uint8 bilinear crops, gray outside the images.

    Image b is (sizes[b, 1], sizes[b, 0], 3) at `offsets[b]` in the flat uint8 `pixels`.
    """
    steps = torch.stack([windows.axes[..., 0] / width, windows.axes[..., 1] / height], 2)
    origins = windows.centers + (steps - windows.axes).sum(2) / 2 - 0.5  # Between pixel centers.
    transforms = torch.cat([steps, origins[..., None]], 2)
    kernel = warp_with_gather if pixels.is_cuda else warp_with_opencv
    return kernel(pixels, offsets, sizes, transforms, width, height)


def warp_with_gather(
    pixels: Tensor, offsets: Tensor, sizes: Tensor, transforms: Tensor, width: int, height: int
) -> Tensor:
    """The GPU kernel. (B, 2, 3) `transforms` map a crop's pixel indices to its image's."""
    device = pixels.device
    image_width, image_height = sizes[:, None, None, None].unbind(-1)
    columns = torch.arange(width, device=device)[:, None]
    rows = torch.arange(height, device=device)[:, None, None]
    x, y = (
        row[..., 0] * columns + row[..., 1] * rows + row[..., 2]
        for row in transforms[:, :, None, None, None].unbind(1)
    )
    channel_offsets = offsets[:, None, None, None] + torch.arange(3, device=device)
    total = torch.full_like(x, 0.5)
    for row in (y.floor(), y.floor() + 1):
        for column in (x.floor(), x.floor() + 1):
            weight = (1 - (x - column).abs()) * (1 - (y - row).abs())
            inside = (column >= 0) & (column < image_width) & (row >= 0) & (row < image_height)
            index = torch.where(inside, row.long() * image_width + column.long(), 0)
            values = torch.where(inside, pixels[channel_offsets + 3 * index], PADDING_VALUE)
            total = total + weight * values
    return total.to(torch.uint8)


def warp_with_opencv(
    pixels: Tensor, offsets: Tensor, sizes: Tensor, transforms: Tensor, width: int, height: int
) -> Tensor:
    """The CPU kernel, which is tens of times faster there than `warp_with_gather`."""
    crops, buffer = np.empty((len(offsets), height, width, 3), np.uint8), pixels.numpy()
    flags, border = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP, [PADDING_VALUE] * 3
    rows = zip(crops, offsets.tolist(), sizes.tolist(), transforms.numpy(), strict=True)
    for crop, offset, (image_width, image_height), transform in rows:
        image = np.ndarray((image_height, image_width, 3), np.uint8, buffer, offset)
        cv2.warpAffine(image, transform, (width, height), crop, flags, cv2.BORDER_CONSTANT, border)
    return torch.from_numpy(crops)
