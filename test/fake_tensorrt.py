"""The part of TensorRT's interface that we call, on ONNX Runtime and host memory.

It tests the code that calls TensorRT without a GPU, and does not test TensorRT itself.
tools/check_tensorrt.py compares its names and arguments with the real bindings.
"""

import ctypes
import enum

import numpy as np
import onnx

from hrldet_ros.runtime.onnx_backend import import_onnxruntime

__version__ = "10.3.0"
_TYPES = {"tensor(float)": np.float32, "tensor(int64)": np.int64}


class NetworkDefinitionCreationFlag(enum.IntEnum):
    STRONGLY_TYPED = 1


class BuilderFlag(enum.IntEnum):
    TF32 = 6


class Logger:
    ERROR = 1

    def __init__(self, min_severity):
        pass


def nptype(trt_type):
    return trt_type


class IBuilderConfig:
    def __init__(self):
        self._flags = {BuilderFlag.TF32}

    def clear_flag(self, flag):
        self._flags.discard(flag)


class Builder:
    def __init__(self, logger):
        pass

    def create_network(self, flags):
        assert flags == 1 << NetworkDefinitionCreationFlag.STRONGLY_TYPED
        return {}

    def create_builder_config(self):
        return IBuilderConfig()

    def build_serialized_network(self, network, config):
        assert not config._flags, "an FP32 layer of this engine may run in TF32"
        return memoryview(network["graph"])


class ParserError:
    def desc(self):
        return "not ONNX"


class OnnxParser:
    num_errors = 1

    def __init__(self, network, logger):
        self._network = network

    def parse(self, model):
        self._network["graph"] = model
        return bool(onnx.load_from_string(model).graph.node)

    def get_error(self, index):
        return ParserError()


class Runtime:
    def __init__(self, logger):
        pass

    def deserialize_cuda_engine(self, serialized_engine):
        return ICudaEngine(import_onnxruntime().InferenceSession(serialized_engine))


class ICudaEngine:
    def __init__(self, _session):
        self._session = _session
        self._tensors = {t.name: t for t in (*_session.get_inputs(), *_session.get_outputs())}

    def create_execution_context(self):
        return IExecutionContext(self)

    def get_tensor_shape(self, name):
        return self._tensors[name].shape

    def get_tensor_dtype(self, name):
        return _TYPES[self._tensors[name].type]


class IExecutionContext:
    def __init__(self, _engine):
        self._engine, self._arrays = _engine, {}

    def set_tensor_address(self, name, memory):
        element_type = np.ctypeslib.as_ctypes_type(self._engine.get_tensor_dtype(name))
        pointer = ctypes.cast(memory, ctypes.POINTER(element_type))
        self._arrays[name] = np.ctypeslib.as_array(pointer, self._engine.get_tensor_shape(name))

    def execute_async_v3(self, stream_handle):
        session = self._engine._session
        results = session.run(None, {t.name: self._arrays[t.name] for t in session.get_inputs()})
        for tensor, result in zip(session.get_outputs(), results, strict=True):
            self._arrays[tensor.name][:] = result
        return True
