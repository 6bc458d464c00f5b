"""The ten box actions (Eq. 12) and the action mask (Eq. 23)."""

import math

import torch
from torch import Tensor, nn

from hrldet_ros.models.geometry import apply_offsets, compute_paired_iou, encode_offsets
from hrldet_ros.structures.trace import ACTIONS, CENTER, TRIGGER

SHIFT_FRACTION = 0.15
"""The paper's alpha."""
SCALE_FRACTION = 0.10
"""The paper's beta."""
_MASK_STAGE_COUNT, _REVISIT_IOU, _EXEMPT_BOX_COUNT = 3, 0.7, 2
_GROW, _SHRINK = math.log(1 + SCALE_FRACTION), math.log(1 - SCALE_FRACTION)
_OFFSETS = {
    "left": (-SHIFT_FRACTION, 0, 0, 0),
    "right": (SHIFT_FRACTION, 0, 0, 0),
    "up": (0, -SHIFT_FRACTION, 0, 0),
    "down": (0, SHIFT_FRACTION, 0, 0),
    "scale_up": (0, 0, _GROW, _GROW),
    "scale_down": (0, 0, _SHRINK, _SHRINK),
    "wider": (0, 0, _GROW, 0),
    "taller": (0, 0, 0, _GROW),
    "center": (0, 0, 0, 0),
    "trigger": (0, 0, 0, 0),
}


class BoxActions(nn.Module):
    fixed: Tensor
    guided: Tensor

    def __init__(self) -> None:
        super().__init__()
        guided = torch.zeros(len(ACTIONS), 4)
        guided[CENTER, :2] = 1
        self.register_buffer("fixed", torch.tensor([_OFFSETS[a] for a in ACTIONS]), False)
        self.register_buffer("guided", guided, False)

    def forward(self, boxes: Tensor, actions: Tensor, predicted_boxes: Tensor) -> Tensor:
        """The (N, 4) boxes after (N,) `actions`. `center` moves to `predicted_boxes`' centers."""
        fixed, guided = self.fixed[actions], self.guided[actions]
        return apply_offsets(boxes, fixed + guided * encode_offsets(predicted_boxes, boxes))

    def apply_all(self, boxes: Tensor, predicted_boxes: Tensor) -> Tensor:
        """(N, 10, 4) each box after each action."""
        offsets = self.fixed + self.guided * encode_offsets(predicted_boxes, boxes)[:, None]
        return apply_offsets(boxes[:, None], offsets)


def compute_action_mask(next_boxes: Tensor, path: list[Tensor], max_steps: int) -> Tensor:
    """Eq. 23: (N, 10) false for the moves that revisit a box of an earlier stage of the search.

    `next_boxes` is from `BoxActions.apply_all`, and `path` holds the (N, 4) boxes so far. The last
    `_EXEMPT_BOX_COUNT` are exempt, since no single move takes the IoU with them below the limit.
    """
    step, stage_length = len(path) - 1, math.ceil(max_steps / _MASK_STAGE_COUNT)
    visited = path[: max(0, min(step - step % stage_length, len(path) - _EXEMPT_BOX_COUNT))]
    if not visited:
        return next_boxes[..., 2] > 0
    iou = compute_paired_iou(next_boxes[:, :, None], torch.stack(visited, 1)[:, None]).amax(2)
    return (iou < _REVISIT_IOU) | (torch.arange(len(ACTIONS), device=iou.device) == TRIGGER)
