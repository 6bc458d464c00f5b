"""`GpuDetector` with the CPU as its device, and with a fake TensorRT."""

import re
import shlex
import sys

import cv2
import fake_tensorrt
import numpy as np
import pytest
import torch
from helpers import assert_detections_similar
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import hrldet_ros
from hrldet_ros import HrldetError, Stream
from hrldet_ros.config.model_directory import ModelDirectory
from hrldet_ros.detectors.search.gpu_graphs import FrameGraph
from hrldet_ros.models.search_model import SearchModel
from hrldet_ros.runtime import gpu, selection, tensorrt_backend

SMALL_SEARCH = {"survey_size": 416, "glimpses": 30}


@pytest.fixture
def fake_gpu(monkeypatch):
    """A GPU without TensorRT."""
    monkeypatch.setattr(selection, "check_cuda", lambda: None)
    monkeypatch.setattr(gpu, "get_device", lambda: torch.device("cpu"))
    monkeypatch.setattr(gpu, "get_device_name", lambda: "fake")
    monkeypatch.setattr(gpu, "get_stream_handle", lambda: 0)
    monkeypatch.setattr(gpu, "WARM_UP_CALLS", 1)  # Nothing is captured on the CPU.
    monkeypatch.setitem(sys.modules, "tensorrt", None)


@pytest.fixture
def fake_fp32_gpu(fake_gpu, monkeypatch):
    """FP16 convolutions are slow on the CPU."""
    monkeypatch.setattr(gpu, "cast_convolutions_to_fp16", lambda _: None)


@pytest.fixture
def fake_tensorrt_gpu(fake_fp32_gpu, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "tensorrt", fake_tensorrt)
    monkeypatch.setenv("HRLDET_CACHE", str(tmp_path / "cache"))


def test_zooms_and_searches_match_the_cpu_path(fp32_detector, fake_fp32_gpu, aerial_image):
    gpu_detector = hrldet_ros.load()
    assert gpu_detector.runtime == "cuda"
    window_counts = []
    for image in (aerial_image[101:, 233:1200], cv2.resize(aerial_image, (3840, 2160))):
        window_counts.append((expected := fp32_detector(image)).work.windows)
        assert_detections_similar(expected, gpu_detector(image, 0.25))
    assert all(window_counts)
    actual, expected = (model(aerial_image, 0.0, 0.3) for model in (gpu_detector, fp32_detector))
    assert len(actual) == pytest.approx(len(expected), rel=0.1)
    assert actual.trace.steps.mean() == pytest.approx(expected.trace.steps.mean(), rel=0.1)


def test_follow_mode_matches_the_cpu_path(fp32_detector, fake_fp32_gpu, aerial_image):
    results = []
    for detector in (fp32_detector, hrldet_ros.load()):
        stream = Stream(detector, conf=0.3 - 0.05 * len(results))
        frames = (aerial_image[:700, 4 * index :][:, :1200] for index in range(3))
        results.append(
            [stream(frame, index * 33_000_000) for index, frame in enumerate(frames)][-1]
        )
        assert results[-1].work.pixels == 0
    assert_detections_similar(*results, 0.9, 0.05)


def test_a_large_frame_runs_on_the_engines_that_its_suggestion_builds(
    fake_tensorrt_gpu, run_cli, aerial_image, tmp_path, monkeypatch
):
    image, options = cv2.resize(aerial_image, (2400, 1350)), {"survey_size": 416, "glimpses": 8}
    expected = hrldet_ros.load(**options, zooms=0, windows=6)(image)
    monkeypatch.chdir(tmp_path)
    run_cli(*shlex.split(expected.suggestion.split("`")[1])[1:], "--precision", "fp32")
    actual = hrldet_ros.load(**options, zooms=0, windows=6)(image, 0.25)
    assert (expected.runtime, actual.runtime) == ("cuda", "tensorrt")
    assert actual.work.windows == expected.work.windows > 0
    assert actual[actual.scores >= 0.3].boxes == pytest.approx(expected.boxes, abs=0.5)


def test_the_frame_size_may_change_between_calls(fp32_detector, fake_fp32_gpu, aerial_image):
    gpu_detector = hrldet_ros.load(**SMALL_SEARCH, zooms=0)
    search_config, landscape = gpu_detector.spec.search, aerial_image[100:580, 300:940]
    first = gpu_detector(landscape, 0.25)
    first_records = first.records()
    portrait, same_size = landscape.transpose(1, 0, 2), aerial_image[200:680, 400:1040]
    for image in (portrait, same_size):
        expected = fp32_detector(image, search_config=search_config)
        assert_detections_similar(expected, gpu_detector(image, 0.25))
    for side in (1, 7, 48, 64, 65, 90, 100, 3000):  # Enough sizes to evict the first graph.
        assert len(gpu_detector(np.full((side, 7, 3), 90, np.uint8))) == 0
    assert first.records() == first_records  # It shares no buffer with later frames.
    assert gpu_detector(landscape, 0.25).records() == first_records


def test_fp16_convolutions_match_fp32(fp32_detector, fake_gpu, aerial_image):
    fp16_detector, image = hrldet_ros.load(**SMALL_SEARCH, zooms=0), aerial_image[100:580, 300:940]
    assert fp16_detector.runtime == "cuda"
    expected = fp32_detector(image, search_config=fp16_detector.spec.search)
    assert_detections_similar(expected, fp16_detector(image, 0.25), 0.97, 0.01)


