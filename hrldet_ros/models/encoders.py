"""State encoders: the Neural ODE, and the student that approximates it at a fixed cost.

Each maps a state (N, size) and the previous action (N,) to the evolved state (N, size).
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torchdiffeq import odeint, odeint_adjoint

from hrldet_ros.structures.trace import ACTIONS

START_ACTION = len(ACTIONS)
"""The previous action at the first step."""


class _VectorField(nn.Module):
    """One hidden layer over the state and the previous action."""

    def __init__(self, size: int, hidden: int) -> None:
        super().__init__()
        self.state = nn.Linear(size, hidden)
        self.action = nn.Embedding(START_ACTION + 1, hidden)
        self.out = nn.Linear(hidden, size)
        nn.init.normal_(self.action.weight, std=0.1)


class OdeEncoder(_VectorField):
    """Eq. 2 over the horizon [0, 1], solved by dopri5."""

    def __init__(self, size: int, hidden: int, tolerance: float) -> None:
        super().__init__(size, hidden)
        self.time = nn.Parameter(torch.zeros(hidden))
        self.tolerance = tolerance

    def compute_drift(self, time: Tensor, state: Tensor, previous: Tensor) -> Tensor:
        """f of Eq. 2. The tanh bounds it and keeps it Lipschitz."""
        return self.out(torch.tanh(self.state(state) + self.action(previous) + time * self.time))

    def forward(
        self, state: Tensor, previous: Tensor, span: Sequence[float] = (0, 1), adjoint: bool = True
    ) -> Tensor:
        """With `adjoint`, gradients follow Eq. 7-8; without, they are backpropagated directly."""
        options = {"first_step": float(span[1] - span[0])}  # Reduced if it misses the tolerance.
        solve = odeint
        if adjoint:
            backward = options | {"norm": "seminorm"}  # The parameters' error sets no step size.
            parameters = tuple(self.parameters())
            solve = partial(odeint_adjoint, adjoint_params=parameters, adjoint_options=backward)
        drift, times = partial(self.compute_drift, previous=previous), state.new_tensor(span)
        tolerances = {"rtol": self.tolerance, "atol": self.tolerance}
        return solve(drift, state, times, method="dopri5", options=options, **tolerances)[1]


class StudentEncoder(_VectorField):
    """One residual step, trained to match the ODE's final state."""

    def forward(self, state: Tensor, previous: Tensor) -> Tensor:
        return state + self.out(torch.tanh(self.state(state) + self.action(previous)))


class IdentityEncoder(nn.Module):
    """For a model without the `ode` part."""

    def forward(self, state: Tensor, previous: Tensor) -> Tensor:
        return state
