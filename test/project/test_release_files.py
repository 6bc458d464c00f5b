"""What release 0.3.0 wrote still opens, with its values. Never regenerate it to pass a test."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import safetensors.numpy
import torch
from helpers import read_json_lines

import hrldet_ros
from hrldet_ros.config.model_directory import ModelDirectory
from hrldet_ros.models.search_model import SearchModel

STAGES = ("survey", "glimpse", "agent", "distill", "plan")
TRAIN_COMMAND = "train search dataset --from visdrone --survey-size 256 --seed 3 --minutes 0.01"
"""The command that started `unfinished_run`. Each stage has already used more than its time."""
ACCURACY_KEYS = (
    "frames", "scored_frames", "ap", "ap50", "ap75", "ap_small", "precision", "recall", "f1",
    "false_alarms_per_frame", "mean_iou", "trc_return", "trc_per_object",
)  # fmt: skip


@pytest.fixture(autouse=True)
def enter_release_directory(release_files, monkeypatch):
    monkeypatch.chdir(release_files)


@pytest.fixture
def run_directory(tmp_path):
    """A copy of the run that was interrupted in its last stage."""
    return shutil.copytree("unfinished_run", tmp_path / "run")


def read_json(path):
    return json.loads(Path(path).read_text())


def read_test_image():
    return cv2.imread("test_dataset/images/0000.png")


def read_network_weights(model_directory):
    tensors = safetensors.numpy.load_file(Path(model_directory, "model.safetensors"))
    return {name: tensor for name, tensor in tensors.items() if not name.startswith("extra.")}


def read_checkpoint(directory, stage):
    return torch.load(Path(directory, f"checkpoints/{stage}.pt"), map_location="cpu")


def get_update_count(checkpoint):
    """The updates that the stage's optimizer has applied. Without its state it restarts at 0."""
    return max(int(state["step"]) for state in checkpoint["parts"]["optimiser"]["state"].values())


def assert_contains(actual, expected, tolerance=0.0, path=""):
    """`actual` has every key and value of `expected`, at any depth. It may have further keys."""
    if isinstance(expected, dict):
        assert expected.keys() <= actual.keys(), path
        for key, value in expected.items():
            assert_contains(actual[key], value, tolerance, f"{path}/{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), path
        for index, value in enumerate(expected):
            assert_contains(actual[index], value, tolerance, f"{path}/{index}")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=tolerance, abs=tolerance), path
    else:
        assert actual == expected, path


def assert_same_results(actual_path, expected_path):
    expected_lines = read_json_lines(Path(expected_path))
    for line in expected_lines:
        del line["ms"]
    assert sum(len(line["detections"]) for line in expected_lines) >= 10
    assert_contains(read_json_lines(actual_path), expected_lines, tolerance=0.01)


def test_model_restores_every_setting_and_tensor():
    directory = ModelDirectory.find("./model")
    assert_contains(directory.spec.model_dump(mode="json"), read_json("model/model.json"))
    model = SearchModel.load(directory)
    restored = model.state_dict() | {f"extra.{name}": row for name, row in model.ranges.items()}
    for name, expected in safetensors.numpy.load_file("model/model.safetensors").items():
        np.testing.assert_array_equal(restored[name], expected, err_msg=name)


def test_model_reproduces_the_stored_detections(run_cli, tmp_path):
    arguments = ["--model", "model", "--runtime", "torch", "--out", tmp_path / "stills.jsonl"]
    run_cli("detect", "test_dataset/images", *arguments)
    assert_same_results(tmp_path / "stills.jsonl", "results/stills.jsonl")


def test_model_runs_in_int8_with_its_stored_ranges():
    detector = hrldet_ros.load("./model", runtime="onnx-int8")
    detections = detector(read_test_image(), conf=0.2)
    assert detector.runtime == "onnx-int8"
    for expected in read_json_lines(Path("results/stills.jsonl"))[0]["detections"]:
        same_label = np.array(detections.names) == expected["label"]
        pixel_errors = abs(detections.boxes[same_label] - expected["box"]).max(axis=1)
        assert pixel_errors.min() < 5, expected