def test_warm_up_frames_have_no_profile(fake_fp32_gpu, monkeypatch):
    """Their time would mislead the budget controller."""
    gpu_detector, image = hrldet_ros.load(survey_size=128, zooms=0), np.zeros((48, 64, 3), np.uint8)
    monkeypatch.setattr(gpu, "WARM_UP_CALLS", 2)
    assert [gpu_detector(image).work is None for _ in range(4)] == [True, True, True, False]


@pytest.mark.parametrize("settings", [{}, {"masking": True, "early_stop": True}])
def test_the_pipeline_has_no_host_synchronization_or_transfer(settings):
    """A meta tensor has no values, so any operation that reads one raises."""

    class ForbidHostTensors(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            tensors = [t for t in tree_leaves((args, result)) if torch.is_tensor(t) and t.ndim]
            assert not any(tensor.is_cpu for tensor in tensors), function
            return result

    spec = ModelDirectory.find("visdrone").spec.with_changes("test", **settings)
    survey, search = SearchModel(spec).to("meta").create_stages("student")
    networks, device = [survey, survey, search], torch.device("meta")
    graph = FrameGraph(networks, spec.glimpse_side, spec.search, (1920, 1080), device)
    graph.run_pipeline()  # The first call copies the constants to the device.
    with ForbidHostTensors():
        _, boxes, *_ = graph.run_pipeline()
    assert boxes.shape == (1000, 4)


def test_a_gpu_that_fails_the_parity_check_is_not_used(detector, fake_gpu, monkeypatch):
    def corrupt_weights(model):
        model.survey.out.bias.data.add_(1)

    monkeypatch.setattr(gpu, "cast_convolutions_to_fp16", corrupt_weights)
    fallback = hrldet_ros.load(**SMALL_SEARCH, zooms=0)
    assert fallback.runtime == "onnx-int8"
    assert re.search(r"differs from torch by \d", fallback.suggestion)
    with pytest.raises(HrldetError, match="differs from torch"):
        hrldet_ros.load(runtime="cuda", **SMALL_SEARCH, zooms=0)


def test_the_fallback_from_tensorrt_to_cuda_is_reported(fake_tensorrt_gpu, monkeypatch):
    def raise_error(*_):
        raise RuntimeError("engine fault")

    monkeypatch.setattr(tensorrt_backend, "ArtifactCache", raise_error)
    detections = hrldet_ros.load(survey_size=128, zooms=0)(np.zeros((48, 64, 3), np.uint8))
    assert detections.runtime == "cuda"
    assert "engine fault" in detections.suggestion


def test_frames_without_an_engine_run_on_cuda_and_suggest_the_export_command(
    fake_tensorrt_gpu, run_cli, aerial_image, tmp_path, monkeypatch
):
    def load_detector():
        return hrldet_ros.load(**SMALL_SEARCH, zooms=1)

    detector, image = load_detector(), aerial_image[100:580, 300:940]
    no_zoom = detector.spec.search.with_changes("test", zooms=0)  # Rounding can move a window.
    expected, detections = detector(image, search_config=no_zoom), detector(image)
    assert (detector.runtime, detections.runtime) == ("tensorrt", "cuda")
    monkeypatch.chdir(tmp_path)
    _, *arguments = shlex.split(detections.suggestion.split("`")[1])
    assert run_cli(*arguments).count("of torch") == 3

    detector = load_detector()
    assert_detections_similar(expected, detector(image, 0.25, search_config=no_zoom))
    exported, square = Stream(detector), Stream(detector)
    exported(image), square(image[:400, :400])
    assert (exported.runtime, exported.suggestion) == ("tensorrt", "")
    assert square.runtime == "tensorrt and cuda"  # Only the survey's shape differs.
    assert "--frame 400x400" in square.suggestion

    (engine_path,) = tmp_path.glob("cache/*/*survey*.engine")
    engine_path.write_bytes(engine_path.read_bytes()[:-9] + bytes(9))
    assert load_detector()(image).runtime == "tensorrt and cuda"
    monkeypatch.setattr(fake_tensorrt, "__version__", "11.0.0")
    assert load_detector()(image).runtime == "cuda"


def test_failed_engine_builds_are_explained(fake_tensorrt_gpu, run_cli, tmp_path, monkeypatch):
    def run_with_offset(*arguments, run=tensorrt_backend.Engine.run_on_arrays):
        return [output + 0.5 for output in run(*arguments)]

    monkeypatch.setattr(tensorrt_backend.Engine, "run_on_arrays", run_with_offset)
    command = ["export", "visdrone", "--out", tmp_path, "--survey-size", 128, "--format"]
    assert "differs from torch by 0.5" in run_cli(*command, "tensorrt", status=2)
    assert not list(tmp_path.rglob("*.engine"))
    monkeypatch.setitem(sys.modules, "torch2trt", None)
    assert "install torch2trt" in run_cli(*command, "torch2trt", status=2)
    for name in ("torch2trt", "onnx_graphsurgeon"):
        monkeypatch.setitem(sys.modules, name, fake_tensorrt)
    monkeypatch.setattr(fake_tensorrt, "__version__", "11.0.0")
    assert "needs TensorRT 10" in run_cli(*command, "torch2trt", status=2)
    with pytest.raises(HrldetError, match="cannot read the graph: not ONNX"):
        tensorrt_backend.build_engine(b"")
