"""The upper-level policy: the expected gain from a zoom or a glimpse of each proposal."""

import torch
from torch import Tensor, nn

_HIDDEN_SIZE = 32
_DEFAULT_SCORE_FACTOR = 0.6


def compute_default_outputs(top_score: Tensor) -> Tensor:
    """(..., 3) as from `Planner.forward`, for a model without a planner. `top_score`: (..., 1)."""
    gains = 0.1 * top_score, 0.2 * top_score
    return torch.cat([*gains, torch.full_like(top_score, _DEFAULT_SCORE_FACTOR)], -1)


class Planner(nn.Module):
    """Before training, it returns `compute_default_outputs`."""

    def __init__(self, class_count: int) -> None:
        super().__init__()
        self.hidden = nn.Sequential(nn.Linear(4 + class_count, _HIDDEN_SIZE), nn.ReLU())
        self.out = nn.Linear(_HIDDEN_SIZE, 3)
        nn.init.zeros_(self.out.weight)
        nn.init.zeros_(self.out.bias)

    def forward(self, sizes: Tensor, scores: Tensor) -> Tensor:
        """From (..., 2) in the network's input pixels and (..., classes), to (..., 3): the gain
        from a zoom, the gain from a glimpse, and the factor on the scores if it gets no glimpse."""
        top_score = scores.amax(-1, keepdim=True).clamp(min=1e-4)
        logs = torch.cat([sizes / 16, 5 * top_score], -1).log()
        factors = self.out(self.hidden(torch.cat([logs, 3 * top_score, scores / top_score], -1)))
        return compute_default_outputs(top_score) * factors.clamp(max=6).exp()
