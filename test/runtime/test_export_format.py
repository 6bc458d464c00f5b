"""EXPORT_FORMAT_VERSION changes whenever the structure of an exported graph does.

The models have seeded random weights, so the shipped weights do not matter. After a failure,
increment the version in runtime/cache.py, and copy it and the new digests to EXPECTED.
"""

import hashlib
from collections import Counter

import numpy as np
import onnx
import torch
from onnx import numpy_helper

from hrldet_ros.config.model_directory import ModelSpec
from hrldet_ros.config.selector_directory import SelectorSpec
from hrldet_ros.models.search_model import SearchModel
from hrldet_ros.models.selector import Selector
from hrldet_ros.ops import image_transforms
from hrldet_ros.runtime import cache, graphs, int8

EXPECTED = {
    "version": 1,
    "survey": "fce3e3269df3",
    "survey-int8": "2d96fcc33993",
    "search": "ffb28c16093c",
    "search-int8": "8b7cba2edc80",
    "selector": "fc83d346d2f6",
}
# Releases of torch's exporter differ in how they compute shapes and indices, so those operators
# are left out.
ARITHMETIC_OPERATORS = {
    *("Conv", "QLinearConv", "QLinearAdd", "Gemm", "MatMul", "InstanceNormalization"),
    *("MaxPool", "AveragePool", "GlobalAveragePool", "Resize", "GridSample", "TopK", "ArgMax"),
    *("Relu", "Sigmoid", "Softmax", "Tanh", "Erf", "Exp", "Log"),
    *("QuantizeLinear", "DequantizeLinear"),
}


def randomize_weights(module, seed):
    """The exporter merges equal tensors, so no two may be equal."""
    generator = torch.Generator().manual_seed(seed)
    for tensor in (*module.parameters(), *get_batch_norm_statistics(module)):
        fan_in = tensor[0].numel()
        tensor.data = (0.5 + torch.rand(tensor.shape, generator=generator)) / fan_in
    return module.eval()


def get_batch_norm_statistics(module):
    return [tensor for name, tensor in module.named_buffers() if "running_" in name]


def digest_structure(serialized_graph):
    """Hash the interface, the operators with their weights' shapes, and the code's constants."""
    graph = onnx.load_from_string(serialized_graph).graph
    shapes = {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}
    interface = [
        (value.name, value.type.tensor_type.elem_type, len(value.type.tensor_type.shape.dim))
        for value in (*graph.input, *graph.output)
    ]
    operators, constants = Counter(), set()
    for node in graph.node:
        attributes = {
            entry.name: onnx.helper.get_attribute_value(entry) for entry in node.attribute
        }
        if node.op_type in ARITHMETIC_OPERATORS:
            weight_shapes = [shapes[name] for name in node.input if name in shapes]
            options = [attributes.get(name) for name in ("strides", "dilations", "group", "mode")]
            operators[repr((node.op_type, weight_shapes, options))] += 1
        elif node.op_type == "Constant":
            value = numpy_helper.to_array(attributes["value"])
            if value.dtype == np.float32:
                constants.update(f"{number:.4g}" for number in value.flat)
    structure = interface, sorted(operators.items()), sorted(constants)
    return hashlib.sha256(repr(structure).encode()).hexdigest()[:12]


def digest_graphs(seed):
    spec = ModelSpec(labels=("car", "van", "bus"), planner=True)
    survey, search = randomize_weights(SearchModel(spec), seed).create_stages("student")
    selector = randomize_weights(Selector(SelectorSpec(entries={"a": {}, "b": {}})), seed)
    image = np.random.default_rng(seed).integers(0, 256, (192, 320, 3), np.uint8)
    boxes = np.array([[10, 10, 30, 30], [50, 60, 90, 80]], np.float32)
    digests = {}
    for name, stage, inputs in (
        ("survey", survey, [image[None]]),
        ("search", search, image_transforms.create_search_inputs(image, boxes, spec.glimpse_side)),
        ("selector", selector, [image_transforms.create_thumbnail(image)[None]]),
    ):
        graph = graphs.trace_stage(name, stage, inputs, any_size=True)
        digests[name] = digest_structure(graph)
        if name != "selector":
            quantized_graph = int8.quantize_graph(graph, int8.measure_ranges(graph, [inputs]))
            digests[f"{name}-int8"] = digest_structure(quantized_graph)
    return digests


def test_the_graphs_have_the_structure_of_this_format_version():
    assert {"version": cache.EXPORT_FORMAT_VERSION, **digest_graphs(seed=0)} == EXPECTED


def test_the_cache_key_depends_on_the_format_version(tmp_path, monkeypatch):
    monkeypatch.setenv("HRLDET_CACHE", str(tmp_path))
    cache.ArtifactCache("student", b"weights").store_artifact("survey.onnx", b"graph")
    path = cache.ArtifactCache("student", b"weights").find_artifact("survey.onnx")
    assert path.read_bytes() == b"graph"
    assert cache.ArtifactCache("student", b"other weights").find_artifact("survey.onnx") is None
    monkeypatch.setattr(cache, "EXPORT_FORMAT_VERSION", cache.EXPORT_FORMAT_VERSION + 1)
    assert cache.ArtifactCache("student", b"weights").find_artifact("survey.onnx") is None