def test_library_and_selector_reproduce_the_stored_routes(run_cli, tmp_path):
    """The library also lists both shipped models, under the digests that they had in 0.3.0."""
    arguments = ["--library", "router", "--runtime", "torch", "--out", tmp_path / "routed.jsonl"]
    run_cli("detect", "test_dataset/images", *arguments)
    assert_same_results(tmp_path / "routed.jsonl", "results/routed.jsonl")


@pytest.mark.parametrize(
    ("arguments", "stored_path"),
    [
        ("test_dataset --model model --runtime torch", "results/scores.json"),
        ("results/packed_bag --model model --runtime torch --no-follow", "results/scores.json"),
        ("results/annotated_bag --mode recorded", "results/recorded_scores.json"),
    ],
)
def test_evaluation_reproduces_the_stored_scores(arguments, stored_path, run_cli, tmp_path):
    run_cli("eval", *arguments.split(), "--json", tmp_path / "scores.json")
    actual, expected = (
        read_json(path)["runs"][0] for path in (tmp_path / "scores.json", stored_path)
    )
    assert expected["ap50"] > 0.8
    assert_contains(actual, {key: expected[key] for key in ACCURACY_KEYS}, tolerance=0.02)


def test_exported_labels_match_the_bag_that_they_came_from(run_cli, tmp_path):
    """The same model made the labels and the recorded detections, so they agree."""
    arguments = ["--labels", "results/exported/annotations.json", "--json", tmp_path / "a.json"]
    arguments += ["--mode", "recorded", "--detections", "/hrldet/search/detections"]
    run_cli("eval", "results/annotated_bag", *arguments)
    scores = read_json(tmp_path / "a.json")["runs"][0]
    label_count = sum(class_scores["labels"] for class_scores in scores["classes"].values())
    assert label_count == len(read_json("results/exported/annotations.json")["annotations"])
    assert scores["recall"] > 0.9


def test_unfinished_run_restores_every_stage(run_directory, run_cli):
    """With no time left no stage takes a step, so the result is the model that 0.3.0 saved."""
    run_cli(*TRAIN_COMMAND.split(), "--out", run_directory)
    actual_weights = read_network_weights(run_directory)
    for name, expected in read_network_weights("model").items():
        np.testing.assert_array_equal(actual_weights[name], expected, err_msg=name)
    expected_settings = read_json("model/model.json")
    del expected_settings["int8"]  # Calibration decides it again.
    assert_contains(read_json(run_directory / "model.json"), expected_settings)


def test_unfinished_stages_continue_with_their_optimizer_state(run_directory, run_cli, monkeypatch):
    """A checkpoint from the middle of a stage differs from its last one only in these two keys."""
    monkeypatch.setattr("hrldet_ros.training.engine.steps._CPU_BATCH_PIXELS", 2 * 256**2)
    monkeypatch.setattr("hrldet_ros.training.run.calibrate_int8", lambda *_: None)  # It is slow.
    for stage in STAGES:
        checkpoint = read_checkpoint(run_directory, stage) | {"done": False, "seconds": 0.0}
        torch.save(checkpoint, run_directory / f"checkpoints/{stage}.pt")
    run_cli(*TRAIN_COMMAND.split(), "--out", run_directory)
    for stage in STAGES:
        before, after = (read_checkpoint(path, stage) for path in ("unfinished_run", run_directory))
        assert after["done"] and after["step"] > before["step"], stage
        assert before["parts"].keys() == after["parts"].keys(), stage
        assert get_update_count(after) > get_update_count(before), stage
    assert hrldet_ros.load(run_directory, "torch")(read_test_image()).labels == ("car", "boat")


def test_unfinished_run_is_protected_from_another_command(run_directory, run_cli):
    command = TRAIN_COMMAND.replace("--seed 3", "--seed 4").split()
    assert "seed" in run_cli(*command, "--out", run_directory, status=2)
    for stored_path in Path("unfinished_run/checkpoints").iterdir():
        actual_path = run_directory / "checkpoints" / stored_path.name
        assert actual_path.read_bytes() == stored_path.read_bytes(), stored_path.name
