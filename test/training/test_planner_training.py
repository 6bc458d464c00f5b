"""The planner's training targets and its training."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import create_sample

from hrldet_ros.config.model_directory import ModelDirectory
from hrldet_ros.data.datasets.formats import read_dataset
from hrldet_ros.models.planner import Planner
from hrldet_ros.models.search_model import SearchModel
from hrldet_ros.training.engine.logger import read_log
from hrldet_ros.training.engine.loop import StageLimit
from hrldet_ros.training.trainers.planner import compute_box_utility, train_planner


def test_box_utility_matches_computed_values():
    sample = create_sample([[1, 0, 0, 10, 10], [-1, 90, 90, 200, 200]])
    boxes = np.float32([(0, 0, 10, 7), (0, 0, 10, 10), (50, 50, 60, 60), (95, 95, 99, 99)])
    scores = np.float32([(0.1, 0.8), (0, 0.5), (0.4, 0), (0.9, 0)])
    # A match of IoU and quality 0.7, a duplicate, a false positive, and a box in an ignored region.
    expected = [2 * (2 * 0.8 * 0.7 - 0.64) - 0.01, -2 * 0.25, -0.16, 0]
    actual = compute_box_utility(boxes, scores, sample, np.array([1, 2]))
    assert actual == pytest.approx(expected, abs=1e-6)


def test_training_lowers_each_loss_of_a_new_planner(small_dataset, tmp_path):
    torch.manual_seed(0)
    dataset = read_dataset(small_dataset, "val")
    model = SearchModel.load(ModelDirectory.find("visdrone").with_search_settings(survey_size=416))
    model.planner = Planner(len(dataset.labels))
    one_image = replace(dataset, samples=dataset.samples[:1])
    train_planner(model, one_image, tmp_path / "planner.pt", StageLimit(steps=20))
    first, *_, last = read_log(tmp_path / "planner.jsonl")
    for name, max_ratio in {"zoom_loss": 0.5, "glimpse_loss": 0.97, "score_loss": 0.5}.items():
        assert last[name] < max_ratio * first[name]
