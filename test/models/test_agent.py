"""The paper's equations against analytic values."""

import math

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

from hrldet_ros.models.actions import BoxActions, compute_action_mask
from hrldet_ros.models.agent import MASKED_Q_VALUE
from hrldet_ros.models.encoders import OdeEncoder
from hrldet_ros.models.glimpse import BoxPool, FlightGlimpse
from hrldet_ros.models.paper_glimpse import crop_boxes
from hrldet_ros.structures.trace import ACTIONS, TRIGGER, SearchTrace
from hrldet_ros.training.rl.replay_buffer import PrioritizedReplayBuffer
from hrldet_ros.training.rl.rewards import Reward, is_taken

GLIMPSE = FlightGlimpse(1, 48, "flight")


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("action", "expected"),
    {
        "left": (0.37, 0.6, 0.2, 0.4),
        "right": (0.43, 0.6, 0.2, 0.4),
        "up": (0.4, 0.54, 0.2, 0.4),
        "down": (0.4, 0.66, 0.2, 0.4),
        "scale_up": (0.4, 0.6, 0.22, 0.44),
        "scale_down": (0.4, 0.6, 0.18, 0.36),
        "wider": (0.4, 0.6, 0.22, 0.4),
        "taller": (0.4, 0.6, 0.2, 0.44),
        "center": (0.5, 0.5, 0.2, 0.4),
        "trigger": (0.4, 0.6, 0.2, 0.4),
    }.items(),
)
def test_action_moves_the_box(action, expected):
    assert_close(
        create_trajectory((0.4, 0.6, 0.2, 0.4), [action]).paths[0, -1], torch.tensor(expected)
    )


def test_pooling_weights_cells_by_their_overlap_with_the_box():
    maps = torch.tensor([[[1.0], [2.0], [3.0], [4.0]]])
    pooled = BoxPool(16)(maps, torch.tensor([[0.375, 0.25, 0.75, 0.5]]))
    assert pooled.item() == pytest.approx(2 / 3 * 1 + 1 / 3 * 2)


def test_the_ode_solves_a_known_equation():
    encoder = OdeEncoder(3, 8, 1e-3)
    encoder.compute_drift = lambda time, state, previous: -state
    state = torch.tensor([[1.0, 2.0, -3.0]])
    assert_close(encoder(state, torch.tensor([0])), state / math.e, atol=2e-3, rtol=0)


def test_adjoint_gradients_match_direct_back_propagation():
    encoder, previous = OdeEncoder(6, 128, 1e-6), torch.tensor([0, 3])
    state = torch.randn(2, 6, requires_grad=True)
    final_states = [encoder(state, previous, adjoint=adjoint) for adjoint in (True, False)]
    assert "Adjoint" in final_states[0].grad_fn.next_functions[0][0].name()
    gradients = [
        torch.autograd.grad(e.square().sum(), [state, *encoder.parameters()]) for e in final_states
    ]
    assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_dueling_head_centers_the_unmasked_advantages():
    agent = create_agent()
    state, mask = torch.randn(5, agent.state_size), (torch.arange(10) >= 6).expand(5, -1)
    q_values = agent.compute_q_values(state, mask)
    assert_close(q_values[:, 6:].mean(1), agent.value(state)[:, 0])
    assert (q_values[:, :6] == MASKED_Q_VALUE).all()


@pytest.mark.parametrize("masking", [False, True])
def test_a_stored_search_rebuilds_the_states_that_chose_its_actions(masking):
    agent = create_agent(masking=masking)
    trajectories = agent.run_search(GLIMPSE, create_random_observation(50), agent.student)
    taken = is_taken(trajectories.actions)
    evolved = agent.student(*agent.rebuild_encoder_inputs(trajectories))
    chosen = agent.compute_q_values(evolved[taken], trajectories.action_mask[taken]).argmax(1)
    assert_close(chosen, trajectories.actions[taken])
    assert trajectories.action_mask.all() != masking


