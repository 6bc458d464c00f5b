"""Eq. 27: the agent's loss on a batch of stored steps, for the enabled parts of the method."""

import copy
import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hrldet_ros.models.agent import Agent, LyapunovHead, Trajectories
from hrldet_ros.models.encoders import OdeEncoder
from hrldet_ros.structures.trace import TRIGGER
from hrldet_ros.training.engine.method import AgentMethod
from hrldet_ros.training.rl import dynamics, values
from hrldet_ros.training.rl.rewards import Reward, is_taken

_INITIAL_TEMPERATURE = 0.03  # About the gap between a good action and the next best.
_LYAPUNOV_WEIGHT = 0.5  # Eq. 27's xi.


class Experience(NamedTuple):
    trajectories: Trajectories
    rewards: Tensor
    """(N, T)."""
    labels: Tensor
    """(N, 4)."""
    matched: Tensor
    """(N,)."""


class AuxiliaryNetworks(nn.Module):
    """Networks that are trained with the agent but not used at inference."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.diffusion = dynamics.Diffusion(size)
        self.earlier = dynamics.TimeValueOffset(size)
        self.lyapunov = LyapunovHead(size)  # For an agent without `early_stop`, which has none.
        self.log_temperature = nn.Parameter(torch.tensor(math.log(_INITIAL_TEMPERATURE)))


class Objective:
    def __init__(self, agent: Agent, method: AgentMethod) -> None:
        self.agent, self.method, self.reward = agent, method, Reward.from_method(method)
        self.target = copy.deepcopy(agent).requires_grad_(False)
        self.auxiliary = AuxiliaryNetworks(agent.state_size).to(agent.position.weight.device)

    @property
    def temperature(self) -> Tensor:
        return self.auxiliary.log_temperature.detach().exp()

    def __call__(
        self, batch: Experience, steps: Tensor, weights: Tensor
    ) -> tuple[dict[str, Tensor], Tensor]:
        """The loss terms at (N,) `steps` of N searches, and the (N,) TD errors."""
        agent, method, (trajectories, rewards, labels, matched) = self.agent, self.method, batch
        index = (torch.arange(len(steps), device=steps.device), steps)
        states, previous = agent.rebuild_encoder_inputs(trajectories)
        returns, target_q_values = self._compute_targets(batch, steps, states.detach(), previous)
        flow, boxes = self._evolve_state(states[index], previous[index]), trajectories.paths[index]
        q_values = agent.compute_q_values(flow[-1], trajectories.action_mask[index])
        errors = returns - q_values[index[0], trajectories.actions[index]]
        huber = F.huber_loss(errors, torch.zeros_like(errors), reduction="none")
        terms = {"loss": (weights * huber).mean()}
        if method.hindsight:
            trigger_rewards = self.reward.compute_trigger_reward(boxes, labels, matched)
            terms["hindsight"] = F.mse_loss(q_values[:, TRIGGER], trigger_rewards)
        if "kl" in method:
            temperature = self.temperature
            terms["kl"] = values.compute_trust_region_loss(q_values, target_q_values, temperature)
        if "temperature" in method:
            log_temperature = self.auxiliary.log_temperature
            terms["entropy"] = values.compute_temperature_loss(log_temperature, q_values)
        if "hjb" in method:
            terms["hjb"] = self._compute_hjb_loss(flow, rewards[index])
        if "lyapunov" in method or agent.lyapunov:
            next_boxes = agent.moves.apply_all(boxes, trajectories.predicted_boxes)
            lyapunov = self.reward.compute_lyapunov(next_boxes, labels[:, None]) * matched[:, None]
            terms |= self._compute_stability_losses(flow, previous[index], q_values, lyapunov)
        return terms, errors.detach()

    def update_target(self, step: int) -> None:
        """Polyak averaging or, without that part, a hard update every 1 / `polyak` steps."""
        weight = self.method.polyak
        if "polyak" not in self.method:
            weight = float((step + 1) % round(1 / weight) == 0)
        for target, online in zip(self.target.parameters(), self.agent.parameters(), strict=True):
            target.lerp_(online.detach(), weight)

    @torch.no_grad()
    def _compute_targets(
        self, batch: Experience, steps: Tensor, states: Tensor, previous: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The (N,) returns at `steps`, and the target network's (N, 10) Q-values there."""
        (trajectories, rewards, *_), has_traces = batch, "traces" in self.method
        offsets = torch.arange(previous.shape[1], device=steps.device) - steps[:, None]
        is_used = is_taken(trajectories.actions) & (offsets >= 0) & (has_traces | (offsets <= 1))
        target_states = self.target.rebuild_encoder_inputs(trajectories)[0]
        mask, actions = trajectories.action_mask[is_used], trajectories.actions[is_used][:, None]
        online, target = (
            network.compute_q_values(network.teacher(inputs[is_used], previous[is_used]), mask)
            for network, inputs in ((self.agent, states), (self.target, target_states))
        )
        temperature = self.temperature if "soft" in self.method else None
        value, policy = values.compute_state_value(online, target, temperature)
        traces = has_traces * values.TRACE_DECAY * policy.gather(1, actions)
        value, q_taken, traces = (
            torch.zeros_like(rewards).masked_scatter(is_used, column)
            for column in (value, target.gather(1, actions), traces)
        )
        returns = values.compute_lambda_returns(rewards, value, q_taken, traces, self.reward.gamma)
        return returns[offsets == 0], target[offsets[is_used] == 0]

    def _evolve_state(self, state: Tensor, previous: Tensor) -> Tensor:
        """(points, N, size) along the ODE's flow. The last is the encoder's output."""
        encoder, adjoint = self.agent.teacher, "adjoint" in self.method
        if not isinstance(encoder, OdeEncoder):
            return state[None]
        if not self.method.parts & {"sde", "hjb", "lyapunov"}:
            return encoder(state, previous, adjoint=adjoint)[None]
        diffusion = self.auxiliary.diffusion if "sde" in self.method else None
        return dynamics.solve_trajectory(encoder, state, previous, diffusion, adjoint)

    def _compute_value(self, state: Tensor, time: Tensor) -> Tensor:
        return self.agent.value(state) + self.auxiliary.earlier(state, time)

    def _compute_hjb_loss(self, flow: Tensor, rewards: Tensor) -> Tensor:
        encoder, (states, times) = self.agent.teacher, _get_collocation_points(flow)
        assert isinstance(encoder, OdeEncoder)
        diffusion = self.auxiliary.diffusion(states) if "sde" in self.method else None
        inputs = states, times, rewards.repeat(len(flow) - 1), diffusion
        return dynamics.compute_hjb_residual(self._compute_value, encoder, *inputs).square().mean()

    def _compute_stability_losses(
        self, flow: Tensor, previous: Tensor, q_values: Tensor, next_values: Tensor
    ) -> dict[str, Tensor]:
        """`next_values` (N, 10) is Eq. 13 after each action."""
        encoder, head = self.agent.teacher, self.agent.lyapunov or self.auxiliary.lyapunov
        estimates = head(flow[-1])
        terms = {"estimate": F.huber_loss(estimates, next_values[:, TRIGGER])}
        if self.agent.lyapunov:
            terms["stop"] = dynamics.compute_stop_loss(head.threshold, estimates, q_values)
        if "lyapunov" in self.method:
            policy = values.compute_log_policy(q_values, self.temperature).exp()
            violation = dynamics.compute_step_violation(policy, next_values).mean()
            if isinstance(encoder, OdeEncoder):
                states, times = _get_collocation_points(flow)
                drifts = encoder.compute_drift(times, states, previous.repeat(len(flow) - 1))
                violation = violation + dynamics.compute_flow_violation(head, states, drifts).mean()
            terms["lyapunov"] = _LYAPUNOV_WEIGHT * violation
        return terms


def _get_collocation_points(flow: Tensor) -> tuple[Tensor, Tensor]:
    """The states of `flow` except the last, as rows, and their (rows, 1) times."""
    times = flow.new_tensor(dynamics.TIMES[:-1]).repeat_interleave(flow.shape[1])
    return flow[:-1].detach().flatten(0, 1), times[:, None]
