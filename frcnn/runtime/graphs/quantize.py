"""Puts Q/DQ nodes into a graph, where a GPU or a CPU wants them, and takes them out again."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import numpy_helper

from frcnn.core.records import dump_record, load_record
from frcnn.runtime.graphs.editing import (
    Builder,
    attributes,
    keep_outputs,
    metadata_of,
    set_metadata,
    set_nodes,
)

WEIGHTED = ("Conv", "Gemm")
_CALIBRATION_KEY = "frcnn.calibration"
_FIRST_OPSET_WITH_HALF_SCALES = 19
_ALIKE = 6
"""Channels are alike if the largest weight of all is within this factor of a typical channel's."""


@dataclass(frozen=True)
class Calibration:
    """The nodes that go to int8, and the (name, lowest, highest) of each value around them."""

    layers: tuple[str, ...]
    ranges: tuple[tuple[str, float, float], ...]

    def range_by_name(self) -> dict[str, tuple[float, float]]:
        """Stretched to take in zero, which must stay exact."""
        return {name: (min(low, 0), max(high, 0)) for name, low, high in self.ranges}


def quantize_for_gpu(model: onnx.ModelProto, calibration: Calibration) -> None:
    """For an fp16 graph, as NVIDIA advises: only what weighted layers and skip branches read.

    TensorRT then fuses a convolution with its residual sum, its ReLU and the next layer's Q. It
    takes only signed values around zero.
    """
    graph, ranges = model.graph, calibration.range_by_name()
    op, weights = Builder(graph, "int8"), {tensor.name: tensor for tensor in graph.initializer}
    layers = [node for node in graph.node if node.name in calibration.layers]
    weighted = [node.output[0] for node in layers if node.op_type in WEIGHTED]

    def rounded(name: str) -> str:
        low, high = ranges[name]
        return _round_trip(op, name, _scale(max(-low, high), 127, np.float16), np.int8(0))

    for node in graph.node:
        if node.output[0] in weighted:
            node.input[0] = rounded(node.input[0])
            node.input[1] = _weights_for_gpu(op, *_filters(node, weights))
        elif node.name in calibration.layers and node.op_type == "Add":
            # The first input that comes straight from a layer is the main branch.
            main = next((i for i, name in enumerate(node.input) if name in weighted), None)
            if main is not None:
                node.input[1 - main] = rounded(node.input[1 - main])
        op.nodes.append(node)
    set_nodes(graph, op.nodes)
    keep_outputs(model)
    model.opset_import[0].version = _FIRST_OPSET_WITH_HALF_SCALES
    set_metadata(model, {_CALIBRATION_KEY: dump_record(calibration)})


def quantize_for_cpu(model: onnx.ModelProto, calibration: Calibration) -> None:
    """For a float32 graph: every value in and out of the layers, as integer kernels need.

    Values are unsigned, which is faster. Weights have 7 bits, so that their sums cannot saturate
    on a processor without VNNI.
    """
    graph, ranges = model.graph, calibration.range_by_name()
    op, weights = Builder(graph, "uint8"), {tensor.name: tensor for tensor in graph.initializer}
    steps = _unsigned_steps(graph, calibration.layers, ranges)
    for node in graph.node:
        if node.name in calibration.layers and node.op_type in WEIGHTED:
            node.input[1], weight_scales = _weights_for_cpu(op, *_filters(node, weights))
            if len(node.input) > 2 and node.input[2] in weights:
                bias = numpy_helper.to_array(weights[node.input[2]])
                scales = steps[node.input[0]][0] * weight_scales
                whole = np.clip(np.rint(bias.astype(float) / scales), -(2**30), 2**30)
                node.input[2] = op("DequantizeLinear", whole.astype(np.int32), scales, axis=0)
        node.input[:] = [_round_trip(op, x, *steps[x]) if x in steps else x for x in node.input]
        op.nodes.append(node)
    set_nodes(graph, op.nodes)
    keep_outputs(model)


def requantize_for_cpu(model: onnx.ModelProto) -> None:
    """Move a widened graph of `quantize_for_gpu`'s to the CPU's form. Others stay as they are."""
    text = metadata_of(model).get(_CALIBRATION_KEY)
    if not text:
        return
    graph = model.graph
    weights = {tensor.name: tensor for tensor in graph.initializer}
    originals: dict[str, str] = {}
    for node in graph.node:
        if node.op_type == "DequantizeLinear" and node.input[0] in weights:
            whole, scales = (numpy_helper.to_array(weights[name]) for name in node.input[:2])
            values = whole * _along(scales, attributes(node)["axis"], whole.ndim)
            originals[node.output[0]] = name = f"{node.output[0]}/float"
            graph.initializer.append(numpy_helper.from_array(values, name))
        elif node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            originals[node.output[0]] = originals.get(node.input[0], node.input[0])
        else:
            node.input[:] = [originals.get(name, name) for name in node.input]
    keep_outputs(model)
    quantize_for_cpu(model, load_record(Calibration, text, "The model's calibration"))


