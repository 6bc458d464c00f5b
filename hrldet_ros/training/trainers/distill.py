"""Stage 4: train the student to match the ODE's final state, on the student's own searches."""

from pathlib import Path

import torch
from torch.nn import functional as F

from hrldet_ros.models.search_model import SearchModel
from hrldet_ros.training.data.proposals import ProposalSampler
from hrldet_ros.training.engine.loop import StageLimit, TrainingLoop
from hrldet_ros.training.engine.optimizer import Optimizer
from hrldet_ros.training.rl.rewards import is_taken
from hrldet_ros.training.rl.values import compute_log_policy

_UPDATES_PER_ROUND = 8  # Glimpses and the ODE cost far more than an update.
_EPSILON, _JITTER = 0.2, 0.03
_TEMPERATURE = torch.tensor(0.05)  # About the gap between a good action and the next best.
_PRESET_SETTINGS = {"flight": (16, 3e-3), "large": (16, 3e-3), "paper": (1, 3e-4)}
"""Images in a round, and the learning rate."""


def distill_student(
    model: SearchModel, sampler: ProposalSampler, checkpoint: Path, limit: StageLimit, seed: int
) -> None:
    agent, (image_count, learning_rate) = model.agent, _PRESET_SETTINGS[model.spec.preset]
    # Initialize the student as one Euler step of the teacher's vector field.
    agent.student.load_state_dict(agent.teacher.state_dict(), strict=False)
    optimizer = Optimizer(agent.student, learning_rate, 0.0)
    loop = TrainingLoop(checkpoint, limit, {"student": agent.student, "optimiser": optimizer}, seed)
    for progress in loop:
        with torch.no_grad():
            observation, _, _ = sampler.sample_observations(image_count, _JITTER)
            trajectories = agent.run_search(model.glimpse, observation, agent.student, _EPSILON)
            columns = *agent.rebuild_encoder_inputs(trajectories), trajectories.action_mask
            step_mask = is_taken(trajectories.actions)
            states, previous, mask = (column[step_mask] for column in columns)
            target = agent.teacher(states, previous)
            policy = compute_log_policy(agent.compute_q_values(target, mask), _TEMPERATURE).exp()
        for _ in range(_UPDATES_PER_ROUND):
            evolved = agent.student(states, previous)
            log_policy = compute_log_policy(agent.compute_q_values(evolved, mask), _TEMPERATURE)
            state_loss = F.mse_loss(evolved, target)
            policy_loss = F.kl_div(log_policy, policy, reduction="batchmean")
            optimizer.minimize_at_progress(state_loss + policy_loss, progress)
        agreement = (log_policy.argmax(1) == policy.argmax(1)).float().mean()
        loop.log(state_loss=state_loss, policy_loss=policy_loss, agreement=agreement)
