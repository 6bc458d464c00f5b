"""INT8 quantization on ONNX Runtime. test_export_failures.py covers ranges that are wrong."""

import json
import shutil

import numpy as np
import onnx
import safetensors.numpy
from onnx import numpy_helper

import hrldet_ros
from hrldet_ros.config.model_directory import SHIPPED_DIRECTORY, ModelDirectory
from hrldet_ros.ops import boxes as bx
from hrldet_ros.runtime.cache import ArtifactCache
from hrldet_ros.runtime.stages import get_model_cache_key


def test_int8_detections_match_fp32(detector, fp32_detector, aerial_image):
    assert (detector.runtime, fp32_detector.runtime) == ("onnx-int8", "onnx")
    actual, expected = detector(aerial_image, 0.4), fp32_detector(aerial_image)
    matches, ious = bx.find_best_matches(actual.boxes, expected.boxes)
    assert len(actual) > 10
    assert np.median(ious) > 0.9
    assert np.median(abs(actual.scores - expected.scores[matches])) < 0.03


def test_no_pair_of_products_overflows_int16_and_the_input_stays_uint8(detector):
    cache_key = get_model_cache_key(ModelDirectory.find("visdrone"), "student")
    for name in ("survey.onnx", "search.onnx"):
        graph = onnx.load(ArtifactCache("student-int8", cache_key).find_artifact(name)).graph
        constants = {c.name: numpy_helper.to_array(c) for c in graph.initializer}
        weights = [constants[n.input[3]] for n in graph.node if n.op_type == "QLinearConv"]
        dense = [w.astype(int) for w in weights if w.shape[1] > 1]
        assert len(dense) > 15
        assert max(abs(w[:, ::2] + w[:, 1::2]).max() for w in dense) * 255 < 2**15
        assert [n.op_type for n in graph.node if "pixels" in n.input] == ["Reshape"]


def test_a_model_without_a_planner_or_ranges_runs_in_fp32_without_zooms(aerial_image, tmp_path):
    directory = shutil.copytree(SHIPPED_DIRECTORY / "visdrone", tmp_path / "model")
    spec = json.loads((directory / "model.json").read_text())
    spec = {key: value for key, value in spec.items() if key not in ("planner", "int8", "overhead")}
    (directory / "model.json").write_text(json.dumps(spec | {"search": {"glimpses": 15}}))
    weights = safetensors.numpy.load_file(directory / "model.safetensors")
    weights = {k: v for k, v in weights.items() if not k.startswith(("planner.", "extra."))}
    safetensors.numpy.save_file(weights, directory / "model.safetensors")
    detections = hrldet_ros.load(directory, "onnx-int8")(aerial_image)
    assert (detections.runtime, detections.work.windows, detections.work.glimpses) == (
        "onnx",
        0,
        15,
    )
    assert len(detections) > 10
