"""`hrldet export` to ONNX, and the compatibility of its graphs with TensorRT."""

import onnx
import pytest
from helpers import save_untrained_model, write_library
from onnx import TensorProto as T
from onnx import numpy_helper

import hrldet_ros

FLOAT_TYPES = {T.FLOAT, T.FLOAT16}
NUMERIC_TYPES = FLOAT_TYPES | {T.INT32, T.INT64}
# From onnx-tensorrt's docs/operators.md for 10.1. Later releases only add to it.
OPERATORS = (
    (FLOAT_TYPES, "AveragePool BatchNormalization Clip Conv Erf Exp Gemm GlobalAveragePool"),
    (FLOAT_TYPES, "GridSample InstanceNormalization Log MatMul MaxPool QuantizeLinear Resize"),
    (FLOAT_TYPES, "Sigmoid Softmax Tanh"),
    (NUMERIC_TYPES, "Abs Add ArgMax Div Equal Greater GreaterOrEqual Less Max Min Mod Mul Neg"),
    (NUMERIC_TYPES, "ReduceMax ReduceMean ReduceSum Relu Sub TopK"),
    (NUMERIC_TYPES | {T.BOOL}, "Cast Concat Expand Flatten Gather GatherElements Identity Reshape"),
    (NUMERIC_TYPES | {T.BOOL}, "Slice Split Squeeze Tile Transpose Unsqueeze Where"),
    ({T.BOOL}, "And Not Or"),
    ({T.INT8}, "DequantizeLinear"),
)
SUPPORTED_TYPES = {name: types for types, names in OPERATORS for name in names.split()}
CONSTANT_INPUTS = {
    "ReduceSum": 1,
    "Slice": 3,
    "Squeeze": 1,
    "Unsqueeze": 1,
    "TopK": 1,
    "Reshape": 1,
}


def assert_tensorrt_compatible(path):
    """Return the operator of each node, with the type of its first input."""
    onnx.checker.check_model(path, full_check=True)
    model = onnx.shape_inference.infer_shapes(onnx.load(path), strict_mode=True, data_prop=True)
    graph = model.graph
    assert [(entry.domain, entry.version) for entry in model.opset_import] == [("", 17)]
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    types = {tensor.name: tensor.data_type for tensor in graph.initializer}
    for value in (*graph.input, *graph.value_info, *graph.output):
        types[value.name] = value.type.tensor_type.elem_type
        assert all(side.dim_value > 0 for side in value.type.tensor_type.shape.dim), value.name
    for node in graph.node:
        options = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        assert types[node.input[0]] in SUPPORTED_TYPES[node.op_type], node
        if (index := CONSTANT_INPUTS.get(node.op_type, 99)) < len(node.input):
            assert node.input[index] in constants, node
        if node.op_type == "TopK":
            assert constants[node.input[1]] < 3840
            assert options.get("sorted", 1) == 1
        if node.op_type == "Resize":
            assert (options["mode"], options["nearest_mode"]) == (b"nearest", b"floor")
        if node.op_type.endswith("uantizeLinear"):
            assert not constants[node.input[2]].any()
    return [(node.op_type, types[node.input[0]]) for node in graph.node]


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_the_graphs_of_a_model_have_the_requested_precision(
    run_cli, small_dataset, precision, tmp_path
):
    options = ["--images", small_dataset / "images", "--survey-size", 416, "--glimpses", 40]
    output = run_cli("export", "visdrone", "--out", tmp_path, "--precision", precision, *options)
    assert output.count("of torch") == 3
    for path in tmp_path.iterdir():
        nodes = assert_tensorrt_compatible(path)
        assert (("Conv", T.FLOAT) not in nodes) == (precision == "fp16")
        assert (("QuantizeLinear", T.FLOAT) in nodes) == (precision == "int8")
        assert ("Exp", T.FLOAT16) not in nodes


def test_the_selector_of_a_library_is_exported(run_cli, tmp_path, monkeypatch):
    monkeypatch.setattr("hrldet_ros.export.exporter.Exporter.export_model", lambda *_: ())
    run_cli("export", "default", "--out", tmp_path)
    assert_tensorrt_compatible(tmp_path / "default-selector-1x128x128x3-fp32.onnx")


def test_an_exported_ultralytics_entry_loads_as_an_entry(
    run_cli, ultralytics, aerial_image, tmp_path
):
    save_untrained_model(ultralytics, "yolo11n", tmp_path / "model.pt")
    library_path = write_library(tmp_path, kind="ultralytics", weights="model.pt", size=160)
    run_cli("export", library_path, "--out", tmp_path / "out")
    graph = tmp_path / "out/only-yolo-1x3x96x160-fp32.onnx"
    assert_tensorrt_compatible(graph)
    assert not (tmp_path / "model.onnx").exists()
    exported = write_library(tmp_path, kind="ultralytics", weights="model.pt", export=str(graph))
    router = hrldet_ros.load_library(exported)
    assert router.runtime == "ultralytics onnx"
    assert len(router(aerial_image, 0.0))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--precision", "int8"], "give --images"),
        (["--policy", "teacher"], "has no export"),
        (["--frame", "1080p"], "such as 1920x1080"),
        (["--frame", "99999x99999"], "over the limit"),
    ],
)
def test_invalid_export_options_are_explained(run_cli, arguments, message, tmp_path):
    assert message in run_cli("export", "visdrone", "--out", tmp_path, *arguments, status=2)
