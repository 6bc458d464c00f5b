"""The survey network: a dense detector that generates proposals from the downscaled frame."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hrldet_ros.config.choices import Preset
from hrldet_ros.models.backbone import MOBILENET_NAME, create_backbone, create_conv_block
from hrldet_ros.models.planner import Planner, compute_default_outputs

STRIDE = 8
CELLS_PER_PROPOSAL = 3
_MAX_CANDIDATES = 1000
_PRIOR_LOGIT = -4.6  # A score of 0.01, so that background does not dominate the early loss.


class SurveyArchitecture(NamedTuple):
    backbone: str
    pyramid_channels: int
    head_channels: int
    last_kernel_size: int


_SMALL = SurveyArchitecture(MOBILENET_NAME, 48, 64, 1)
SURVEY_ARCHITECTURES: dict[Preset, SurveyArchitecture] = {
    "flight": _SMALL,
    "large": SurveyArchitecture("resnet34.a1_in1k", 128, 128, 3),
    "paper": _SMALL,
}


class Survey(nn.Module):
    """A backbone, a top-down pyramid and one dense head at stride 8."""

    def __init__(self, class_count: int, preset: Preset = "flight", imagenet: bool = False) -> None:
        super().__init__()
        backbone, pyramid, head, kernel_size = SURVEY_ARCHITECTURES[preset]
        self.trunk = create_backbone(backbone, 3, imagenet)
        self.laterals = nn.ModuleList(create_conv_block(c, pyramid) for c in self.trunk.channels)
        self.middle = create_conv_block(pyramid, pyramid, 3)
        blocks = create_conv_block(pyramid, head, 3), create_conv_block(head, head, kernel_size)
        self.head = nn.Sequential(*blocks)
        self.out = nn.Conv2d(head, 4 + class_count, 1)
        nn.init.normal_(self.out.weight, std=0.01)
        initial_bias = torch.tensor([0.0] * 4 + [_PRIOR_LOGIT] * class_count)
        self.out.get_parameter("bias").data.copy_(initial_bias)

    def forward(self, pixels: Tensor) -> Tensor:
        """(B, H, W, 3) uint8, sides a multiple of 32, to (B, 4 + classes, H/8, W/8) box codes and
        class logits."""
        return self.run_head(self.trunk(pixels))

    def run_head(self, maps: list[Tensor]) -> Tensor:
        fine, middle, coarse = (conv(x) for conv, x in zip(self.laterals, maps, strict=True))
        middle = self.middle(middle + F.interpolate(coarse, scale_factor=2.0))
        hidden = self.head(fine + F.interpolate(middle, scale_factor=2.0))
        with torch.autocast("cuda" if hidden.is_cuda else "cpu", enabled=False):  # For the boxes.
            return self.out(hidden.float())


def decode_boxes(codes: Tensor, cells: Tensor) -> Tensor:
    """(..., 4) cxcywh in input pixels, from (..., 4) `codes` and (..., 2) column and row."""
    size = 2 * STRIDE * torch.exp(codes[..., 2:].clamp(-4, 5))
    center = (cells + 0.5) * STRIDE + codes[..., :2] * (STRIDE + size.detach() / 4)
    return torch.cat([center, size], -1)


class SurveyStage(nn.Module):
    """The survey at inference: decodes the highest-scoring cells and runs the planner on them."""

    def __init__(self, survey: Survey, planner: Planner | None, context: nn.Module | None) -> None:
        super().__init__()
        self.survey, self.planner, self.context = survey, planner, context

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        """(B, H, W, 3) uint8 to (B, K, 4) cxcywh in input pixels, (B, K, classes) scores and the
        planner's (B, K, 3), by descending score. A single image may omit the batch axis.

        With `context`, its (B, H/32, W/32, C) output on the coarsest map follows.
        """
        if pixels.ndim == 3:
            return tuple(column[0] for column in self.forward(pixels[None]))
        maps = self.survey.trunk(pixels)
        output = self.survey.run_head(maps).float()
        table = output.flatten(2)
        # Tensor arithmetic, so that an export takes frames of any size.
        count = (torch.as_tensor(table.shape[2]) // CELLS_PER_PROPOSAL).clamp(max=_MAX_CANDIDATES)
        logits, indices = table[:, 4:].amax(1).topk(count)  # type: ignore[arg-type]
        rows = torch.div(indices, output.shape[3], rounding_mode="trunc")
        cells = torch.stack([indices - rows * output.shape[3], rows], -1)
        selected = table.gather(2, indices[:, None].expand(-1, table.shape[1], -1)).transpose(1, 2)
        boxes = decode_boxes(selected[..., :4], cells.to(selected.dtype))
        scores = selected[..., 4:].sigmoid()
        context = [self.context(maps[-1].permute(0, 2, 3, 1).float())] if self.context else []
        if self.planner:
            return boxes, scores, self.planner(boxes[..., 2:], scores), *context
        return boxes, scores, compute_default_outputs(logits.sigmoid()[..., None]), *context
