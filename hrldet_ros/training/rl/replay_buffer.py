"""Prioritized experience replay (Eq. 26) over whole searches.

A state is rebuilt from its search when it is sampled, because the GRU and the position embedding
that compute it are also being trained.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

_ALPHA, _EPSILON = 0.6, 1e-6


class PrioritizedReplayBuffer:
    """A ring buffer of `capacity` searches, one in each row, with a priority for each step."""

    def __init__(self, capacity: int, max_steps: int, device: torch.device) -> None:
        self._priorities = torch.zeros(capacity, max_steps, device=device)
        self._columns: list[Tensor] = []
        self._added_count, self.step_count = 0, 0  # Both include the overwritten rows.

    def __len__(self) -> int:
        return min(self._added_count, len(self._priorities))

    def add_trajectories(self, columns: Sequence[Tensor], is_taken: Tensor) -> None:
        """`is_taken` (N, T) is false for padding. Other steps get the current maximum priority."""
        capacity = len(self._priorities)
        if not self._columns:
            self._columns = [column.new_empty(capacity, *column.shape[1:]) for column in columns]
        rows = (self._added_count + torch.arange(len(is_taken), device=is_taken.device)) % capacity
        for buffer, column in zip(self._columns, columns, strict=True):
            buffer[rows] = column
        self._priorities[rows] = is_taken * (self._priorities.max() if self._added_count else 1.0)
        self._added_count += len(is_taken)
        self.step_count += int(is_taken.sum())

    def sample_steps(self, count: int, beta: float) -> tuple[list[Tensor], Tensor, Tensor]:
        """The sampled steps' searches, (count, 2) row and step indices, and importance weights."""
        priorities = self._priorities[: len(self)].flatten()
        flat_indices = torch.multinomial(priorities, count, replacement=True)
        weights = priorities[flat_indices] ** -beta  # Normalization cancels Eq. 26's N and sum.
        max_steps = self._priorities.shape[1]
        indices = torch.stack([flat_indices // max_steps, flat_indices % max_steps], 1)
        return [c[indices[:, 0]] for c in self._columns], indices, weights / weights.mean()

    def update_priorities(self, indices: Tensor, errors: Tensor) -> None:
        self._priorities[indices[:, 0], indices[:, 1]] = (errors.abs() + _EPSILON) ** _ALPHA
