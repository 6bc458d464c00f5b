"""Stage 3: train the agent and its encoder as a dueling double DQN."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from hrldet_ros.models.agent import Trajectories
from hrldet_ros.models.glimpse import Observation
from hrldet_ros.models.search_model import SearchModel
from hrldet_ros.structures.trace import TRIGGER
from hrldet_ros.training.engine import distributed
from hrldet_ros.training.engine.loop import Parts, StageLimit, TrainingLoop, interpolate_cosine
from hrldet_ros.training.engine.method import AgentMethod
from hrldet_ros.training.engine.optimizer import Optimizer
from hrldet_ros.training.rl.objective import Experience, Objective
from hrldet_ros.training.rl.replay_buffer import PrioritizedReplayBuffer
from hrldet_ros.training.rl.rewards import is_taken

SampleObservations = Callable[[int, float], tuple[Observation, Tensor, Tensor]]
"""The signature of `ProposalSampler.sample_observations`."""
_MAX_WARM_UP_FRACTION = 0.25  # Of the stage, so that a short run still learns.


def train_agent(
    model: SearchModel,
    sample_observations: SampleObservations,
    checkpoint: Path,
    limit: StageLimit,
    method: AgentMethod,
    seed: int = 0,
) -> None:
    objective = Objective(model.agent, method)
    agent, auxiliary = model.agent, objective.auxiliary
    distributed.average_tensors([parameter.data for parameter in auxiliary.parameters()])
    optimizer = Optimizer(agent, method.learning_rate, method.weight_decay)
    auxiliary_optimizer = Optimizer(auxiliary, method.learning_rate, method.weight_decay)
    parts: Parts = {"agent": agent, "target": objective.target}
    parts |= {"optimiser": optimizer, "aids": auxiliary, "aids_optimiser": auxiliary_optimizer}
    loop, is_warm = TrainingLoop(checkpoint, limit, parts, seed), False
    capacity = method.replay_capacity // agent.max_steps
    replay_buffer = PrioritizedReplayBuffer(capacity, agent.max_steps, optimizer.device)

    @torch.no_grad()
    def collect_trajectories(progress: float) -> None:
        phase = progress if "curriculum" in method else 0.5
        jitter, epsilon = (interpolate_cosine(*x, phase) for x in (method.jitter, method.epsilon))
        observation, labels, matched = sample_observations(method.images_per_round, jitter)
        trajectories = agent.run_search(model.glimpse, observation, agent.teacher, epsilon)
        rewards, actions = objective.reward(trajectories, labels, matched), trajectories.actions
        replay_buffer.add_trajectories([*trajectories, rewards, labels, matched], is_taken(actions))
        loop.log(reward=rewards.sum(1).mean(), moves=(actions != TRIGGER).sum() / len(labels))

    for progress in loop:
        if not is_warm or loop.step % method.updates_per_round == 0:
            collect_trajectories(progress)
        if not is_warm:
            is_filled = replay_buffer.step_count >= method.warm_up_steps
            is_ready = is_filled or progress >= _MAX_WARM_UP_FRACTION
            if not (is_warm := distributed.broadcast_from_rank_zero(is_ready.__bool__)):
                continue
        beta = float(np.interp(progress, (0, 1), method.beta))
        columns, indices, weights = replay_buffer.sample_steps(method.batch_size, beta)
        batch = Experience(Trajectories(*columns[:-3]), *columns[-3:])
        terms, errors = objective(batch, indices[:, 1], weights)
        loss = torch.stack([*terms.values()]).sum()
        optimizer.minimize_at_progress(loss, progress, [auxiliary_optimizer])
        if "priorities" in method:
            replay_buffer.update_priorities(indices, errors)
        objective.update_target(loop.step)
        loop.log(**terms)
        if "temperature" in method:
            loop.log(temperature=objective.temperature)