def test_mask_excludes_only_moves_that_revisit_an_earlier_stage():
    def list_masked_actions(action_names, max_steps):
        path = list(create_trajectory((0.5, 0.5, 0.4, 0.4), action_names).paths.unbind(1))
        mask = compute_action_mask(BoxActions().apply_all(path[-1], LABEL), path, max_steps)[0]
        return {name for name, is_allowed in zip(ACTIONS, mask, strict=True) if not is_allowed}

    # One step from the proposal leaves an IoU of 0.85 / 1.15 = 0.74, and two leave 0.54.
    assert list_masked_actions(["right", "right"], 6) == {"left", "center"}
    assert list_masked_actions(["right", "right"], 9) == set()  # Still the first stage.
    assert list_masked_actions(["right"], 3) == set()  # The last two boxes are exempt.
    assert list_masked_actions(["right", "left"], 6) == set(ACTIONS) - {"trigger"}


def test_exploration_selects_only_unmasked_actions():
    agent = create_agent(masking=True)
    observation = create_random_observation(300)
    trajectories = agent.run_search(GLIMPSE, observation, agent.student, epsilon=1.0)
    assert trajectories.action_mask.gather(2, trajectories.actions[..., None]).all()


def test_a_search_stops_early_under_the_learned_threshold():
    agent, observation = create_agent(early_stop=True), create_random_observation(100)
    agent.advantage[-1].bias.data[TRIGGER] = -100
    trajectories = agent.run_search(GLIMPSE, observation, agent.student)
    assert (trajectories.actions != TRIGGER).all()
    estimates = agent.lyapunov(agent.student(*agent.rebuild_encoder_inputs(trajectories))[:, 0])
    agent.lyapunov.threshold.data[:] = threshold = estimates.quantile(0.5)
    stopped = agent.run_search(GLIMPSE, observation, agent.student).actions[:, 0] == TRIGGER
    assert_close(stopped, estimates < threshold)


def test_paper_glimpse_crops_the_box_as_normalized_rgb():
    pixels = torch.full((1, 100, 100, 3), 114, dtype=torch.uint8)
    pixels[:, 20:60, 50:100, 2] = 172  # Red, one unit above gray.
    inside, outside = (crop_boxes(pixels, torch.tensor([[x, 0.4, 0.3, 0.3]])) for x in (0.7, 0.2))
    assert inside.shape == (1, 3, 224, 224)
    assert_close(inside.mean((0, 2, 3)), torch.tensor([1.0, 0, 0]))
    assert not outside.any()


def test_box_is_constant_after_the_trigger():
    agent = create_agent()
    paths, actions, *_ = agent.run_search(
        GLIMPSE, create_random_observation(200), agent.student, epsilon=1.0
    )
    trace = SearchTrace(paths.detach().numpy(), actions.numpy())
    assert 0 < trace.triggered.mean() < 1
    assert trace.histogram.sum() == trace.steps.sum()
    for path, steps in zip(paths[trace.triggered], trace.steps[trace.triggered], strict=True):
        assert (path[steps - 1 :] == path[-1]).all()


def test_lyapunov_function():
    box = torch.tensor([[0.6, 0.5, 0.4, 0.2]])  # Intersection 0.06, union 0.18.
    expected = (2 / 3) ** 2 + 0.3 * 0.1**2 + 0.2 * math.log(0.5) ** 2
    assert Reward().compute_lyapunov(box, LABEL).item() == pytest.approx(expected)


def test_environment_rewards():
    # The IoU goes from 0.6 to 1.
    trajectory = create_trajectory((0.6, 0.5, 0.4, 0.4), ["center", "trigger", "trigger"])
    smooth = Reward(shaping=False)(trajectory, LABEL, MATCHED)
    paper = Reward(kind="paper", shaping=False)(trajectory, LABEL, MATCHED)
    assert_close(smooth, torch.tensor([[0.4 - Reward.step_cost, 3.0, 0.0]]))
    assert_close(paper, torch.tensor([[0.4**0.5 + 0.04, 3.0, 0.0]]))
    miss = create_trajectory((0.8, 0.5, 0.4, 0.4), ["trigger"])
    assert Reward(shaping=False)(miss, LABEL, MATCHED).item() == pytest.approx(3 / 7)
    assert Reward(kind="paper", shaping=False)(miss, LABEL, MATCHED) == -3


