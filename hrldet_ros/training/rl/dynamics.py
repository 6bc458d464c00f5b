"""The state in continuous time: the neural SDE, and the HJB and Lyapunov conditions along it."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn

from hrldet_ros.models.encoders import OdeEncoder
from hrldet_ros.structures.trace import ACTIONS, TRIGGER

TIMES = (0.0, 0.5, 1.0)
_MAX_DIFFUSION = 0.1
_CONTRACTION, _SLACK = 0.1, 0.02  # c and d of Eq. 14, which the paper leaves open.
_SHARPNESS = 50.0  # Of the sigmoid that makes the early stop's threshold differentiable.


class Diffusion(nn.Module):
    """The diagonal of Eq. 4's Sigma."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(size, 32), nn.Tanh(), nn.Linear(32, size))

    def forward(self, state: Tensor) -> Tensor:
        return _MAX_DIFFUSION * self.net(state).sigmoid()


class TimeValueOffset(nn.Module):
    """How V(s, tau) differs from the value head's V(s). At tau = 1 it is 0, so Eq. 5's terminal
    condition holds by construction. It is smooth, as the Hessian needs."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(size + 1, 64), nn.Tanh(), nn.Linear(64, 1))

    def forward(self, state: Tensor, time: Tensor) -> Tensor:
        return (1 - time) * self.net(torch.cat([state, time], 1))


def solve_trajectory(
    encoder: OdeEncoder, state: Tensor, previous: Tensor, diffusion: Diffusion | None, adjoint: bool
) -> Tensor:
    """(len(TIMES), N, size). With a `diffusion` it samples Eq. 4 by splitting: in each interval,
    one Euler-Maruyama step of the noise and then the ODE, so the adjoint method still applies."""
    states = [state]
    for start, end in pairwise(TIMES):
        if diffusion:
            state = state + diffusion(state) * (end - start) ** 0.5 * torch.randn_like(state)
        states.append(state := encoder(state, previous, (start, end), adjoint))
    return torch.stack(states)


def compute_hjb_residual(
    value: Callable[[Tensor, Tensor], Tensor],
    encoder: OdeEncoder,
    states: Tensor,
    times: Tensor,
    rewards: Tensor,
    diffusion: Tensor | None,
) -> Tensor:
    """(M,) the term inside Eq. 6's norm, at (M, size) states and (M, 1) times."""
    states, times = states.detach().requires_grad_(), times.detach().requires_grad_()
    total = value(states, times).sum()
    gradient, time_derivative = torch.autograd.grad(total, (states, times), create_graph=True)
    actions = torch.arange(len(ACTIONS), device=states.device)
    drifts = encoder.compute_drift(times[:, None], states[:, None], actions)  # (M, 10, size)
    residual = time_derivative[:, 0] + rewards + (drifts @ gradient[..., None]).amax((1, 2))
    if diffusion is None:
        return residual
    probe = diffusion * (2 * torch.randint_like(states, 2) - 1)  # Hutchinson's trace estimate.
    (curvature,) = torch.autograd.grad(gradient, states, probe, create_graph=True)
    return residual + (curvature * probe).sum(1) / 2


def compute_flow_violation(
    lyapunov: Callable[[Tensor], Tensor], states: Tensor, drifts: Tensor
) -> Tensor:
    """(M,) the violation of Eq. 15: the last term of Eq. 27."""
    states = states.detach().requires_grad_()
    estimate = lyapunov(states)
    (gradient,) = torch.autograd.grad(estimate.sum(), states, create_graph=True)
    return ((gradient * drifts).sum(1) + _CONTRACTION * estimate).relu()


def compute_step_violation(policy: Tensor, next_values: Tensor) -> Tensor:
    """(N,) the violation of Eq. 14. `next_values` (N, 10) is Eq. 13 after each action."""
    current = next_values[:, TRIGGER]
    return ((policy * next_values).sum(1) - current + _CONTRACTION * current - _SLACK).relu()


def compute_stop_loss(threshold: Tensor, estimates: Tensor, q_values: Tensor) -> Tensor:
    """The regret of stopping where `estimates` are below `threshold`, against the best move."""
    regret = q_values[:, :TRIGGER].amax(1) - q_values[:, TRIGGER]
    stops = torch.sigmoid(_SHARPNESS * (threshold - estimates.detach()))
    return (stops * regret.detach().clamp(-1, 1)).mean()
