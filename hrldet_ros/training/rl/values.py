"""The Bellman targets, the softmax policy over Q-values, and its two regularizers.

Q-values are (N, 10), at `MASKED_Q_VALUE` for the masked actions.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from hrldet_ros.models.agent import MASKED_Q_VALUE

TRACE_DECAY = 0.9
_TARGET_ENTROPY_FRACTION = 0.3  # The paper's 1.0 needs an infinite temperature.
_STEP_SIZE = 1.0  # Eq. 22's eta.


def compute_log_policy(q_values: Tensor, temperature: Tensor) -> Tensor:
    return F.log_softmax(q_values / temperature, -1)


def compute_state_value(
    online: Tensor, target: Tensor, temperature: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The (N,) value and the (N, 10) policy. `online` selects the action and `target` evaluates it:
    greedily (Eq. 11), or at `temperature` with an entropy bonus (Eq. 18)."""
    if temperature is None:
        policy = F.one_hot(online.argmax(1), online.shape[1]).float()
        return (policy * target).sum(1), policy
    log_policy = compute_log_policy(online, temperature)
    policy = log_policy.exp()
    return (policy * (target - temperature * log_policy)).sum(1), policy


def compute_lambda_returns(
    rewards: Tensor, values: Tensor, q_taken: Tensor, traces: Tensor, gamma: float
) -> Tensor:
    """(N, T) targets: Eq. 24-25's sum of discounted TD errors, in the forward view.

    All are (N, T), and 0 after termination. `traces` is lambda times the current policy's
    probability of each stored action, so an exploratory step truncates the sum. Where it is 0 this
    is Eq. 11 or 19.
    """
    returns = rewards.clone()
    for step in reversed(range(1, rewards.shape[1])):
        correction = traces[:, step] * (returns[:, step] - q_taken[:, step])
        returns[:, step - 1] += gamma * (values[:, step] + correction)
    return returns


def compute_temperature_loss(log_temperature: Tensor, q_values: Tensor) -> Tensor:
    """Eq. 21. The parameter is the logarithm, which keeps the temperature positive."""
    with torch.no_grad():
        log_policy = compute_log_policy(q_values, log_temperature.exp())
        entropy = -(log_policy.exp() * log_policy).sum(1)
        target_entropy = _TARGET_ENTROPY_FRACTION * (q_values > MASKED_Q_VALUE).sum(1).log()
    return log_temperature * (entropy - target_entropy).mean()


def compute_trust_region_loss(q_values: Tensor, target: Tensor, temperature: Tensor) -> Tensor:
    """Eq. 22, where the target network's Q-values `target` give the reference policy.

    It is scaled by `temperature`, so that its gradient on Q does not grow as that decreases.
    """
    log_policy = compute_log_policy(q_values, temperature)
    cost = log_policy - compute_log_policy(target, temperature) - _STEP_SIZE * q_values.detach()
    return temperature * (log_policy.exp() * cost).sum(1).mean()
