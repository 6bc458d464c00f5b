"""Two ways to train the selector on cached rewards."""

import copy
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hrldet_ros.common.arrays import Array
from hrldet_ros.models.selector import REWARD_UNIT, Selector
from hrldet_ros.ops.image_transforms import to_grayscale
from hrldet_ros.training.data.colors import ColorSampler
from hrldet_ros.training.engine.loop import Parts, StageLimit, TrainingLoop
from hrldet_ros.training.engine.optimizer import Optimizer


@dataclass(frozen=True, eq=False)
class SelectorTrainingSet:
    thumbnails: Array
    """(V, 128, 128, 3)."""
    rewards: Array
    """(V, entries). NaN for an entry of the other modality."""
    probabilities: Array
    """(V,) of sampling each view."""

    def compute_chosen_rewards(self, rows: Array, q_values: Tensor) -> Array:
        """(len(rows),) the reward of the allowed entry with the highest Q-value."""
        is_allowed = ~np.isnan(self.rewards[rows])
        choices = np.where(is_allowed, q_values.detach().numpy(), -np.inf).argmax(1)
        return np.asarray(self.rewards[rows, choices])


def train_by_regression(
    selector: Selector, data: SelectorTrainingSet, checkpoint: Path, limit: StageLimit, seed: int
) -> None:
    """Regress every entry's advantage from every view.

    A choice does not change the next frame, so there is nothing to bootstrap or to explore.
    """
    optimizer = Optimizer(selector.train(), rate=3e-3, weight_decay=0.1)
    loop = TrainingLoop(checkpoint, limit, {"selector": selector, "optimiser": optimizer}, seed)
    advantages = torch.from_numpy(data.rewards - np.nanmean(data.rewards, 1, keepdims=True)).float()
    colors = ColorSampler(thermal=False, device=optimizer.device)
    for progress in loop:
        rng = np.random.default_rng([seed, loop.step])
        rows = rng.choice(len(advantages), 64, p=data.probabilities)
        pixels = np.stack([_augment_view(view, colors, rng) for view in data.thumbnails[rows]])
        (q_values,) = selector(torch.from_numpy(pixels))
        is_known = ~(targets := advantages[rows.tolist()]).isnan()
        loss = F.mse_loss(q_values[is_known] / REWARD_UNIT, targets[is_known] / REWARD_UNIT)
        optimizer.minimize_at_progress(loss, progress)
        loop.log(loss=loss, reward=data.compute_chosen_rewards(rows, q_values).mean())
    selector.eval()


def _augment_view(view: Array, colors: ColorSampler, rng: np.random.Generator) -> Array:
    """Flips, rotations and color changes, which do not change the best detector."""
    view = np.rot90(view[:, :: rng.choice((1, -1))], int(rng.integers(4)) * (rng.random() < 0.3))
    view = np.ascontiguousarray(view)
    if rng.random() < 0.3:
        view = to_grayscale(view)
    if rng.random() < 0.7:
        return colors.recolor_images(torch.from_numpy(view)[None])[0].numpy()
    return view


@dataclass(frozen=True)
class DqnSettings:
    """TRC-ODF's settings, section 4.1.2. One step of the loop is one update."""

    capacity: int = 10_000
    learning_rate: float = 2.5e-4
    batch_size: int = 128
    frames_per_update: int = 10
    gamma: float = 0.99
    epsilon: tuple[float, float] = (1.0, 0.05)
    exploration_fraction: float = 0.5
    """The fraction of the run over which epsilon decays."""
    frames_per_target: int = 100
    target_retention: float = 0.1


PAPER_SETTINGS = DqnSettings()
PAPER_UPDATES = 500_000 // PAPER_SETTINGS.frames_per_update


def train_by_dqn(
    selector: Selector,
    data: SelectorTrainingSet,
    checkpoint: Path,
    limit: StageLimit,
    seed: int = 0,
    settings: DqnSettings = PAPER_SETTINGS,
) -> None:
    """The paper's Algorithm 1, which sees only the reward of the entry that it chose."""
    lowest = np.nanmin(data.rewards, 1, keepdims=True)
    data = replace(data, rewards=np.where(np.isnan(data.rewards), lowest, data.rewards))
    target = copy.deepcopy(selector).eval().requires_grad_(False)
    optimizer = torch.optim.Adam(selector.parameters(), settings.learning_rate)
    parts: Parts = {"selector": selector, "target": target, "optimiser": optimizer}
    loop = TrainingLoop(checkpoint, limit, parts)
    rng = np.random.default_rng([seed, loop.step])
    pixels, (view_count, entry_count) = torch.from_numpy(data.thumbnails), data.rewards.shape
    replay_buffer: deque[tuple[int, int, int]] = deque(maxlen=settings.capacity)

    def collect_transitions(frame_count: int, epsilon: float) -> float:
        states = rng.choice(view_count, frame_count + 1, p=data.probabilities)
        actions = rng.integers(entry_count, size=frame_count)
        if len(greedy := np.flatnonzero(rng.random(frame_count) >= epsilon)):
            with torch.no_grad():
                actions[greedy] = selector.eval()(pixels[states[greedy].tolist()])[0].argmax(1)
        replay_buffer.extend(zip(states, actions, states[1:], strict=False))
        return float(data.rewards[states[:-1], actions].mean())

    collect_transitions(settings.capacity, 1.0)  # Phase 1: fill the replay buffer.
    for progress in loop:
        epsilon = np.interp(progress, (0, settings.exploration_fraction), settings.epsilon)
        mean_reward = collect_transitions(settings.frames_per_update, float(epsilon))  # Phase 2.
        rows = rng.integers(len(replay_buffer), size=settings.batch_size)
        states, actions, next_states = np.array([replay_buffer[row] for row in rows]).T
        rewards = torch.from_numpy(data.rewards[states, actions]).float()
        returns = compute_dqn_target(rewards, target(pixels[next_states])[0], settings.gamma)
        q_values = selector.train()(pixels[states])[0][np.arange(len(states)), actions]
        loss = F.huber_loss(q_values / REWARD_UNIT, returns / REWARD_UNIT)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if (loop.step + 1) * settings.frames_per_update % settings.frames_per_target == 0:
            update_target_network(target, selector, settings.target_retention)  # Phase 3.
        loop.log(loss=loss, reward=mean_reward)
    selector.eval()


def compute_dqn_target(rewards: Tensor, next_q_values: Tensor, gamma: float) -> Tensor:
    """The Bellman target of Eq. 5."""
    return rewards + gamma * next_q_values.amax(1)


def update_target_network(target: nn.Module, online: nn.Module, retention: float) -> None:
    for old, new in zip(target.state_dict().values(), online.state_dict().values(), strict=True):
        old.copy_(torch.lerp(new, old, retention) if old.is_floating_point() else new)


TRAINERS: dict[str, Callable[..., None]] = {"all": train_by_regression, "dqn": train_by_dqn}
"""By `RouterTraining.method`."""
