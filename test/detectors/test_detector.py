"""The shipped model on the CPU runtimes."""

import json
import shutil
import subprocess
import sys

import cv2
import numpy as np
import pytest
from helpers import assert_detections_similar, create_sample

import hrldet_ros
from hrldet_ros import HrldetError
from hrldet_ros.config.model_directory import SHIPPED_DIRECTORY, ModelDirectory
from hrldet_ros.config.run_settings import RunSettings
from hrldet_ros.data.synthetic_scene import SyntheticScene
from hrldet_ros.evaluation.jobs import EvaluationJob, run_evaluation
from hrldet_ros.evaluation.matching import match_detections
from hrldet_ros.ops import boxes as bx


def test_accuracy_and_search_on_the_validation_set(data_directory):
    metrics = run_evaluation(EvaluationJob(data_directory / "visdrone", RunSettings())).metrics
    assert metrics["ap50"] >= 0.33
    assert metrics["ap"] >= 0.16
    assert metrics["search_triggered"] >= 0.95
    # An agent that always triggers at once averages 1 step, and one that never does `max_steps`.
    assert 1.05 < metrics["search_steps"] < 0.9 * ModelDirectory.find("visdrone").spec.max_steps
    assert metrics["searched_iou"] > metrics["seed_iou"]


@pytest.fixture(scope="module")
def torch_detector():
    return hrldet_ros.load(runtime="torch", policy="student")


def test_onnx_and_torch_agree(fp32_detector, torch_detector, aerial_image):
    for image in (aerial_image, aerial_image[101:, 233:1200]):
        assert_detections_similar(fp32_detector(image), torch_detector(image, 0.25), 0.98, 0.01)


def test_the_student_takes_the_actions_of_its_teacher(torch_detector, aerial_image):
    teacher = hrldet_ros.load(runtime="torch", policy="teacher")
    actual, expected = (model(aerial_image).trace.actions for model in (torch_detector, teacher))
    assert (actual == expected).all(1).mean() > 0.8


def test_conf_does_not_change_the_detections_above_it(detector, aerial_image):
    unfiltered, filtered = detector(aerial_image, 0.0), detector(aerial_image, 0.4)
    assert len(unfiltered) > len(filtered) > 0
    assert unfiltered[unfiltered.scores >= 0.4].records() == filtered.records()


@pytest.mark.parametrize("scale", [0.8, 2.5])
def test_boxes_are_in_frame_pixels(detector, scale):
    view = SyntheticScene().render_view(0.5)
    detections = detector(cv2.resize(view.image, None, fx=scale, fy=scale), 0.5)
    _, ious = bx.find_best_matches(detections.boxes / scale, view.boxes)
    assert np.median(ious) > 0.7


@pytest.mark.parametrize("shape", [(1, 1), (7, 3000), (3000, 7), (480, 640)])
def test_a_blank_frame_of_any_shape_has_no_detections(detector, shape):
    assert len(detector(np.full((*shape, 3), 90, np.uint8))) == 0


@pytest.mark.parametrize(
    "image", [None, np.zeros((9, 9)), np.zeros((9, 9, 3), float), np.zeros((0, 9, 3), np.uint8)]
)
def test_input_that_is_not_a_bgr_array_is_rejected(detector, image):
    with pytest.raises(HrldetError, match="uint8 BGR"):
        detector(image)


def test_the_vehicles_of_the_synthetic_scene_are_detected(detector):
    view = SyntheticScene().render_view(0.3)
    rows = zip(map(detector.labels.index, view.labels), *view.boxes.T, strict=True)
    matching = match_detections(detector(view.image), create_sample(list(rows)))
    is_false_positive, is_missed = matching.compute_error_masks(0.3)
    assert is_missed.mean() < 0.2
    assert is_false_positive.mean() < 0.2


def test_a_cached_export_runs_without_torch(detector):
    code = "import sys, hrldet_ros; hrldet_ros.load(runtime='onnx-int8'); "
    code += "sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_an_invalid_model_directory_is_explained(tmp_path):
    with pytest.raises(HrldetError, match=r"neither a shipped model \(.*visdrone"):
        hrldet_ros.load("visdorne")
    directory = shutil.copytree(SHIPPED_DIRECTORY / "visdrone", tmp_path / "model")
    (directory / "model.safetensors").write_bytes(b"truncated")
    with pytest.raises(HrldetError, match=r"model\.safetensors is damaged"):
        hrldet_ros.load(directory, "torch")
    (directory / "model.json").write_text(json.dumps({"labels": ["a"], "max_step": 3}))
    with pytest.raises(HrldetError, match="nearest valid one is max_steps"):
        hrldet_ros.load(directory)
