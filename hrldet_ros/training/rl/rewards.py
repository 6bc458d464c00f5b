"""The rewards of a search (Eq. 13, 16 and 17). Boxes are cxcywh in glimpse units."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from hrldet_ros.models.agent import Trajectories
from hrldet_ros.models.geometry import compute_paired_iou
from hrldet_ros.structures.trace import ACTIONS, TRIGGER
from hrldet_ros.training.engine.method import AgentMethod


@dataclass(frozen=True)
class Reward:
    kind: Literal["smooth", "paper"] = "smooth"
    """`smooth`: the IoU gain minus `step_cost` for a move, and `omega` times the IoU at the end.
    `paper`: Eq. 17, where small gains outweigh one equal loss, so a cycle has a positive return."""
    dense: bool = True
    """If false, only the terminal step has a reward."""
    step_cost: float = 0.05
    shaping: bool = True
    gamma: float = 0.99
    omega: float = 3.0
    success_iou: float = 0.5
    eta: float = 0.5
    linear_weight: float = 0.1
    """Eq. 17's lambda."""
    mu: float = 0.3
    nu: float = 0.2

    @classmethod
    def from_method(cls, method: AgentMethod) -> "Reward":
        kind: Literal["smooth", "paper"] = "paper" if "paper-reward" in method else "smooth"
        return cls(kind, dense="step-reward" in method, shaping="shaping" in method)

    def compute_lyapunov(self, boxes: Tensor, labels: Tensor) -> Tensor:
        """Eq. 13."""
        distance = (boxes[..., :2] - labels[..., :2]).square().sum(-1)
        ratio = torch.log(boxes[..., 2:].prod(-1) / labels[..., 2:].prod(-1))
        iou = compute_paired_iou(boxes, labels)
        return (1 - iou) ** 2 + self.mu * distance + self.nu * ratio**2

    def __call__(self, trajectories: Trajectories, labels: Tensor, matched: Tensor) -> Tensor:
        """(N, T) for (N, 4) `labels`. Where (N,) `matched` is false, only the step cost applies."""
        paths, actions, _, action_mask, *_ = trajectories
        return self._compute_rewards(paths, actions, action_mask, labels, matched)

    def _compute_rewards(
        self, paths: Tensor, actions: Tensor, action_mask: Tensor, labels: Tensor, matched: Tensor
    ) -> Tensor:
        labels, matched = labels[:, None], matched[:, None]
        iou = compute_paired_iou(paths, labels)
        terminal, gain = self.omega * iou * matched, iou.diff() * matched
        is_trigger, is_terminal = actions == TRIGGER, actions == TRIGGER
        is_terminal[:, -1] = True
        if self.kind == "paper":
            terminal = torch.where((iou < self.success_iou) & matched, -self.omega, terminal)
            move_rewards = gain.sign() * gain.abs() ** self.eta + self.linear_weight * gain
            is_chosen = is_trigger & (action_mask.sum(2) > 1)  # A forced trigger is a timeout.
            rewards = torch.where(is_chosen, terminal[:, 1:], move_rewards * self.dense)
        else:  # A timeout is rewarded like a trigger.
            move_rewards = (gain - self.step_cost) * ~is_trigger
            rewards = move_rewards * self.dense + terminal[:, 1:] * is_terminal
        if self.shaping:  # Eq. 16. The terminal reward in the potential credits each move at once.
            lyapunov = self.compute_lyapunov(paths, labels) * matched
            potential = terminal * (self.kind == "smooth") - lyapunov
            rewards = rewards + self.gamma * potential[:, 1:] * ~is_terminal - potential[:, :-1]
        return rewards * is_taken(actions)

    def compute_trigger_reward(self, boxes: Tensor, labels: Tensor, matched: Tensor) -> Tensor:
        """(N,) the reward of a trigger at (N, 4) `boxes`."""
        actions = torch.full((len(boxes), 1), TRIGGER, device=boxes.device)
        mask = torch.ones(len(boxes), 1, len(ACTIONS), dtype=torch.bool, device=boxes.device)
        paths = torch.stack([boxes, boxes], 1)
        return self._compute_rewards(paths, actions, mask, labels, matched)[:, 0]


def is_taken(actions: Tensor) -> Tensor:
    """(N, T) false for the triggers that pad a terminated search."""
    return (actions == TRIGGER).cumsum(1) <= 1
