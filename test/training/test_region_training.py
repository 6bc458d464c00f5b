"""The frames, episodes and learning of the region policy."""

import copy
from dataclasses import replace
from itertools import islice

import cv2
import numpy as np
import pytest
import torch

import hrldet_ros
from hrldet_ros.config.model_directory import ModelDirectory
from hrldet_ros.data.datasets.dataset import Dataset, Sample
from hrldet_ros.data.datasets.formats import read_dataset
from hrldet_ros.detectors.search.region_grid import create_levels
from hrldet_ros.detectors.search.regions import WINDOW_MS
from hrldet_ros.models.region_policy import RegionPolicy
from hrldet_ros.models.search_model import SearchModel
from hrldet_ros.structures.region_state import CANDIDATE_EVIDENCE_SIZE, CONTEXT_SIZE, DESCEND
from hrldet_ros.training.data import large_frames
from hrldet_ros.training.data.region_examples import FrameExample, LevelExample
from hrldet_ros.training.engine.loop import StageLimit
from hrldet_ros.training.engine.stage_allocation import allocate_minutes
from hrldet_ros.training.run import train_search
from hrldet_ros.training.trainers import regions


@pytest.fixture
def small_frames(monkeypatch):
    monkeypatch.setattr(large_frames, "_SIDE_RANGE", (2049, 2100))
    monkeypatch.setattr(large_frames, "_STRIP_PROBABILITY", 0)


def create_example(rng, channels=128):
    """The features mark half of the first level's regions. A descent into any of them loses 0.5,
    but the marked ones' children gain 1 each. The threshold rule cannot know that."""
    first, last = create_levels((2800, 1300), 736)
    is_marked, levels = rng.random(first.region_count) < 0.5, []
    for grid, marks in ((first, is_marked), (last, is_marked[last.find_parents(first)])):
        evidence = np.zeros((grid.region_count, CANDIDATE_EVIDENCE_SIZE), "f4")
        features, counts = (np.tile(marks[:, None], n) for n in (channels, CONTEXT_SIZE))
        observed = evidence, grid.origins + 1, features.astype("f2"), counts.astype("f4")
        rewards = np.zeros(grid.region_count), marks * 1.0 if grid is last else -0.5 + 0 * marks
        levels.append(LevelExample(grid, grid.scale / 2, *observed, *rewards))
    return FrameExample(levels, evidence)


def test_labels_of_composed_frames_lie_on_their_objects(tmp_path, small_frames):
    image, boxes = np.zeros((300, 400, 3), np.uint8), [(40, 50, 70, 80), (300, 200, 340, 230)]
    cv2.imwrite(tmp_path / "empty.png", image)
    for x1, y1, x2, y2 in boxes:
        image[y1:y2, x1:x2] = 255
    cv2.imwrite(tmp_path / "objects.png", image)
    samples = [
        Sample.from_rows(tmp_path / f"{name}.png", (400, 300), rows, name)
        for name, rows in (("empty", []), ("objects", [(0, *box) for box in boxes]))
    ]
    frames = islice(large_frames.generate_large_frames(Dataset(("a",), tuple(samples)), 0), 12)
    label_counts = []
    for sample, frame in frames:
        assert frame.shape[1::-1] == tuple(sample.size)
        means = [frame[y1:y2, x1:x2].mean() for x1, y1, x2, y2 in sample.boxes.round().astype(int)]
        assert sum(mean < 120 for mean in means) <= 0.05 * len(means)
        label_counts.append(len(means))
    assert min(label_counts) <= 2 < 20 < max(label_counts)


def test_an_episode_opens_only_the_children_of_descended_regions():
    example = create_example(np.random.default_rng(0))
    contexts = [level.object_counts for level in example.levels]

    def choose_first(states, _):
        return np.arange(len(states)) == 0

    episode = regions.play_episode(example, contexts, 0.1, choose_first)
    assert episode.parents.tolist() == [-1] * example.levels[0].grid.region_count + [0] * 4
    expected = example.levels[1].descend_gains[0] - 0.5 - 2 * 0.1 * WINDOW_MS
    assert regions.compute_return(episode) == pytest.approx(expected)


def test_the_td_target_of_a_descent_sums_its_childrens_values():
    torch.manual_seed(0)
    policy, example = RegionPolicy(), create_example(np.random.default_rng(0))
    for head, bias in ((policy.value, [np.arcsinh(2)]), (policy.advantage, [0, 0, 0])):
        head.weight.data.zero_()
        head.bias.data.copy_(torch.tensor(bias))  # Every Q-value is 2.
    contexts = [level.object_counts for level in example.levels]
    episode = regions.play_episode(example, contexts, 0.1, lambda s, _: np.ones(len(s), bool))
    rewards, is_child = np.full_like(episode.rewards, 2), episode.parents >= 0
    rewards[:, DESCEND] -= 2 * np.bincount(episode.parents[is_child], minlength=len(rewards))
    episodes = [episode._replace(rewards=rewards)] * 2
    assert regions.compute_q_loss(policy, copy.deepcopy(policy), episodes)[0] < 1e-6


def test_the_policy_learns_a_delayed_reward_from_context(monkeypatch, tmp_path):
    rng, model = np.random.default_rng(0), SearchModel(ModelDirectory.find("visdrone").spec)
    monkeypatch.setattr(
        regions, "generate_examples", lambda *_: iter(lambda: create_example(rng), 0)
    )
    monkeypatch.setattr(regions, "_UPDATES_PER_FRAME", 8)
    monkeypatch.setattr(regions, "_FRAMES_PER_UPDATE", 2)
    for _ in range(2):  # The second call finds the stage finished.
        model.regions = None
        regions.train_regions(model, None, tmp_path / "regions.pt", StageLimit(steps=25))
    example = create_example(rng)
    contexts = [level.object_counts for level in example.levels]

    def choose_greedily(states, _):
        return model.regions.policy(torch.from_numpy(states))[0].argmax(1).numpy() == DESCEND

    episode = regions.play_episode(example, contexts, 0.05, choose_greedily)
    assert episode.descends[~episode.is_final].tolist() == (contexts[0][:, 0] > 0).tolist()


@pytest.mark.parametrize("is_accepted", [True, False])
def test_a_run_keeps_its_policy_only_if_it_beats_the_rule(
    is_accepted, small_dataset, small_frames, monkeypatch, tmp_path
):
    returns = iter([0.0, 1.0 if is_accepted else -1.0])  # The rule's, then the policy's.
    monkeypatch.setattr(regions, "compute_return", lambda _: next(returns))
    monkeypatch.setattr(regions, "_MIN_FRAMES", 1)
    start, dataset = ModelDirectory.find("visdrone"), read_dataset(small_dataset, "train")
    dataset = replace(dataset, labels=start.spec.labels)
    train_search(dataset, start.spec, tmp_path, {"regions": StageLimit(steps=1)}, start, "cpu")
    detector = hrldet_ros.load(tmp_path, "torch", windows=12)
    assert detector.spec.regions == is_accepted
    assert detector(np.zeros((300, 2100, 3), np.uint8)).work.windows <= 12


def test_only_a_long_run_has_the_stage():
    assert "regions" not in allocate_minutes(5)
    limits = allocate_minutes(30)
    assert limits["regions"].minutes > 2
    assert sum(limit.minutes for limit in limits.values()) == pytest.approx(30)
