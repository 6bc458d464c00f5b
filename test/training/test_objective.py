"""Each term of the agent's loss against an analytic value, and the effect of each part."""

import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close
from trajectory_helpers import (
    LABEL,
    MATCHED,
    create_agent,
    create_random_observation,
    create_trajectory,
)

from hrldet_ros import HrldetError
from hrldet_ros.config.model_directory import ModelSpec
from hrldet_ros.models.agent import MASKED_Q_VALUE, Agent
from hrldet_ros.models.encoders import OdeEncoder
from hrldet_ros.models.glimpse import FlightGlimpse
from hrldet_ros.training.engine.loop import StageLimit
from hrldet_ros.training.engine.method import METHODS, PARTS, AgentMethod
from hrldet_ros.training.rl import dynamics, values
from hrldet_ros.training.rl.objective import Experience, Objective
from hrldet_ros.training.trainers.agent import train_agent

GLIMPSE = FlightGlimpse(1, 48, "flight")
ONE = torch.tensor(1.0)
Q_VALUES = torch.tensor([[math.log(2), 0.0, MASKED_Q_VALUE]])
"""At temperature 1 its policy is 2/3, 1/3, 0."""
ENTROPY = math.log(3) - 2 / 3 * math.log(2)


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def create_encoder(drift):
    encoder = OdeEncoder(2, 4, 1e-4)
    encoder.compute_drift = drift
    return encoder


def test_the_sde_has_the_mean_and_variance_of_its_equation():
    encoder = create_encoder(lambda time, state, previous: 0 * state + 1)
    start, sigma = torch.zeros(20_000, 2), torch.tensor([0.1, 0.3], requires_grad=True)
    path = dynamics.solve_trajectory(encoder, start, None, lambda state: sigma, adjoint=True)
    assert_close(path.mean(1)[:, 0], torch.tensor([0, 0.5, 1]), atol=0.01, rtol=0)
    assert_close(path[-1].var(0), sigma**2, atol=0, rtol=0.03)
    assert_close(torch.autograd.grad(path[-1].var(0).sum(), sigma)[0], 2 * sigma, atol=0, rtol=0.03)


def test_the_hjb_residual():
    # V = 3 tau + |s|^2, f = a s: 3 + r + max(2 a |s|^2) + sum(sigma^2), where a is 9 at most.
    encoder = create_encoder(lambda time, state, actions: actions[:, None] * state)
    inputs = torch.tensor([[1.0, 2.0]]), torch.tensor([[0.5]]), torch.tensor([0.25])

    def compute_value(state, time):
        return 3 * time + state.square().sum(1, keepdim=True)

    deterministic = dynamics.compute_hjb_residual(compute_value, encoder, *inputs, None)
    stochastic = dynamics.compute_hjb_residual(
        compute_value, encoder, *inputs, torch.tensor([[0.5, 2.0]])
    )
    assert deterministic.item() == pytest.approx(3 + 0.25 + 90)
    assert stochastic.item() == pytest.approx(3 + 0.25 + 90 + 4.25)
    assert not dynamics.TimeValueOffset(2)(inputs[0], torch.ones(1, 1)).any()


def test_the_lyapunov_conditions():
    states = torch.tensor([[1.0, 2.0]] * 2)  # V = |s|^2 = 5, and under f = k s it changes by 2 k V.
    drifts = torch.tensor([[-0.01], [-1.0]]) * states
    violation = dynamics.compute_flow_violation(lambda s: s.square().sum(1), states, drifts)
    assert_close(violation, torch.tensor([-0.1 + 0.5, 0.0]))
    next_values = torch.tensor([[0.2, 0.9, 0, 0, 0, 0, 0, 0, 0, 0.5]] * 2)
    policy = torch.tensor([[0.5, 0.5] + [0] * 8, [1.0] + [0] * 9])
    assert_close(
        dynamics.compute_step_violation(policy, next_values), torch.tensor([0.05 + 0.05 - 0.02, 0])
    )


def test_early_stop_threshold_converges_to_zero_regret():
    estimates, threshold = torch.linspace(0, 1, 201), torch.zeros(1, requires_grad=True)
    q_values = torch.zeros(201, 10)
    q_values[:, 9] = 0.3 - estimates
    for _ in range(300):
        loss = dynamics.compute_stop_loss(threshold, estimates, q_values)
        threshold.data -= 0.1 * torch.autograd.grad(loss, threshold)[0]
    assert threshold.item() == pytest.approx(0.3, abs=0.01)


def test_greedy_and_soft_values():
    target = torch.tensor([[3.0, 6.0, MASKED_Q_VALUE]])
    greedy, soft = (values.compute_state_value(Q_VALUES, target, t)[0] for t in (None, ONE))
    assert greedy == 3  # Not the target network's own maximum, 6.
    assert soft.item() == pytest.approx(2 + 2 + ENTROPY)