def _unsigned_steps(
    graph: onnx.GraphProto, layers: Sequence[str], ranges: Mapping[str, tuple[float, float]]
) -> dict[str, tuple[NDArray[Any], np.uint8]]:
    """The scale and zero point of each value that is stored as uint8."""

    def own(name: str) -> tuple[NDArray[Any], np.uint8]:
        low, high = ranges[name]
        scale = _scale(high - low, 255, np.float32)
        return scale, np.uint8(round(-low / scale.item()))

    readers = Counter(name for node in graph.node for name in node.input)
    steps: dict[str, tuple[NDArray[Any], np.uint8]] = {}
    for node in graph.node:
        if node.name not in layers:
            continue
        source, result = node.input[0], node.output[0]
        for name in node.input if node.op_type == "Add" else [source]:
            steps.setdefault(name, own(name))
        only_moves_values = node.op_type in ("MaxPool", "Resize")
        steps[result] = steps[source] if only_moves_values else own(result)
        if node.op_type == "Relu" and readers[source] == 1:
            del steps[source]  # Storing the result unsigned is the ReLU.
    return steps


def _round_trip(op: Builder, name: str, scale: NDArray[Any], zero_point: np.integer[Any]) -> str:
    return op("DequantizeLinear", op("QuantizeLinear", name, scale, zero_point), scale, zero_point)


def _filters(node: onnx.NodeProto, weights: Mapping[str, Any]) -> tuple[NDArray[np.float32], int]:
    """A layer's weights with the output channels first, and the axis that those really are."""
    values = numpy_helper.to_array(weights[node.input[1]]).astype(np.float32, copy=False)
    axis = 0 if node.op_type == "Conv" or attributes(node).get("transB") else 1
    return values.swapaxes(0, axis), axis


def _weights_for_cpu(op: Builder, filters: NDArray[np.float32], axis: int) -> tuple[str, Any]:
    """With each channel's scale."""
    scales = _scale(_peaks(filters), 64, np.float32)
    whole = np.rint(filters / _along(scales, 0, filters.ndim))
    return _dequantized(op, whole, scales, axis), scales


def _weights_for_gpu(op: Builder, filters: NDArray[np.float32], axis: int) -> str:
    """TensorRT for RTX fuses a convolution with what follows only if its weights have one scale.

    So channels share one if their sizes are alike. Those of a depthwise layer seldom are, and
    each of them is all that its input has.
    """
    peaks = _peaks(filters)
    alike = filters.shape[1] > 1 and peaks.max() <= _ALIKE * np.median(peaks)
    scales = _scale(peaks.max() if alike else peaks, 127, np.float16)
    exact = filters / _along(scales.astype(np.float32), 0, filters.ndim)
    return _dequantized(op, _round_without_drift(exact).clip(-127, 127), scales, axis)


def _round_without_drift(exact: NDArray[np.float32]) -> NDArray[np.float32]:
    """Whole numbers that keep the sum of each kernel, and then of each filter.

    Inputs are mostly positive and like their neighbours, so errors that add up do the most harm.
    The weights that were nearest to a half are rounded the other way to cancel them.
    """
    whole = np.rint(exact)
    for length in sorted({exact[0, 0].size, exact[0].size} - {1}):
        errors = (whole - exact).reshape(-1, length)
        drift = np.rint(errors.sum(1, keepdims=True))
        worst_first = (errors * -np.sign(drift)).argsort(1)
        steps = np.zeros_like(errors)
        np.put_along_axis(steps, worst_first, np.sign(drift) * (np.arange(length) < abs(drift)), 1)
        whole -= steps.reshape(whole.shape)
    return np.asarray(whole)


def _dequantized(op: Builder, whole: NDArray[Any], scales: NDArray[Any], axis: int) -> str:
    stored = op.constant(whole.astype(np.int8).swapaxes(0, axis))
    # OpenVINO runs layers in float if they share their zero points.
    zero_points = op.constant(np.zeros_like(scales, np.int8), owner=stored)
    return op("DequantizeLinear", stored, scales, zero_points, axis=axis)


def _peaks(filters: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.asarray(np.abs(filters).reshape(len(filters), -1).max(1))


def _scale(span: Any, steps: int, dtype: Any) -> NDArray[Any]:
    """Never zero, even for a channel that is."""
    smallest = np.finfo(np.float16).smallest_subnormal
    return np.asarray(np.maximum(np.divide(span, steps), smallest), dtype)


def _along(vector: NDArray[Any], axis: int, dimensions: int) -> NDArray[Any]:
    return vector.reshape([-1 if i == axis else 1 for i in range(dimensions)])
