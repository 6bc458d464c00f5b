"""ONNX graphs: tracing a stage, and converting a fixed-shape graph for TensorRT."""

import io
import logging
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace

import onnx
import torch
from torch import nn

from hrldet_ros.common.arrays import Array
from hrldet_ros.config.choices import Precision
from hrldet_ros.runtime.onnx_backend import import_onnxruntime
from hrldet_ros.runtime.stages import TENSOR_NAMES

OPSET = 17
_DYNAMIC_AXES = {
    "survey": ("images", "height", "width"),
    "context": ("images", "height", "width"),
    "regions": ("regions",),
    "search": ("proposals",),
    "selector": ("frames",),
    "modality": ("frames",),
}


def trace_stage(
    name: str, stage: nn.Module, inputs: Sequence[Array], any_size: bool = False
) -> bytes:
    (input_names, output_names), graph = TENSOR_NAMES[name], io.BytesIO()
    axes = {}
    if any_size:
        axes = {n: dict(enumerate(_DYNAMIC_AXES[name])) for n in input_names}
        axes |= {n: {0: "rows"} for n in output_names}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            stage,
            tuple(map(torch.from_numpy, inputs)),
            graph,  # type: ignore[arg-type]
            input_names=input_names,
            output_names=output_names,
            dynamic_axes=axes,
            opset_version=OPSET,
            dynamo=False,
        )
    return graph.getvalue()


def finalize_graph(graph: bytes, precision: Precision, samples: Sequence[Sequence[Array]]) -> bytes:
    """Fold the shape arithmetic of `graph`, and convert its convolutions to `precision`.

    What follows the last convolution stays in float32: box coordinates need that precision.
    Inputs and outputs keep their types. `samples` are inputs, for calibrating `int8`.
    """
    with tempfile.TemporaryDirectory() as directory, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = _fold_constants(graph, Path(directory, "folded.onnx"))
        if precision == "int8":
            model = _quantize_for_tensorrt(model, samples, Path(directory, "int8.onnx"))
        elif precision == "fp16":
            model = _convert_to_fp16(model)
    del model.opset_import[:], model.metadata_props[:]  # ONNX Runtime lists its own domains too.
    original = onnx.load_from_string(graph)
    model.opset_import.extend(original.opset_import)
    model.metadata_props.extend(original.metadata_props)
    onnx.checker.check_model(model, full_check=True)
    return bytes(model.SerializeToString())


def _fold_constants(graph: bytes, temporary_path: Path) -> onnx.ModelProto:
    runtime = import_onnxruntime()
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath, options.log_severity_level = str(temporary_path), 3
    runtime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    model = onnx.load(temporary_path)
    for index, node in enumerate(model.graph.node):
        node.name = f"{node.op_type}_{index}"  # Some have none, and both conversions need one.
    return model


def _find_convolution_ancestors(model: onnx.ModelProto) -> tuple[set[str], set[str]]:
    """The nodes that are or lead to a convolution, and the convolutions that lead to none."""
    required_tensors: set[str] = set()
    nodes, final_nodes = set(), set()
    for node in reversed(model.graph.node):
        feeds_convolution = not required_tensors.isdisjoint(node.output)
        if feeds_convolution or node.op_type == "Conv":
            required_tensors.update(node.input)
            nodes.add(node.name)
            if not feeds_convolution:
                final_nodes.add(node.name)
    return nodes, final_nodes


def _convert_to_fp16(model: onnx.ModelProto) -> onnx.ModelProto:
    from onnxruntime.transformers.onnx_model import OnnxModel

    fp16_nodes, _ = _find_convolution_ancestors(model)
    editor = OnnxModel(model)
    fp32_nodes = [node.name for node in model.graph.node if node.name not in fp16_nodes]
    editor.convert_float_to_float16(False, keep_io_types=True, node_block_list=fp32_nodes)
    editor.topological_sort(is_deterministic=True)
    return editor.model


def _quantize_for_tensorrt(
    model: onnx.ModelProto, samples: Sequence[Sequence[Array]], temporary_path: Path
) -> onnx.ModelProto:
    """Symmetric, with float biases, as TensorRT requires."""
    from onnxruntime import quantization

    names = [entry.name for entry in model.graph.input]
    feeds = (dict(zip(names, sample, strict=True)) for sample in samples)
    _, final_nodes = _find_convolution_ancestors(model)
    convolutions = [node for node in model.graph.node if node.op_type == "Conv"]
    # The first, the last and the depthwise convolutions lose the most accuracy and gain least.
    grouped = [
        n.name for n in convolutions if any(a.name == "group" and a.i > 1 for a in n.attribute)
    ]
    options = {"ActivationSymmetric": True, "QuantizeBias": False, "AddQDQPairToWeight": True}
    logging.disable(logging.WARNING)  # It recommends constant folding, which is done.
    try:
        quantization.quantize_static(
            model,
            temporary_path,
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            op_types_to_quantize=["Conv"],
            per_channel=True,
            nodes_to_exclude=[convolutions[0].name, *final_nodes, *grouped],
            extra_options=options | {"OpTypesToExcludeOutputQuantization": ["Conv"]},
        )
    finally:
        logging.disable(logging.NOTSET)
    return onnx.load(temporary_path)
