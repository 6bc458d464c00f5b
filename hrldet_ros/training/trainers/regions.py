"""The last stage: the context head learns by Poisson regression, and the region policy by dueling
double DQN (Eq. 10 and 24). Its reward is the detections' utility minus the price of their time.

An episode is a tree: a descent leads to up to four regions, whose values add up. Nothing is
discounted. The price is part of the state, so one policy serves every `window_price`.
"""

import copy
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hrldet_ros.common.arrays import Array
from hrldet_ros.data.datasets.dataset import Dataset
from hrldet_ros.detectors.search import region_evidence as ev
from hrldet_ros.detectors.search.pipeline import SearchPipeline
from hrldet_ros.detectors.search.proposals import Network
from hrldet_ros.detectors.search.regions import WINDOW_MS, estimate_gains
from hrldet_ros.models.region_policy import RegionNetworks, RegionPolicy
from hrldet_ros.models.search_model import SearchModel
from hrldet_ros.runtime import graphs, int8
from hrldet_ros.runtime.onnx_backend import OnnxStage
from hrldet_ros.runtime.samples import create_synthetic_frames
from hrldet_ros.runtime.thread_allocation import ThreadAllocation
from hrldet_ros.runtime.torch_backend import TorchStage
from hrldet_ros.structures.region_state import CONTEXT_SIZE, DESCEND, GLIMPSE
from hrldet_ros.training.data.image_store import compute_class_weights
from hrldet_ros.training.data.large_frames import generate_large_frames, sample_log_uniform
from hrldet_ros.training.data.region_examples import FrameExample, create_frame_example
from hrldet_ros.training.engine.loop import StageLimit, Stateful, TrainingLoop
from hrldet_ros.training.engine.optimizer import Optimizer

_LEARNING_RATE, _WEIGHT_DECAY, _POLYAK_RATE = 3e-3, 0.05, 0.05
_UPDATES_PER_FRAME, _FRAMES_PER_UPDATE, _REPLAY_CAPACITY = 12, 4, 1000
_EPSILON = 0.3  # The probability of a descent that the policy did not choose.
_PRICE_RANGE = (0.005, 0.3)
_ADVANTAGE_DECAY, _MIN_FRAMES = 0.95, 20


class Episode(NamedTuple):
    """The open regions of all levels of one frame, as rows."""

    states: Array
    rewards: Array
    """(N, 3) of each action."""
    parents: Array
    """(N,) the row whose descent opened this one, or -1."""
    descends: Array
    is_final: Array
    """(N,) whether the region is at the last level, so that a descent has no successors."""


def play_episode(
    example: FrameExample,
    contexts: Sequence[Array],
    price: float,
    choose_descents: Callable[[Array, Array], Array],
) -> Episode:
    """`contexts` are the context head's outputs for each level. `choose_descents` receives the open
    regions' states, and their gains by the threshold rule."""
    first, last = example.levels[0], example.levels[-1]
    probes = ev.select_probes(first.context_points, contexts[0], last.grid)
    probe_evidence, parts = example.native_evidence[probes].mean(0), list[Episode]()
    parents, is_open = np.full(first.grid.region_count, -1), np.ones(first.grid.region_count, bool)
    for depth, (level, context) in enumerate(zip(example.levels, contexts, strict=True)):
        grid, context_evidence = level.grid, level.grid.sum_by_region(level.context_points, context)
        evidence = np.hstack([level.candidate_evidence, context_evidence])
        details = probe_evidence, level.parent_scale, price, depth
        states = ev.create_states(grid, evidence, is_open, *details)
        rule_gains = estimate_gains(
            grid, evidence[:, :-CONTEXT_SIZE] * is_open[:, None], *details[1:3]
        )
        descends = choose_descents(states, rule_gains[is_open])
        rewards = np.zeros((len(states), 3), np.float32)
        rewards[:, GLIMPSE] = level.glimpse_rewards[is_open]
        rewards[:, DESCEND] = level.descend_gains[is_open] - price * WINDOW_MS
        rows = np.full(grid.region_count, -1)
        rows[is_open] = np.where(
            descends, sum(len(p.states) for p in parts) + np.r_[: len(states)], -1
        )
        is_final = np.full(len(states), level is last)
        parts.append(Episode(states, rewards, parents[is_open], descends, is_final))
        if level is last or not descends.any():
            break
        parents = rows[example.levels[depth + 1].grid.find_parents(grid)]
        is_open = parents >= 0
    return Episode(*map(np.concatenate, zip(*parts, strict=True)))


def compute_return(episode: Episode) -> float:
    """With a glimpse wherever the episode does not descend."""
    rewards = episode.rewards
    return float(np.where(episode.descends, rewards[:, DESCEND], rewards[:, GLIMPSE]).sum())


def compute_q_loss(policy: RegionPolicy, target: RegionPolicy, episodes: list[Episode]) -> Tensor:
    """(2,) the TD loss of the teacher, and the student's distance from the teacher."""
    offsets = np.cumsum([0] + [len(episode.states) for episode in episodes])
    episodes = [
        episode._replace(
            parents=np.where(episode.parents < 0, offsets[-1], episode.parents + offset)
        )
        for episode, offset in zip(episodes, offsets, strict=False)
    ]
    columns = (torch.from_numpy(np.concatenate(column)) for column in zip(*episodes, strict=True))
    states, rewards, parents, descends, is_final = columns
    inputs = policy.embed_states(states)
    encoded = policy.teacher(*inputs, adjoint=False)
    q_values = policy.compute_q_values(encoded)
    with torch.no_grad():
        target_values = target.compute_q_values(target.teacher(*target.embed_states(states)))
        values = target_values.gather(1, q_values.argmax(1, keepdim=True))[:, 0]
        rewards[:, DESCEND] += values.new_zeros(len(states) + 1).index_add(0, parents, values)[:-1]
        # These weights do not depend on the rewards, so the optimum remains the expected return.
        weights = 1 / (0.3 + q_values.abs()) ** 1.5
        weights[:, DESCEND] *= descends | is_final
    student_encoded = policy.student(inputs[0].detach(), inputs[1])
    td_loss = (weights * (q_values - rewards).square()).mean()
    return torch.stack([td_loss, F.mse_loss(student_encoded, encoded.detach())])


