"""Random color transforms of training images: a channel matrix, then a lookup table."""

import itertools

import cv2
import numpy as np
import torch
from torch import Tensor

from hrldet_ros.ops.image_transforms import PADDING_VALUE
from hrldet_ros.ops.palettes import create_palettes
from hrldet_ros.training.data.windows import sample_mask, sample_uniform

_LUMA = (0.114, 0.587, 0.299)
_GRAY_PROBABILITY, _PERMUTATION_PROBABILITY, _PALETTE_PROBABILITY = 0.06, 0.1, 0.3


class ColorSampler:
    """Varies saturation, channel order, white balance, gain, gamma and black level.

    With `thermal`, half of the images are inverted and some are shown in a false-color palette.
    """

    def __init__(self, thermal: bool, device: torch.device) -> None:
        self._thermal, self._levels = thermal, torch.arange(256.0, device=device)[:, None]
        self._luma = torch.tensor(_LUMA, device=device)
        orders = torch.tensor([*itertools.permutations(range(3))])  # The first is the identity.
        self._permutations = torch.eye(3)[orders].to(device)
        self._palettes = torch.from_numpy(np.stack([*create_palettes().values()])).to(device)

    def sample_transforms(self, count: int) -> tuple[Tensor, Tensor]:
        """(count, 3, 3) matrices and (count, 256, 3) uint8 tables, for `apply_colors`."""
        like = self._luma.new_empty(count, 1, 1)
        uses_palette = sample_mask(_PALETTE_PROBABILITY * self._thermal, like)
        is_gray = uses_palette | sample_mask(_GRAY_PROBABILITY, like)
        saturation = sample_uniform(0.5, 1.5, like) * ~is_gray
        # A vehicle's paint says little about its class.
        order = sample_uniform(0, 6, like).long() * sample_mask(_PERMUTATION_PROBABILITY, like)
        matrices = self._permutations[order.flatten().clamp(max=5)]
        matrices = saturation * matrices + (1 - saturation) * self._luma

        inverts = sample_mask(0.5 * self._thermal, like)
        levels = torch.where(inverts, 255 - self._levels, self._levels)
        levels = 255 * (levels / 255) ** sample_uniform(-0.2, 0.2, like).exp()
        gain = sample_uniform(-0.45, 0.3, like).exp()
        bias = PADDING_VALUE * (1 - gain) * sample_uniform(0, 1, like)
        bias += sample_uniform(-15, 15, like)
        balance = 1 + sample_uniform(-0.07, 0.07, like.expand(-1, 1, 3)) * ~uses_palette
        tables = (levels * gain * balance + bias).round().clamp(0, 255)
        if self._thermal:
            index = torch.randint_like(like, len(self._palettes), dtype=torch.long).flatten()
            false_colors = self._palettes[index].gather(1, tables.long())
            tables = torch.where(uses_palette, false_colors, tables)
        return matrices, tables.to(torch.uint8)

    def recolor_images(self, images: Tensor) -> Tensor:
        return apply_colors(images, *self.sample_transforms(len(images)))


def apply_colors(images: Tensor, matrices: Tensor, tables: Tensor) -> Tensor:
    """(B, H, W, 3) uint8 `images` after each one's transform."""
    kernel = recolor_with_gather if images.is_cuda else recolor_with_opencv
    return kernel(images, matrices, tables)


def recolor_with_gather(images: Tensor, matrices: Tensor, tables: Tensor) -> Tensor:
    """The GPU kernel."""
    pixels = images.flatten(1, 2)
    blue, green, red = (pixels[..., i, None] * matrices[:, None, :, i] for i in range(3))
    return tables.gather(1, (blue + green + red).round().clamp(0, 255).long()).view_as(images)


def recolor_with_opencv(images: Tensor, matrices: Tensor, tables: Tensor) -> Tensor:
    """The CPU kernel."""
    rows = zip(images.numpy(), matrices.numpy(), tables[:, None].numpy(), strict=True)
    results = [cv2.LUT(cv2.transform(image, matrix), table) for image, matrix, table in rows]
    return torch.from_numpy(np.stack(results))