def test_temperature_decreases_while_the_entropy_exceeds_its_target():
    log_temperature = torch.zeros((), requires_grad=True)
    values.compute_temperature_loss(log_temperature, Q_VALUES).backward()
    assert log_temperature.grad.item() == pytest.approx(ENTROPY - 0.3 * math.log(2))


def test_the_trust_region_loss():
    uniform = torch.tensor([[0.0, 0.0, MASKED_Q_VALUE]])
    expected = math.log(2) - ENTROPY - 2 / 3 * math.log(2)
    assert values.compute_trust_region_loss(Q_VALUES, uniform, ONE).item() == pytest.approx(
        expected
    )


def test_lambda_returns_equal_the_papers_eligibility_traces():
    rewards, q_taken = torch.tensor([[1.0, 2.0, 4.0]]), torch.tensor([[0.0, 6.0, 2.0]])
    traced, truncated = (
        values.compute_lambda_returns(rewards, q_taken, q_taken, torch.tensor([traces]), 0.5)
        for traces in ([0.9, 0.9, 0.9], [0.9, 0.9, 0.0])
    )
    # The TD errors are 4, -3 and 2, and each earlier step gets 0.45 times the later one's sum.
    assert_close(traced - q_taken, torch.tensor([[4 - 0.45 * 3 + 0.45**2 * 2, -3 + 0.45 * 2, 2]]))
    assert_close(truncated - q_taken, torch.tensor([[4 - 0.45 * 3, -3, 2]]))


def test_the_double_dqn_error_of_a_stored_search():
    objective = Objective(create_agent(max_steps=2, encoder="none"), AgentMethod(frozenset()))
    for network, advantages in (
        (objective.agent, {0: 5.0, 1: -5.0}),
        (objective.target, {0: 2.0, 1: 8.0, 2: -10.0}),
    ):
        for layer in (network.value[-1], network.advantage[-1]):
            torch.nn.init.zeros_(layer.weight), torch.nn.init.zeros_(layer.bias)
        network.advantage[-1].bias.data[list(advantages)] = torch.tensor([*advantages.values()])
    trajectory = create_trajectory((0.5, 0.5, 0.4, 0.4), ["right", "trigger"])
    batch = Experience(trajectory, torch.tensor([[1.0, 3.0]]), LABEL, MATCHED)
    (terms, move), (_, trigger) = (objective(batch, torch.tensor([t]), ONE / 2) for t in (0, 1))
    assert move.item() == pytest.approx(1 + 0.99 * 2 + 5)
    assert trigger.item() == pytest.approx(3)
    assert terms["loss"].item() == pytest.approx((7.98 - 0.5) / 2)


@pytest.mark.parametrize(("parts", "expected"), [({"polyak"}, [0.5, 0.75]), (set(), [0, 1])])
def test_target_network_has_polyak_or_hard_updates(parts, expected):
    objective = Objective(create_agent(), AgentMethod(frozenset(parts), polyak=0.5))
    objective.target.position.bias.zero_(), objective.agent.position.bias.data.fill_(1)
    for step, expected_bias in enumerate(expected):
        objective.update_target(step)
        assert objective.target.position.bias[0] == expected_bias


def train_weights(method, directory):
    torch.manual_seed(0)
    spec = method.apply_to_spec(ModelSpec(labels=["a"], max_steps=6))
    model = SimpleNamespace(agent=Agent(64, spec), glimpse=GLIMPSE)
    labels = LABEL + 0.05 * torch.randn(24, 4)

    def sample_observations(image_count, jitter):
        return create_random_observation(24), labels, torch.arange(24) > 3

    method = replace(method, batch_size=32, updates_per_round=2)
    train_agent(model, sample_observations, directory / "agent.pt", StageLimit(steps=3), method)
    return model.agent.advantage[0].weight


@pytest.fixture(scope="module")
def full_method(tmp_path_factory):
    method = METHODS["flight"].switch_parts(PARTS)
    weights = [train_weights(method, tmp_path_factory.mktemp("agent")) for _ in range(2)]
    assert torch.equal(*weights)
    return method, weights[0]


@pytest.mark.parametrize("part", PARTS)
def test_each_part_changes_the_trained_weights(part, full_method, tmp_path):
    method, weights = full_method
    ablated_weights = train_weights(method.switch_parts(off=[part]), tmp_path)
    assert ablated_weights.isfinite().all()
    assert not torch.equal(ablated_weights, weights)


def test_an_unknown_or_impossible_part_is_refused():
    with pytest.raises(HrldetError, match="'hbj' is not a part"):
        METHODS["flight"].switch_parts(["hbj"])
    with pytest.raises(HrldetError, match="hjb cannot be on"):
        METHODS["flight"].switch_parts(["hjb"], ["ode"])
