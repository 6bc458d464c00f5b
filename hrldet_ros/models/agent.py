"""The box-search agent: its state, its dueling Q-network and its search loop."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hrldet_ros.config.model_directory import ModelSpec
from hrldet_ros.models.actions import BoxActions, compute_action_mask
from hrldet_ros.models.encoders import START_ACTION, IdentityEncoder, OdeEncoder, StudentEncoder
from hrldet_ros.models.geometry import encode_offsets
from hrldet_ros.models.glimpse import Glimpse, Observation
from hrldet_ros.structures.trace import ACTIONS, TRIGGER

MASKED_Q_VALUE = -1e4
"""The Q-value of a masked action. It is representable in FP16."""
_POSITION_SIZE = 16
_HISTORY_SIZE = 32
_PRESET_SETTINGS = {"flight": (64, 128, 1e-3), "large": (64, 128, 1e-3), "paper": (256, 512, 1e-5)}
"""Hidden units of a head and of the encoder, and the ODE solver's tolerance."""


class Trajectories(NamedTuple):
    """N searches of T steps. A terminated search is padded with triggers, which move nothing."""

    paths: Tensor
    """(N, T + 1, 4)."""
    actions: Tensor
    """(N, T)."""
    features: Tensor
    """(N, T + 1, F) at each box of the path."""
    action_mask: Tensor
    """(N, T, 10)."""
    predicted_boxes: Tensor
    """(N, 4), as in the `Observation`."""
    confidence: Tensor
    """(N, 1), as in the `Observation`."""


def _create_head(size: int, hidden: int, output_size: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(size, hidden), nn.ReLU(), nn.Linear(hidden, output_size))


class LyapunovHead(nn.Module):
    """Estimates Eq. 13 without the label. A search stops early if that is below `threshold`."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.net = _create_head(size, 64, 1)
        self.threshold = nn.Parameter(torch.zeros(1))

    def forward(self, evolved: Tensor) -> Tensor:
        """(N, size) to (N,)."""
        return F.softplus(self.net(evolved)[:, 0] - 2)  # Initially near a typical proposal's value.


class Agent(nn.Module):
    """`teacher` and `student` are two encoders for one Q-network. The caller selects one."""

    def __init__(self, feature_size: int, spec: ModelSpec) -> None:
        super().__init__()
        self.max_steps, self.masking = spec.max_steps, spec.masking
        self.state_size = size = feature_size + _POSITION_SIZE + _HISTORY_SIZE
        head_size, field_size, tolerance = _PRESET_SETTINGS[spec.preset]
        self.moves = BoxActions()
        self.position = nn.Linear(10, _POSITION_SIZE)
        self.action = nn.Embedding(len(ACTIONS), 8)
        self.history = nn.GRUCell(8, _HISTORY_SIZE)
        has_ode = spec.encoder == "ode"
        self.teacher = OdeEncoder(size, field_size, tolerance) if has_ode else IdentityEncoder()
        self.student = StudentEncoder(size, field_size) if has_ode else IdentityEncoder()
        self.value = _create_head(size, head_size, 1)
        self.advantage = _create_head(size, head_size, len(ACTIONS))
        self.lyapunov = LyapunovHead(size) if spec.early_stop else None

    def _embed_position(
        self, boxes: Tensor, proposals: Tensor, predicted: Tensor, confidence: Tensor, step: Tensor
    ) -> Tensor:
        """e_pos of Eq. 3. It includes the step, since a state's value depends on the steps left."""
        offsets = 5 * encode_offsets(boxes, proposals), 10 * encode_offsets(predicted, boxes)
        scalars = 4 * confidence - 2, 4 * step / self.max_steps - 2
        return self.position(torch.cat([*offsets, *scalars], -1))

    def rebuild_encoder_inputs(self, trajectories: Trajectories) -> tuple[Tensor, Tensor]:
        """The states (N, T, size) and the previous actions (N, T) at every step."""
        paths, actions, features, _, predicted, confidence = trajectories
        histories = [features.new_zeros(len(actions), _HISTORY_SIZE)]
        for embedded in self.action(actions[:, :-1]).unbind(1):
            histories.append(self.history(embedded, histories[-1]))
        steps = torch.arange(actions.shape[1], device=actions.device)[:, None]
        scalars = torch.broadcast_tensors(confidence[:, None], steps)
        position = self._embed_position(paths[:, :-1], paths[:, :1], predicted[:, None], *scalars)
        previous = torch.cat([torch.full_like(actions[:, :1], START_ACTION), actions[:, :-1]], 1)
        return torch.cat([features[:, :-1], position, torch.stack(histories, 1)], 2), previous

    def compute_q_values(self, evolved: Tensor, action_mask: Tensor) -> Tensor:
        """Eq. 10: (N, 10) from the encoder's output."""
        advantage = self.advantage(evolved)
        mean = (advantage * action_mask).sum(1, keepdim=True) / action_mask.sum(1, keepdim=True)
        return torch.where(action_mask, self.value(evolved) + advantage - mean, MASKED_Q_VALUE)

    def run_search(
        self, glimpse: Glimpse, observation: Observation, encoder: nn.Module, epsilon: float = 0.0
    ) -> Trajectories:
        """Search from all proposals as one batch, with an epsilon-greedy policy."""
        maps, _, initial_features, proposals, predicted, confidence = observation
        path, features, actions, masks = [proposals], [initial_features], [], []
        history = confidence.new_zeros(1, _HISTORY_SIZE).expand(proposals.shape[0], -1)
        previous = torch.full_like(confidence[:, 0], START_ACTION, dtype=torch.long)
        mask = (confidence >= 0).expand(-1, len(ACTIONS))
        for step in range(self.max_steps):
            if self.masking:
                next_boxes = self.moves.apply_all(path[-1], predicted)
                mask = compute_action_mask(next_boxes, path, self.max_steps)
            if not _have_all_terminated(previous):
                steps = torch.full_like(confidence, step)
                position = self._embed_position(path[-1], proposals, predicted, confidence, steps)
                state = torch.cat([features[-1], position, history], 1)  # Eq. 3
                action = self._select_actions(encoder(state, previous), mask, epsilon)
                previous = torch.where(previous == TRIGGER, previous, action)
                history = self.history(self.action(previous), history)
            path.append(self.moves(path[-1], previous, predicted))
            has_moved = previous != TRIGGER
            features.append(glimpse.extract_features(maps, path[-1], features[-1], has_moved))
            actions.append(previous)
            masks.append(mask)
        columns = [torch.stack(column, 1) for column in (path, actions, features, masks)]
        return Trajectories._make([*columns, predicted, confidence])

    def _select_actions(self, evolved: Tensor, mask: Tensor, epsilon: float) -> Tensor:
        advantage = self.advantage(evolved)  # The state value does not affect the argmax.
        masked = torch.where(mask, advantage, MASKED_Q_VALUE) if self.masking else advantage
        action = masked.argmax(1)
        if self.lyapunov:
            action = torch.where(self.lyapunov(evolved) < self.lyapunov.threshold, TRIGGER, action)
        if epsilon:
            explores = torch.rand_like(evolved[:, 0]) < epsilon
            action = torch.where(explores, torch.multinomial(mask.float(), 1)[:, 0], action)
        return action


def _have_all_terminated(previous: Tensor) -> bool:
    """False on a GPU, where the check would synchronize, and in a trace, which cannot branch."""
    return previous.is_cpu and not torch.jit.is_tracing() and bool((previous == TRIGGER).all())
