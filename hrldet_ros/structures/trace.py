"""The box search's actions, and the record of one frame's search."""

from dataclasses import dataclass

import numpy as np

from hrldet_ros.common.arrays import Array

ACTIONS = (
    "left", "right", "up", "down", "scale_up",
    "scale_down", "wider", "taller", "center", "trigger",
)  # fmt: skip
"""Eq. 12."""
CENTER, TRIGGER = ACTIONS.index("center"), ACTIONS.index("trigger")
PROPOSAL_MATCH_IOU = 0.3
"""A proposal matches the label with the highest IoU, if that is at least this."""


@dataclass(frozen=True, eq=False)
class SearchTrace:
    paths: Array
    """(S, T + 1, 4) xyxy, frame pixels: each proposal, then its box after each step."""
    actions: Array
    """(S, T) indices into `ACTIONS`. A search that has ended repeats the trigger."""

    @property
    def triggered(self) -> Array:
        """(S,) whether the agent chose the trigger before `max_steps`."""
        return np.asarray((self.actions == TRIGGER).any(1))

    @property
    def steps(self) -> Array:
        """(S,) actions taken, the trigger included."""
        return np.asarray((self.actions != TRIGGER).sum(1) + self.triggered)

    @property
    def histogram(self) -> Array:
        """(10,) how often each action was taken."""
        counts = np.bincount(self.actions.ravel(), minlength=len(ACTIONS))
        counts[TRIGGER] = self.triggered.sum()
        return counts