def generate_examples(model: SearchModel, dataset: Dataset, seed: int) -> Iterator[FrameExample]:
    """On a CPU the networks run on ONNX Runtime, which is several times faster than torch."""
    search_config, (image,) = model.spec.search, create_synthetic_frames((320, 192), 1)
    modules = model.create_stages(search_config.policy, context=nn.Identity())
    stages: list[Network] = [TorchStage(module) for module in modules]
    if next(model.parameters()).is_cpu and search_config.policy != "teacher":
        side = model.spec.glimpse_side
        glimpse_inputs = [image[None, :side, :side].copy(), np.float32([(0.5, 0.5, 0.4, 0.4)])]
        modules = model.copy_for_export().create_stages(search_config.policy, context=nn.Identity())
        for index, (name, inputs) in enumerate(
            {"context": [image[None]], "search": glimpse_inputs}.items()
        ):
            graph = graphs.trace_stage(name, modules[index], inputs, any_size=True)
            if (ranges := model.ranges.get(("survey", "search")[index])) is not None:
                graph = int8.quantize_graph(graph, ranges.numpy())
            stages[index] = OnnxStage(graph, ThreadAllocation(torch.get_num_threads()))
    pipeline = SearchPipeline(stages[0], stages[0], stages[1], model.spec.glimpse_side)
    class_weights = np.sqrt(compute_class_weights(dataset))
    for sample, frame in generate_large_frames(dataset, seed):
        if example := create_frame_example(pipeline, search_config, sample, frame, class_weights):
            yield example


def train_regions(
    model: SearchModel, dataset: Dataset, checkpoint: Path, limit: StageLimit, seed: int = 0
) -> None:
    """Set `model.regions`, unless the threshold rule earns more on frames not yet trained on.

    Each step adds one frame to the replay buffer. The small networks learn on the CPU.
    """
    torch.manual_seed(seed)
    networks = RegionNetworks(model.survey.trunk.channels[-1])
    target, optimizer = (
        copy.deepcopy(networks.policy),
        Optimizer(networks, _LEARNING_RATE, _WEIGHT_DECAY),
    )
    statistics = nn.ParameterDict({"advantage": nn.Parameter(torch.zeros(()), False)})
    parts: dict[str, Stateful] = {
        "regions": networks,
        "target": target,
        "optimizer": optimizer,
        "statistics": statistics,
    }
    loop = TrainingLoop(checkpoint, limit, parts)
    rng = np.random.default_rng([seed, loop.step])
    examples = generate_examples(model, dataset, int(rng.integers(1 << 31)))
    replay, policy = deque[FrameExample](maxlen=_REPLAY_CAPACITY), TorchStage(networks.policy)

    def play_policy(example: FrameExample, price: float, epsilon: float) -> tuple[Episode, Tensor]:
        """Also returns the context head's loss."""

        def choose_descents(states: Array, _: Array) -> Array:
            return (policy(states)[0].argmax(1) == DESCEND) | (rng.random(len(states)) < epsilon)

        counts = [networks.context(torch.from_numpy(x.features).float()) for x in example.levels]
        targets = torch.from_numpy(np.vstack([level.object_counts for level in example.levels]))
        loss = F.poisson_nll_loss(torch.cat(counts), targets, log_input=False)
        return play_episode(
            example, [x.detach().numpy() for x in counts], price, choose_descents
        ), loss

    for progress in loop:
        with loop.count_data_wait():
            replay.append(example := next(examples))
        price = model.spec.search.window_price
        no_context = [np.zeros_like(level.object_counts) for level in example.levels]
        rule_return = compute_return(
            play_episode(example, no_context, price, lambda _, gains: gains > 0)
        )
        advantage = compute_return(play_policy(example, price, 0)[0]) - rule_return
        statistics["advantage"].lerp_(torch.tensor(advantage), 1 - _ADVANTAGE_DECAY)
        for _ in range(_UPDATES_PER_FRAME):
            indices = rng.integers(len(replay), size=_FRAMES_PER_UPDATE)
            prices = [sample_log_uniform(_PRICE_RANGE, rng) for _ in indices]
            results = [
                play_policy(replay[i], p, _EPSILON) for i, p in zip(indices, prices, strict=True)
            ]
            td_loss, student_loss = compute_q_loss(networks.policy, target, [r[0] for r in results])
            context_loss = torch.stack([result[1] for result in results]).mean()
            optimizer.minimize_at_progress(td_loss + student_loss + context_loss, progress)
            for averaged, current in zip(
                target.parameters(), networks.policy.parameters(), strict=True
            ):
                averaged.data.lerp_(current.data, _POLYAK_RATE)
        loop.log(
            td_loss=td_loss,
            student_loss=student_loss,
            context_loss=context_loss,
            advantage=advantage,
        )
    is_better = loop.step >= _MIN_FRAMES and statistics["advantage"] > 0
    model.regions = networks.eval() if is_better else None