def test_sparse_reward_is_zero_before_the_terminal_step():
    trajectory = create_trajectory((0.6, 0.5, 0.4, 0.4), ["center", "trigger"])
    for kind in ("smooth", "paper"):
        rewards = Reward(kind, dense=False, shaping=False)(trajectory, LABEL, MATCHED)
        assert_close(rewards, torch.tensor([[0.0, 3.0]]))


def test_hindsight_trigger_reward():
    boxes = torch.cat([LABEL, LABEL * torch.tensor([1, 1, 0.8, 1]), LABEL / 4])
    rewards = Reward("paper", shaping=False).compute_trigger_reward(
        boxes, LABEL.repeat(3, 1), MATCHED.repeat(3)
    )
    assert_close(rewards, torch.tensor([3.0, 2.4, -3.0]))


def test_paper_reward_treats_a_forced_trigger_as_a_timeout():
    miss = create_trajectory((0.8, 0.5, 0.4, 0.4), ["trigger"])
    miss.action_mask[..., :TRIGGER] = False
    assert Reward(kind="paper", shaping=False)(miss, LABEL, MATCHED) == 0


def compute_shaping(kind, action_names):
    arguments = create_trajectory((0.6, 0.5, 0.4, 0.4), action_names), LABEL, MATCHED
    return Reward(kind)(*arguments) - Reward(kind, shaping=False)(*arguments)


def test_paper_shaping_is_the_decrease_of_the_lyapunov_function():
    shaping = compute_shaping("paper", ["center", "trigger"])
    assert_close(shaping, torch.tensor([[0.4**2 + 0.3 * 0.1**2, 0.0]]))


def compute_return(rewards):
    return (rewards[0] * 0.99 ** torch.arange(rewards.shape[1])).sum().item()


@pytest.mark.parametrize(
    "action_names", [["trigger"] * 3, ["left", "wider", "trigger"], ["up", "center", "right"]]
)
def test_shaping_adds_a_constant_to_every_return_from_one_proposal(action_names):
    actual = compute_return(compute_shaping("smooth", action_names))
    assert actual == pytest.approx(-3 * 0.6 + 0.4**2 + 0.3 * 0.1**2, abs=1e-5)


@pytest.mark.parametrize("start", [(0.5, 0.5, 0.4, 0.4), (0.95, 0.95, 0.1, 0.1)])
@pytest.mark.parametrize("matched", [MATCHED, ~MATCHED])
def test_cycling_has_a_lower_return_than_an_immediate_trigger(start, matched):
    immediate, cycling = (
        compute_return(Reward()(create_trajectory(start, action_names), LABEL, matched))
        for action_names in (["trigger"] * 8, ["right", "left"] * 4)
    )
    assert immediate > cycling


def test_replay_samples_by_priority_with_importance_weights():
    replay_buffer = PrioritizedReplayBuffer(4, 3, torch.device("cpu"))
    replay_buffer.add_trajectories([torch.tensor([7])], torch.tensor([[True, True, False]]))
    errors = torch.tensor([1.0, -32.0])  # 32 ** 0.6 = 8.
    replay_buffer.update_priorities(torch.tensor([[0, 0], [0, 1]]), errors)
    (column,), indices, weights = replay_buffer.sample_steps(9000, beta=1.0)
    steps = indices[:, 1]
    assert (column == 7).all()
    assert torch.bincount(steps, minlength=3).tolist() == pytest.approx([1000, 8000, 0], abs=100)
    assert weights[steps == 0][0] / weights[steps == 1][0] == pytest.approx(8, rel=1e-4)
