"""The glimpse network: features of a magnified crop of each proposal, and the class and box heads.

Boxes are cxcywh in glimpse units, where the crop spans 0 to 1.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hrldet_ros.config.choices import Preset
from hrldet_ros.models.backbone import MOBILENET_NAME, create_backbone
from hrldet_ros.models.geometry import apply_offsets, compute_corners, encode_offsets

_DEPTH = 32  # D of Eq. 1.
_SUMMARY_SIZE = 192
_HIDDEN_SIZE = 192
_BACKBONES = {"flight": MOBILENET_NAME, "large": "resnet18.a1_in1k"}


class Observation(NamedTuple):
    """The agent's input for N proposals, before the first action."""

    maps: Tensor
    """(N, ...) the input of `Glimpse.extract_features`."""
    summary: Tensor
    """(N, S) of the whole glimpse, for the heads."""
    features: Tensor
    """(N, F) at the proposals."""
    proposals: Tensor
    """(N, 4)."""
    predicted_boxes: Tensor
    """(N, 4) the box head's prediction from the proposal."""
    confidence: Tensor
    """(N, 1) the highest class score at the proposal."""


def create_projection(in_channels: int, depth: int) -> nn.Sequential:
    """Eq. 1."""
    return nn.Sequential(nn.Conv2d(in_channels, depth, 1), nn.BatchNorm2d(depth), nn.GELU())


class Glimpse(nn.Module):
    """The heads. A subclass implements `forward` and `extract_features`."""

    size: int
    """The length of a vector from `extract_features`."""
    trunk: nn.Module

    def forward(self, pixels: Tensor, proposals: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """(N, side, side, 3) uint8 and (N, 4) to the first three fields of an `Observation`."""
        raise NotImplementedError

    def extract_features(self, maps: Tensor, boxes: Tensor, last: Tensor, moved: Tensor) -> Tensor:
        """(N, size), the visual part of Eq. 3. It equals `last` where (N,) `moved` is false."""
        raise NotImplementedError

    def add_heads(self, class_count: int, summary_size: int) -> None:
        """Call this last: optimizer state in checkpoints depends on the parameter order."""
        input_size = self.size + summary_size + 6
        self.hidden = nn.Sequential(nn.Linear(input_size, _HIDDEN_SIZE), nn.ReLU())
        self.class_head = nn.Linear(_HIDDEN_SIZE, class_count)
        self.box_head = nn.Linear(_HIDDEN_SIZE, 4)
        nn.init.constant_(self.class_head.bias, -3.0)
        nn.init.zeros_(self.box_head.weight)
        nn.init.zeros_(self.box_head.bias)

    def run_heads(
        self, features: Tensor, summary: Tensor, proposals: Tensor, boxes: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Class logits (N, classes) and refined boxes (N, 4), for a search that is at `boxes`."""
        position = 3 * encode_offsets(boxes, proposals), 5 * proposals[:, 2:] - 2.25  # Unit scale.
        hidden = self.hidden(torch.cat([features, summary, *position], 1))
        logits, offsets = self.class_head(hidden), (self.box_head(hidden) / 4).clamp(-2, 2)
        return logits, apply_offsets(proposals, offsets)

    def compute_observation(self, pixels: Tensor, proposals: Tensor) -> Observation:
        maps, summary, features = self(pixels, proposals)
        logits, predicted_boxes = self.run_heads(features, summary, proposals, proposals)
        confidence = logits.amax(1, keepdim=True).sigmoid()
        return Observation(maps, summary, features, proposals, predicted_boxes, confidence)


class BoxPool(nn.Module):
    """Eq. 3's average pooling, over a box: each cell is weighted by its overlap with the box."""

    edges: Tensor

    def __init__(self, glimpse_side: int) -> None:
        super().__init__()
        self.register_buffer("edges", torch.linspace(0, 1, glimpse_side // 8 + 1), persistent=False)

    def forward(self, maps: Tensor, boxes: Tensor) -> Tensor:
        """(N, cells, C) and (N, 4) to (N, C). What lies outside the glimpse counts as zero."""
        low, high = compute_corners(boxes)
        overlap = torch.minimum(high[..., None], self.edges[1:])
        overlap = (overlap - torch.maximum(low[..., None], self.edges[:-1])).relu()
        x_weights, y_weights = (overlap / boxes[:, 2:, None]).split(1, 1)
        weights = (y_weights.transpose(1, 2) * x_weights).flatten(1)
        return (weights[:, None] @ maps).flatten(1).float()


class FlightGlimpse(Glimpse):
    """The backbone runs once for each proposal. A box's features are pooled from its maps."""

    size = 2 * _DEPTH

    def __init__(self, class_count: int, side: int, preset: Preset, imagenet: bool = False) -> None:
        super().__init__()
        backbone = create_backbone(_BACKBONES[preset], 2, imagenet)
        self.trunk, channels = backbone, backbone.channels
        self.projections = nn.ModuleList(create_projection(count, _DEPTH) for count in channels)
        self.summary = nn.Sequential(
            nn.Flatten(),
            nn.Dropout(0.1),
            nn.Linear(channels[1] * (side // 16) ** 2, _SUMMARY_SIZE, bias=False),
            nn.BatchNorm1d(_SUMMARY_SIZE),
            nn.ReLU(),
        )
        self.pool = BoxPool(side)
        self.add_heads(class_count, _SUMMARY_SIZE)

    def forward(self, pixels: Tensor, proposals: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The maps are (N, cells, size): strides 8 and 16, both on the finer one's grid."""
        levels = self.trunk(pixels)
        fine, coarse = (project(x) for project, x in zip(self.projections, levels, strict=True))
        maps = torch.cat([fine, F.interpolate(coarse, scale_factor=2.0)], 1)
        maps = maps.flatten(2).transpose(1, 2).float()
        return maps, self.summary(levels[1].float()).float(), self.pool(maps, proposals)

    def extract_features(self, maps: Tensor, boxes: Tensor, last: Tensor, moved: Tensor) -> Tensor:
        return self.pool(maps, boxes)  # For all boxes, so that shapes are static.
