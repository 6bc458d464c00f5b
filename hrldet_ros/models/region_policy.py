"""The networks of the region search: the context head and the dueling Q-network."""

import torch
from torch import Tensor, nn

from hrldet_ros.models.encoders import OdeEncoder, StudentEncoder
from hrldet_ros.structures.region_state import CONTEXT_SIZE, STATE_SIZE

_HIDDEN_SIZE = 64
_ODE_TOLERANCE = 1e-2
_PRIOR_LOG_COUNT = -3.0
_MAX_LOG_VALUE = 7.0


class ContextHead(nn.Module):
    """Predicts how many objects of each size lie in a cell of the backbone's coarsest map. Objects
    too small to detect are inferred from their surroundings, such as roads and yards."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.hidden = nn.Sequential(nn.Linear(channels, _HIDDEN_SIZE), nn.ReLU())
        self.out = nn.Linear(_HIDDEN_SIZE, CONTEXT_SIZE)
        nn.init.normal_(self.out.weight, std=0.01)
        nn.init.constant_(self.out.bias, _PRIOR_LOG_COUNT)

    def forward(self, features: Tensor) -> Tensor:
        """(..., channels) to (..., CONTEXT_SIZE) expected counts."""
        return self.out(self.hidden(features)).clamp(max=_MAX_LOG_VALUE).exp()


class RegionPolicy(nn.Module):
    """As in the box agent, an ODE `teacher` or its `student` encodes the Q-network's input."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Sequential(nn.Linear(STATE_SIZE, _HIDDEN_SIZE), nn.ReLU())
        self.teacher = OdeEncoder(_HIDDEN_SIZE, _HIDDEN_SIZE, _ODE_TOLERANCE)
        self.student = StudentEncoder(_HIDDEN_SIZE, 2 * _HIDDEN_SIZE)
        self.value, self.advantage = nn.Linear(_HIDDEN_SIZE, 1), nn.Linear(_HIDDEN_SIZE, 3)

    def embed_states(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """An encoder's inputs. The previous action is 0 after the survey, and 1 after a descent."""
        return self.embedding(states), states[:, -1].long()

    def compute_q_values(self, encoded: Tensor) -> Tensor:
        """(N, 3) by Eq. 10, through sinh, since a coarse region can be worth hundreds of boxes."""
        advantages = self.advantage(encoded)
        values = self.value(encoded) + advantages - advantages.mean(1, keepdim=True)
        values = values.clamp(-_MAX_LOG_VALUE, _MAX_LOG_VALUE)
        return (torch.exp(values) - torch.exp(-values)) / 2

    def forward(self, states: Tensor) -> tuple[Tensor]:
        """The stage that runs in flight: (N, STATE_SIZE) to the student's (N, 3) Q-values."""
        return (self.compute_q_values(self.student(*self.embed_states(states))),)


class RegionNetworks(nn.Module):
    """`channels` is that of the survey backbone's coarsest map."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.context, self.policy = ContextHead(channels), RegionPolicy()
