"""The paper's feature extractor: ResNet-34 on a new 224x224 crop for every visited box."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hrldet_ros.models.backbone import normalize_pixels
from hrldet_ros.models.glimpse import Glimpse, create_projection

BACKBONE_NAME = "resnet34.a1_in1k"
CROP_SIDE = 224
_DEPTH = 256  # D of Eq. 1.
_CHUNK_SIZE = 16  # Crops in one pass, which bounds the memory.


class PaperGlimpse(Glimpse):
    """Its maps are the glimpse's pixels, and its summary is the proposal's features."""

    size = 4 * _DEPTH

    def __init__(self, class_count: int, imagenet: bool = False) -> None:
        super().__init__()
        backbone = timm.create_model(
            BACKBONE_NAME, pretrained=imagenet, features_only=True, out_indices=(1, 2, 3, 4)
        )
        for layer in (backbone.conv1, backbone.bn1, backbone.layer1):
            layer.requires_grad_(False)
        self.trunk = backbone
        channels = backbone.feature_info.channels()
        self.projections = nn.ModuleList(create_projection(count, _DEPTH) for count in channels)
        self.add_heads(class_count, self.size)
        self.precision: Callable[[], AbstractContextManager[object]] = nullcontext
        """Training sets an autocast context for the crops only, since the ODE needs float32."""

    def train(self, mode: bool = True) -> "PaperGlimpse":
        super().train(mode)
        self.trunk.eval()  # One image's proposals are too few for batch norm statistics.
        return self

    def forward(self, pixels: Tensor, proposals: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        features = self._encode_boxes(pixels, proposals)
        return pixels, features, features

    def extract_features(self, maps: Tensor, boxes: Tensor, last: Tensor, moved: Tensor) -> Tensor:
        if not moved.any():
            return last
        return last.index_put((moved,), self._encode_boxes(maps[moved], boxes[moved]))

    def _encode_boxes(self, pixels: Tensor, boxes: Tensor) -> Tensor:
        parts = []
        for chunk in zip(pixels.split(_CHUNK_SIZE), boxes.split(_CHUNK_SIZE), strict=True):
            with self.precision():
                levels = zip(self.projections, self.trunk(crop_boxes(*chunk)), strict=True)
                parts.append(torch.cat([project(x).mean((2, 3)) for project, x in levels], 1))
        return torch.cat(parts).float()


def crop_boxes(pixels: Tensor, boxes: Tensor) -> Tensor:
    """Each (N, 4) box of its (N, S, S, 3) BGR glimpse as (N, 3, 224, 224) normalized RGB."""
    transforms = torch.cat([boxes[:, 2:].diag_embed(), 2 * boxes[:, :2, None] - 1], 2)
    with torch.autocast(pixels.device.type, enabled=False):
        grid = F.affine_grid(transforms, [len(boxes), 3, CROP_SIDE, CROP_SIDE], align_corners=False)
        return F.grid_sample(normalize_pixels(pixels), grid, align_corners=False).flip(1)
