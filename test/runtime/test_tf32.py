"""TF32 rounding enters neither an engine nor the reference of a parity check."""

import io
import sys
from types import SimpleNamespace

import fake_tensorrt
import numpy as np
import pytest
import torch

from hrldet_ros.config.model_directory import ModelDirectory
from hrldet_ros.detectors.search import gpu_detector
from hrldet_ros.runtime import gpu, graphs, tensorrt_backend
from hrldet_ros.runtime.selection import RUNTIMES
from hrldet_ros.runtime.stages import TENSOR_NAMES


def convert_like_torch2trt(module, inputs, input_names, output_names, onnx_opset, **_options):
    """Use torch's default exporter and TensorRT's default configuration, as torch2trt does."""
    graph = io.BytesIO()
    names = {"input_names": input_names, "output_names": output_names}
    torch.onnx.export(module, tuple(inputs), graph, opset_version=onnx_opset, **names)
    builder = fake_tensorrt.Builder(None)
    network = {"graph": graph.getvalue()}
    plan = builder.build_serialized_network(network, builder.create_builder_config())
    return SimpleNamespace(engine=SimpleNamespace(serialize=lambda: plan))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("export_format", ["tensorrt", "torch2trt"])
def test_engines_are_built_without_tf32_and_without_onnxscript(export_format, monkeypatch):
    """The fake builder asserts that the TF32 flag is clear."""
    monkeypatch.setitem(sys.modules, "tensorrt", fake_tensorrt)
    monkeypatch.setitem(sys.modules, "torch2trt", SimpleNamespace(torch2trt=convert_like_torch2trt))
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    monkeypatch.setattr(gpu, "get_device", lambda: torch.device("cpu"))
    monkeypatch.setattr(gpu, "get_stream_handle", lambda: 0)
    original_export = torch.onnx.export
    stage, pixels = torch.nn.Linear(4, 2), np.arange(4, dtype=np.float32)[None]
    if export_format == "tensorrt":
        plan = tensorrt_backend.build_engine(graphs.trace_stage("selector", stage, [pixels]))
    else:
        plan = tensorrt_backend.build_with_torch2trt(
            stage, [pixels], TENSOR_NAMES["selector"], use_fp16=False
        )
    (actual,) = tensorrt_backend.Engine(plan, TENSOR_NAMES["selector"]).run_on_arrays(pixels)
    assert actual == pytest.approx(stage(torch.from_numpy(pixels)).detach().numpy(), abs=1e-5)
    assert torch.onnx.export is original_export
    assert fake_tensorrt.Builder(None).create_builder_config()._flags


def test_the_reference_of_the_cuda_check_runs_on_the_cpu(monkeypatch):
    """The meta device replaces the GPU: a reference that ran there would have no values."""

    def stop_after_reference(model):
        raise InterruptedError(next(model.parameters()).device.type)

    monkeypatch.setattr(gpu, "get_device", lambda: torch.device("meta"))
    monkeypatch.setattr(gpu, "cast_convolutions_to_fp16", stop_after_reference)
    model = ModelDirectory.find("visdrone").with_search_settings(
        survey_size=256, zooms=1, glimpses=4
    )
    with pytest.raises(InterruptedError, match="meta"):
        gpu_detector.GpuDetector(model, RUNTIMES["cuda"], "")
