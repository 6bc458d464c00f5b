"""A stage's convolutions as 8-bit integer arithmetic, for ONNX Runtime on a CPU.

ONNX Runtime's own quantizer uses one scale for a whole feature map and leaves the first layer slow.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from hrldet_ros.common.arrays import Array
from hrldet_ros.common.errors import HrldetError
from hrldet_ros.ops.image_transforms import PADDING_VALUE, PIXEL_SCALE
from hrldet_ros.runtime.onnx_backend import OnnxStage
from hrldet_ros.runtime.thread_allocation import ThreadAllocation

_RANGE_QUANTILE = 0.93
_TO_NCHW, _TO_NHWC = (0, 3, 1, 2), (0, 2, 3, 1)


class _Layer(NamedTuple):
    node: onnx.NodeProto
    output: str
    """After its ReLU, which the clipping to 8 bits replaces."""
    channels: int


class _QuantizedTensor(NamedTuple):
    """A uint8 tensor whose channel c represents (value - zero_point) * scale[c]."""

    name: str
    scale: Array
    zero_point: int
    mean: Array


def measure_ranges(graph: bytes, samples: Iterable[Sequence[Array]]) -> Array:
    """The ranges: (3, channels of all layers), each one's lowest, highest and mean value.

    The limits are a high quantile of the samples' own extremes: the activations that signal an
    object are absent from many images, and a mean would clip them.
    """
    model = onnx.load_from_string(graph)
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=x.output) for x in _find_layers(model.graph))
    stage, statistics = OnnxStage(model.SerializeToString(), ThreadAllocation()), []
    for sample in samples:
        layers = ([f(x, (0, 2, 3)) for f in (np.min, np.max, np.mean)] for x in stage(*sample))
        statistics.append(np.hstack(list(layers)))
    lows, highs, means = np.swapaxes(statistics, 0, 1)
    limits = np.quantile(lows, 1 - _RANGE_QUANTILE, 0), np.quantile(highs, _RANGE_QUANTILE, 0)
    return np.array([*limits, means.mean(0)], np.float32)


def quantize_graph(graph: bytes, ranges: Array) -> bytes:
    model = onnx.load_from_string(graph)
    layers, builder = _find_layers(model.graph), _GraphBuilder(model.graph)
    *starts, total = np.cumsum([layer.channels for layer in layers])
    if ranges.shape != (3, total):
        raise HrldetError("the model's INT8 ranges do not match its layers; use the onnx runtime")
    limits = dict(zip((x.output for x in layers), np.split(ranges, starts, 1), strict=True))
    channel_scales = _compute_channel_scales(layers, limits)
    for layer in layers:
        builder.convert_layer(layer, limits[layer.output], channel_scales[layer.output])
    builder.finalize_graph()
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return bytes(model.SerializeToString())


def _find_layers(graph: onnx.GraphProto) -> list[_Layer]:
    """The convolutions, additions and upsamplings that lead to a convolution, in run order.

    The last convolutions stay in float32: 8 bits are too coarse for a box or a score.
    """
    needed: set[str] = set()
    inner = []
    for node in reversed(graph.node):
        if not needed.isdisjoint(node.output):
            inner.append(node)
        if node.op_type == "Conv" or not needed.isdisjoint(node.output):
            needed.update(node.input)
    fused_outputs = {n.input[0]: n.output[0] for n in inner if n.op_type in ("Relu", "Cast")}
    channels = {constant.name: constant.dims[0] for constant in graph.initializer if constant.dims}
    layers = []
    for node in reversed(inner):
        if node.op_type in ("Conv", "Add", "Resize"):
            output = node.output[0]
            while output in fused_outputs:
                output = fused_outputs[output]
            channels[output] = channels[node.input[node.op_type == "Conv"]]
            layers.append(_Layer(node, output, channels[output]))
    return layers


def _compute_channel_scales(layers: Sequence[_Layer], limits: dict[str, Array]) -> dict[str, Array]:
    """Each channel's scale, up to a factor, which the adjacent weights absorb (cross-layer
    equalization). The square root splits the range with the next weights. Added maps share one."""
    groups = {name: {name} for name in limits}
    for node, output, _ in layers:
        if node.op_type != "Conv":
            joined = set().union(*(groups.get(name, ()) for name in (output, *node.input)))
            groups.update(dict.fromkeys(joined, joined))
    spans = {name: np.abs([limits[x] for x in groups[name]]).max((0, 1)) + 1e-6 for name in limits}
    return {name: np.sqrt((span / span.max()).clip(0.02)) for name, span in spans.items()}


class _GraphBuilder:
    def __init__(self, graph: onnx.GraphProto) -> None:
        self._graph, self._nodes = graph, list[onnx.NodeProto]()
        self._tensors: dict[str, _QuantizedTensor] = {}
        self._constants = {c.name: numpy_helper.to_array(c) for c in graph.initializer}

    def convert_layer(self, layer: _Layer, limits: Array, channel_scale: Array) -> None:
        node = layer.node
        low = min((limits[0] / channel_scale).min(), 0)
        high = max((limits[1] / channel_scale).max(), 1e-6)
        scale, zero_point = (high - low) / 255 * channel_scale, round(-255 * low / (high - low))
        inputs = [self._tensors[name] for name in node.input if name in self._tensors]
        if node.op_type == "Resize":
            name = self._add_upsampling(inputs[0])
            scale, zero_point = inputs[0].scale, inputs[0].zero_point
        elif node.op_type == "Add":
            terms = [x for t in inputs for x in (t.name, *_to_qparams(t.scale[0], t.zero_point))]
            terms += _to_qparams(scale[0], zero_point)
            name = self._add_node("QLinearAdd", *terms, domain="com.microsoft")
        else:
            weights, bias = (self._constants[name] for name in node.input[1:])
            weights, bias = weights / scale[:, None, None, None], bias / scale
            shape = {entry.name: helper.get_attribute_value(entry) for entry in node.attribute}
            if inputs:
                name = self._add_convolution(inputs[0], weights, bias, zero_point, **shape)
            else:
                name = self._add_stem(weights, bias, zero_point)
        self._tensors[layer.output] = _QuantizedTensor(name, scale, zero_point, limits[2])

    def finalize_graph(self) -> None:
        """Dequantize the inputs of the float nodes, and remove unused nodes and constants."""
        graph = self._graph
        float_nodes = [node for node in graph.node if node.output[0] not in self._tensors]
        for output, (name, scale, zero_point, _) in self._tensors.items():
            # As floats, since transposing bytes is slow.
            pixels = self._add_node("Transpose", name, perm=_TO_NHWC)
            pixels = self._add_node("Reshape", pixels, np.array([0, 0, -1, len(scale)]))
            pixels = self._add_node("DequantizeLinear", pixels, *_to_qparams(1, zero_point))
            readers, scale = [n for n in float_nodes if output in n.input], scale.astype(np.float32)
            if [node.op_type for node in readers] == ["Conv"]:  # Its weights absorb the scale.
                weights = readers[0].input[1]
                self._constants[weights] = self._constants[weights] * scale[:, None, None]
            else:
                pixels = self._add_node("Mul", pixels, scale)
            self._to_nchw(pixels, len(scale))
            self._nodes[-1].output[0] = output
        needed, kept = {output.name for output in graph.output}, []
        for node in reversed(self._nodes + float_nodes):
            if not needed.isdisjoint(node.output):
                needed.update(node.input)
                kept.append(node)
        values = [numpy_helper.from_array(v, n) for n, v in self._constants.items() if n in needed]
        graph.CopyFrom(helper.make_graph(kept[::-1], "int8", graph.input, graph.output, values))

    def _add_convolution(
        self, x: _QuantizedTensor, weights: Array, bias: Array, zero_point: int, **shape: Any
    ) -> str:
        """`weights` and `bias` are in units of the output's scale."""
        is_depthwise = shape.get("group", 1) > 1
        by_input = (-1, 1, 1, 1) if is_depthwise else (-1, 1, 1)
        weights = weights * x.scale.reshape(by_input)
        largest = np.abs(weights).max((1, 2, 3))
        if not is_depthwise:  # Without VNNI, x86 sums each two products in 16 bits.
            largest = np.maximum(largest, abs(weights[:, ::2] + weights[:, 1::2]).max((1, 2, 3)))
        scale = np.maximum(largest / 127, np.abs(bias) / 2**30).clip(1e-12)
        int8_weights = np.round(weights / scale[:, None, None, None]).astype(np.int8)
        rounding_error = weights - int8_weights * scale[:, None, None, None]
        # Bias correction: compensate the mean effect of the rounding.
        bias = bias + (rounding_error * (x.mean / x.scale).reshape(by_input)).sum((1, 2, 3))
        weight_inputs = int8_weights, scale.astype(np.float32), np.zeros(len(scale), np.int8)
        inputs = x.name, *_to_qparams(1, x.zero_point), *weight_inputs, *_to_qparams(1, zero_point)
        int32_bias = np.round(bias / scale).astype(np.int32)
        return self._add_node("QLinearConv", *inputs, int32_bias, **shape)

    def _add_stem(self, weights: Array, bias: Array, zero_point: int) -> str:
        """The 3x3 convolution of stride 2 reads the frame's own bytes, with the normalization as
        their scale. Three channels have no fast kernel, so four pixels are packed into twelve
        channels, and each output position holds two pixels."""
        count = len(weights)
        wide = np.zeros((2, count, 3, 8, 3), np.float32)  # Pixel, filter, row, column, color.
        wide[0, :, :, 3:6] = wide[1, :, :, 5:8] = weights.transpose(_TO_NHWC)
        weights = wide.reshape(2 * count, 3, 2, 12).transpose(_TO_NCHW)
        name = self._to_nchw(self._graph.input[0].name, 12)
        scale = np.full(12, 1 / PIXEL_SCALE)
        x, bias = _QuantizedTensor(name, scale, PADDING_VALUE, np.zeros(12)), np.tile(bias, 2)
        shape = {"strides": (2, 1), "pads": (1, 1, 0, 0)}
        name = self._add_convolution(x, weights, bias, zero_point, **shape)
        return self._to_nchw(self._add_node("Transpose", name, perm=_TO_NHWC), count)

    def _add_upsampling(self, x: _QuantizedTensor) -> str:
        """By copying whole pixels and then whole rows, which is quicker than `Resize`."""
        count, name = len(x.scale), self._add_node("Transpose", x.name, perm=_TO_NHWC)
        rows = self._add_node("Concat", name, name, axis=3)
        rows = self._add_node("Reshape", rows, np.array([0, 0, -1]))
        rows = self._add_node("Unsqueeze", rows, np.array([2]))
        rows = self._add_node("Concat", rows, rows, axis=2)
        size = self._add_node("Mul", self._add_node("Shape", name), np.array([1, 2, 2, 1]))
        return self._to_nchw(self._add_node("Reshape", rows, size), count)

    def _to_nchw(self, name: str, channels: int) -> str:
        """Regroup NHWC rows. ONNX Runtime cancels the transposes, since its kernels are NHWC."""
        name = self._add_node("Reshape", name, np.array([0, 0, -1, channels]))
        return self._add_node("Transpose", name, perm=_TO_NCHW)

    def _add_node(self, op_type: str, *inputs: str | Array, **attributes: Any) -> str:
        name, names = f"int8_{len(self._nodes)}", []
        for index, value in enumerate(inputs):
            names.append(value if isinstance(value, str) else f"{name}_{index}")
            if not isinstance(value, str):
                self._constants[names[-1]] = value
        self._nodes.append(helper.make_node(op_type, names, [name], name, **attributes))
        return name


def _to_qparams(scale: float, zero_point: int) -> tuple[Array, Array]:
    return np.array(scale, np.float32), np.array(zero_point, np.uint8)
