"""Agents, observations and trajectories with known values."""

import torch

from hrldet_ros.config.model_directory import ModelSpec
from hrldet_ros.models.actions import BoxActions
from hrldet_ros.models.agent import Agent, Trajectories
from hrldet_ros.models.glimpse import BoxPool, Observation
from hrldet_ros.structures.trace import ACTIONS

LABEL = torch.tensor([[0.5, 0.5, 0.4, 0.4]])
MATCHED = torch.tensor([True])
FEATURE_SIZE = 64


def create_agent(**settings):
    return Agent(FEATURE_SIZE, ModelSpec(**{"labels": ["a"], "max_steps": 8} | settings))


def create_random_observation(count):
    proposals, maps = LABEL.repeat(count, 1), torch.randn(count, 36, FEATURE_SIZE)
    predicted_boxes = proposals + 0.03 * torch.randn(count, 4)
    features = BoxPool(48)(maps, proposals)
    return Observation(maps, None, features, proposals, predicted_boxes, torch.rand(count, 1))


def create_trajectory(start_box, action_names):
    """One search that takes the named actions. Its predicted box is `LABEL`."""
    actions = torch.tensor([[ACTIONS.index(name) for name in action_names]])
    path = [torch.tensor([start_box])]
    for action in actions.T:
        path.append(BoxActions()(path[-1], action, LABEL))
    features = torch.zeros(1, len(path), FEATURE_SIZE)
    mask = torch.ones(1, len(action_names), len(ACTIONS), dtype=torch.bool)
    return Trajectories(torch.stack(path, 1), actions, features, mask, LABEL, torch.ones(1, 1))
