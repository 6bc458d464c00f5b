"""Rewards, the selector network, and the `train detector` and `train router` commands."""

import shutil
from typing import get_args

import numpy as np
import pytest
import torch
from helpers import create_detections, create_sample, write_library

import hrldet_ros
from hrldet_ros.config.choices import Extractor
from hrldet_ros.config.library import Library
from hrldet_ros.config.model_directory import ModelSpec
from hrldet_ros.config.selector_directory import SelectorSpec
from hrldet_ros.models.search_model import SearchModel
from hrldet_ros.models.selector import ResidualBlock, Selector
from hrldet_ros.training.data.library_results import LibraryResults, collect_results, compute_reward
from hrldet_ros.training.engine.loop import StageLimit
from hrldet_ros.training.router_training import select_held_out
from hrldet_ros.training.trainers import selector as trainers

TWO_ENTRIES = {"a": {}, "b": {}}


def test_rewards_match_known_values():
    sample = create_sample([[0, x, 0, x + 10, 10] for x in (0, 20, 40, 60)])
    detections = create_detections([[0, 0, 10, 10], [90, 0, 99, 10]], [0.9, 0.5])
    assert compute_reward("trc-paper", detections, sample) == pytest.approx(100 * (0.4 - 3 * 0.75))
    assert compute_reward("trc", detections, sample) == pytest.approx(100 * (0.4 - 0.75 * 0.75))
    assert compute_reward("confidence", detections, sample) == pytest.approx(70)
    assert compute_reward("map", detections, sample) == pytest.approx(100 * 26 / 101)
    assert compute_reward("trc", create_detections([]), create_sample([])) == 0


def test_paper_selector_size_and_downsampling_block():
    selector = Selector(SelectorSpec(size="paper", entries=TWO_ENTRIES))
    assert sum(p.numel() for p in selector.parameters()) == pytest.approx(3.04e6, rel=0.1)
    output = ResidualBlock(4, 6, True, "post-norm")(5 + torch.randn(2, 4, 8, 8))
    assert output.shape == (2, 6, 4, 4)
    torch.testing.assert_close(output.mean((1, 2, 3)), torch.zeros(2))


def test_dqn_target_and_target_network_update():
    rewards, next_q_values = torch.tensor([1.0]), torch.tensor([[2.0, 10.0]])
    assert trainers.compute_dqn_target(rewards, next_q_values, 0.99) == 10.9
    target, online = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)
    torch.nn.init.ones_(target.bias), torch.nn.init.zeros_(online.bias)
    trainers.update_target_network(target, online, 0.1)
    assert target.bias.item() == pytest.approx(0.1)


@pytest.mark.parametrize(
    ("method", "extractor"), [*(("all", e) for e in get_args(Extractor)), ("dqn", "post-norm")]
)
def test_selector_learns_the_entry_with_the_highest_reward(method, extractor, tmp_path):
    torch.manual_seed(0)
    is_bright = np.arange(40) % 2
    noise = np.random.default_rng(0).integers(0, 30, (40, 128, 128, 3))
    thumbnails = (noise + 200 * is_bright[:, None, None, None]).astype(np.uint8)
    data = trainers.SelectorTrainingSet(thumbnails, 50 * np.eye(2)[is_bright], np.full(40, 1 / 40))
    selector = Selector(SelectorSpec(extractor=extractor, entries=TWO_ENTRIES))
    if method == "dqn":
        settings = trainers.DqnSettings(capacity=200, batch_size=16, learning_rate=1e-3)
        trainers.train_by_dqn(selector, data, tmp_path / "s.pt", StageLimit(steps=120), 0, settings)
    else:
        trainers.train_by_regression(selector, data, tmp_path / "s.pt", StageLimit(steps=16), 0)
    assert selector(torch.from_numpy(thumbnails))[0].argmax(1).tolist() == is_bright.tolist()


