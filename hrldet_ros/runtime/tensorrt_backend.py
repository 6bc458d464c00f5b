"""A stage on TensorRT 10.3 to 11. Precision comes from the ONNX graph, as version 11 requires."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hrldet_ros.common.arrays import Array
from hrldet_ros.common.errors import HrldetError
from hrldet_ros.runtime import gpu, selection
from hrldet_ros.runtime.cache import ArtifactCache
from hrldet_ros.runtime.export_requirements import check_export_requirements


def open_engine_cache(cache_key: bytes) -> ArtifactCache:
    """An engine loads only on the version and the kind of GPU that built it."""
    platform = f"{selection.import_tensorrt().__version__} {gpu.get_device_name()}"
    return ArtifactCache("engine", cache_key + platform.encode())


def get_engine_name(stage: str, shape: Sequence[int]) -> str:
    """`shape` is that of its pixels."""
    return f"{stage}-{'x'.join(map(str, shape))}.engine"


@functools.cache
def _get_logger(trt: Any) -> Any:
    """TensorRT keeps the first logger that it is given for the life of the process."""
    return trt.Logger(trt.Logger.ERROR)


def _disable_tf32(config: Any) -> Any:
    """Return the builder `config` with TF32 off. TF32 rounds FP32 inputs to a 10-bit mantissa."""
    config.clear_flag(selection.import_tensorrt().BuilderFlag.TF32)
    return config


def build_engine(graph: bytes) -> bytes:
    """An engine from a fixed-shape ONNX graph. This takes minutes."""
    trt = selection.import_tensorrt()
    builder = trt.Builder(_get_logger(trt))
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, _get_logger(trt))
    if not parser.parse(graph):
        errors = "; ".join(parser.get_error(i).desc() for i in range(parser.num_errors))
        raise HrldetError(f"TensorRT {trt.__version__} cannot read the graph: {errors}")
    plan = builder.build_serialized_network(network, _disable_tf32(builder.create_builder_config()))
    if plan is None:
        raise HrldetError("TensorRT could not build the engine; its own message is above")
    return bytes(plan)


@contextmanager
def _override_torch2trt_defaults() -> Iterator[None]:
    """Set the two options for which `torch2trt()` has no parameter.

    TF32 is off, as in `build_engine`. ONNX comes from the TorchScript exporter, as in `graphs`:
    torch's default exporter since 2.9 needs onnxscript, and emits other operators.
    """
    from unittest.mock import patch

    builder_class = selection.import_tensorrt().Builder
    create_config = builder_class.create_builder_config
    with (
        patch.object(
            builder_class, "create_builder_config", lambda self: _disable_tf32(create_config(self))
        ),
        patch.object(torch.onnx, "export", functools.partial(torch.onnx.export, dynamo=False)),
    ):
        yield


def build_with_torch2trt(
    stage: nn.Module, inputs: Sequence[Array], names: tuple[list[str], list[str]], use_fp16: bool
) -> bytes:
    """`names` are those of the inputs and the outputs."""
    if not (version := selection.import_tensorrt().__version__).startswith("10."):
        raise HrldetError(f"torch2trt needs TensorRT 10, not {version}; use --format tensorrt")
    try:
        from torch2trt import torch2trt

        with _override_torch2trt_defaults():
            converted = torch2trt(
                stage.to(gpu.get_device()),
                [torch.from_numpy(column).to(gpu.get_device()) for column in inputs],
                input_names=names[0],
                output_names=names[1],
                fp16_mode=use_fp16,
                use_onnx=True,  # Its own converters lack the search loop's operators.
                onnx_opset=17,
            )
    except ImportError as error:
        check_export_requirements("torch2trt")
        raise HrldetError(f"torch2trt cannot run ({error}); use --format tensorrt") from error
    finally:
        stage.cpu()
    if converted.engine is None:
        raise HrldetError("torch2trt could not build the engine; its own message is above")
    return bytes(converted.engine.serialize())


class Engine:
    """Device tensors in and out, on torch's current stream, so a CUDA graph can capture it."""

    def __init__(self, plan: bytes, names: tuple[list[str], list[str]]) -> None:
        trt = selection.import_tensorrt()
        self._runtime = trt.Runtime(_get_logger(trt))  # It must outlive its engine.
        self._engine = engine = self._runtime.deserialize_cuda_engine(plan)
        self._context = engine and engine.create_execution_context()
        if self._context is None:
            raise HrldetError("TensorRT cannot load the engine")
        self._names = names
        self._buffers = {}
        for name in (*names[0], *names[1]):
            shape, dtype = tuple(engine.get_tensor_shape(name)), engine.get_tensor_dtype(name)
            zeros = torch.from_numpy(np.zeros(shape, trt.nptype(dtype)))
            self._buffers[name] = zeros.to(gpu.get_device())
            self._context.set_tensor_address(name, self._buffers[name].data_ptr())

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        """The next call overwrites the outputs."""
        for name, tensor in zip(self._names[0], inputs, strict=True):
            self._buffers[name].copy_(tensor)
        if not self._context.execute_async_v3(gpu.get_stream_handle()):
            raise HrldetError("TensorRT could not run the engine")
        return [self._buffers[name] for name in self._names[1]]

    def run_on_arrays(self, *inputs: Array) -> list[Array]:
        return [output.cpu().numpy().copy() for output in self(*map(torch.from_numpy, inputs))]
