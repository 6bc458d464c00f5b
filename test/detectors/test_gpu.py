"""Tests on a real GPU. They need no ROS and no data, and `benchmarks/gpu.py` runs them."""

import importlib.util

import pytest
from helpers import assert_detections_similar, save_untrained_model, write_library

import hrldet_ros
from hrldet_ros.data.datasets.dataset import Dataset, Sample
from hrldet_ros.data.synthetic_scene import VIEW_SIZE, SyntheticScene
from hrldet_ros.io.images import write_image
from hrldet_ros.ops import boxes as bx
from hrldet_ros.runtime import selection
from hrldet_ros.runtime.samples import create_synthetic_frames

pytestmark = pytest.mark.skipif(
    bool(selection.describe_missing_requirement("cuda")), reason="no CUDA device"
)
needs_tensorrt = pytest.mark.skipif(
    bool(selection.describe_missing_requirement("tensorrt")), reason="no TensorRT"
)


def assert_matches_cpu(detector):
    """Each size has enough frames to capture its graph, and then to replay it on new input."""
    reference = hrldet_ros.load(runtime="torch")
    no_zoom = reference.spec.search.with_changes("test", zooms=0)  # Rounding can move a window.
    frames = create_synthetic_frames((1920, 1080), 5) + create_synthetic_frames((1280, 720), 4)
    for frame in frames:
        expected = reference(frame, search_config=no_zoom)
        assert_detections_similar(expected, detector(frame, 0.2, search_config=no_zoom))
        ious = bx.find_best_matches(reference(frame, 0.4).boxes, detector(frame, 0.2).boxes)[1]
        assert (ious > 0.7).mean() >= 0.9


def test_the_cuda_graph_matches_the_cpu():
    assert_matches_cpu(hrldet_ros.load(runtime="cuda"))


def test_the_teacher_on_cuda_matches_the_cpu():
    (frame,) = create_synthetic_frames(VIEW_SIZE, 1)
    on_cpu, on_gpu = (hrldet_ros.load(runtime=r, policy="teacher") for r in ("torch", "cuda"))
    assert_detections_similar(on_cpu(frame), on_gpu(frame, 0.2))


@needs_tensorrt
@pytest.mark.parametrize("builder", ["tensorrt", "torch2trt"])
def test_engines_match_the_cpu(run_cli, builder, tmp_path, monkeypatch):
    if builder == "torch2trt" and not importlib.util.find_spec("torch2trt"):
        pytest.skip("no torch2trt")
    monkeypatch.setenv("HRLDET_CACHE", str(tmp_path / "cache"))
    run_cli("export", "visdrone", "--out", tmp_path, "--format", builder)
    detector = hrldet_ros.load()
    assert_matches_cpu(detector)
    detections = detector(create_synthetic_frames((1920, 1080), 1)[0])
    assert (detector.runtime, detections.runtime, detections.suggestion) == (
        "tensorrt",
        "tensorrt",
        "",
    )


@needs_tensorrt
def test_an_ultralytics_entry_uses_its_engine(run_cli, ultralytics, tmp_path):
    save_untrained_model(ultralytics, "yolo11n", tmp_path / "model.pt")
    library_path = write_library(tmp_path, kind="ultralytics", weights="model.pt", size=320)
    run_cli(
        "export", library_path, "--out", tmp_path, "--format", "tensorrt", "--precision", "fp32"
    )
    detections = hrldet_ros.load_library(library_path)(
        create_synthetic_frames((1920, 1080), 1)[0], 0.0
    )
    assert len(detections)
    assert detections.runtime == "ultralytics engine"


def test_training_with_mixed_precision_lowers_the_loss(tmp_path):
    from hrldet_ros.config.model_directory import ModelDirectory
    from hrldet_ros.training import run
    from hrldet_ros.training.engine import logger, loop, method, stage_allocation

    start, view = ModelDirectory.find("visdrone"), SyntheticScene().render_view(0.5)
    write_image(tmp_path / "view.png", view.image)
    rows = [(0, *box) for box in view.boxes]
    dataset = Dataset(("thing",), (Sample.from_rows(tmp_path / "view.png", VIEW_SIZE, rows, "a"),))
    full_method = method.METHODS["flight"].switch_parts(method.PARTS)
    limits = dict.fromkeys(stage_allocation.STAGES, loop.StageLimit(steps=50)) | {
        "regions": loop.StageLimit(steps=2)
    }
    spec = stage_allocation.create_spec(dataset, start, method=full_method)
    run.train_search(dataset, spec, tmp_path / "out", limits, start, "cuda", method=full_method)
    log = logger.read_log(tmp_path / "out/checkpoints/survey.jsonl")
    assert log[-1]["class_loss"] < log[0]["class_loss"]