def test_selector_ignores_the_entries_of_the_other_modality(tmp_path):
    torch.manual_seed(0)
    thumbnails = np.random.default_rng(0).integers(0, 256, (8, 128, 128, 3), np.uint8)
    rewards = np.tile([[0, 30, np.nan, np.nan], [np.nan, np.nan, -50, -80]], (4, 1))
    data = trainers.SelectorTrainingSet(thumbnails, rewards, np.full(8, 1 / 8))
    selector = Selector(SelectorSpec(entries={name: {} for name in "abcd"}))
    trainers.train_by_regression(selector, data, tmp_path / "s.pt", StageLimit(steps=16), 0)
    (q_values,) = selector(torch.from_numpy(thumbnails))
    assert data.compute_chosen_rewards(np.arange(8), q_values).tolist() == [30, -50] * 4


def test_pooled_reward_gives_every_missed_object_the_same_weight():
    samples = [create_sample([[0, 20 * i, 0, 20 * i + 9, 9] for i in range(n)]) for n in (1, 3)]
    results = LibraryResults(np.empty(0), samples, [[create_detections([])]] * 2, np.ones((2, 1)))
    assert results.compute_rewards("trc").tolist() == [[-75], [-75]]
    assert results.compute_rewards("trc-pooled", 0.5).tolist() == [[-38], [-113]]


def test_detections_are_cached_by_image_and_detector_identity(tmp_path):
    calls = []

    def fake_detector(image, conf):
        calls.append(image.sum())
        return create_detections([0, 0, 9, 9])

    fake_detector.name, fake_detector.labels = "a", ("car", "bus")
    views = [(np.full((9, 9, 3), value, np.uint8), create_sample([])) for value in (0, 1)]
    first, second = (
        collect_results([fake_detector], {"a": 1}, iter(views), 2, tmp_path) for _ in range(2)
    )
    assert len(calls) == 2
    np.testing.assert_allclose(first.compute_rewards("trc", 2.0), -90 - 2 * second.ms, atol=1e-3)
    collect_results([fake_detector], {"a": "other weights"}, iter(views), 2, tmp_path)
    assert len(calls) == 4


def test_selector_trains_only_on_groups_that_the_detectors_held_out(dataset, tmp_path):
    held_out = (dataset.samples[0].group,)
    SearchModel(ModelSpec(labels=dataset.labels, held_out=held_out)).save(tmp_path / "model")
    library = Library.find(write_library(tmp_path, kind="search", model=str(tmp_path / "model")))
    assert {sample.group for sample in select_held_out(dataset, library).samples} == set(held_out)
    other_dataset = dataset.exclude_groups(held_out)
    assert len(select_held_out(other_dataset, library).samples) == len(other_dataset.samples) > 0


def test_trained_library_and_router_load_after_a_move(
    run_cli, ultralytics, dataset_directory, aerial_image, tmp_path
):
    detectors, options = tmp_path / "detectors", ["--size", 64, "--minutes", 0.02]
    options += ["--specialist", "Heavy"]
    run_cli("train", "detector", dataset_directory, "--out", detectors, *options)
    images = dataset_directory / "images"
    assert "train router" in run_cli("detect", images, "--library", detectors, status=2)
    command = ["train", "router", detectors, dataset_directory, "--out", tmp_path / "router"]
    assert "the oracle" in run_cli(*command, "--views", 6, "--minutes", 0.01)
    assert "finished selector" in run_cli(*command, status=2)

    moved = tmp_path.rename(tmp_path.with_name("moved_with_its_detectors"))
    router = hrldet_ros.load_library(moved / "router", "torch")
    assert list(router(aerial_image).route.q_values) == ["generalist", "Heavy"]
    shutil.copyfile(moved / "detectors/1-specialist.pt", moved / "detectors/0-generalist.pt")
    with pytest.raises(hrldet_ros.HrldetError, match="generalist has weights"):
        hrldet_ros.load_library(moved / "router")
