"""Puts Q/DQ nodes around a graph's learned layers, with ONNX Runtime's quantiser."""

import logging
from collections.abc import Collection, Iterable, Mapping

import numpy as np
import onnx

from frcnn.export.graphs import Builder, keep_outputs
from frcnn.runtime.backends.onnx_runtime import cpu_runner
from frcnn.runtime.contract import Arrays
from frcnn.runtime.spec import Target

Ranges = Mapping[str, tuple[float, float]]
_WEIGHTED = ("Conv", "Gemm")
_BETWEEN = ("Add", "Relu", "MaxPool", "Resize")
"""Quantised where they join integer layers, so that values need not turn back into floats."""


def learned_layers(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """The nodes that may be quantised, in order.

    The layers that give scores and offsets are not among them, and so neither is any box
    arithmetic: it all comes after one of those.
    """
    graph = model.graph
    weights = {tensor.name for tensor in graph.initializer}
    makers = {name: node for node in graph.node for name in node.output}
    last: set[str] = set()
    pending = ["objectness", "rpn_deltas", "class_logits", "box_deltas"]
    seen = set(pending)
    while pending:
        node = makers.get(pending.pop())
        if node is not None and node.op_type in _WEIGHTED:
            last.add(node.output[0])
        elif node is not None and node.op_type != "Shape":
            # Only the data: the other inputs of a ScatterND or a Reshape are indices and shapes.
            data = {"ScatterND": node.input[2:], "Concat": node.input}.get(
                node.op_type, node.input[:1]
            )
            pending += set(data) - seen
            seen.update(data)
    layers = []
    integer: set[str] = set()
    for node in graph.node:
        weighted = node.op_type in _WEIGHTED and node.input[1] in weights
        data = node.input if node.op_type == "Add" else node.input[:1]
        joins = node.op_type in _BETWEEN and integer.issuperset(data)
        if joins or (weighted and node.output[0] not in last):
            layers.append(node)
            integer.add(node.output[0])
    return layers


def measure_ranges(model: onnx.ModelProto, inputs: Iterable[Arrays]) -> Ranges:
    """The mean, over `inputs`, of each layer's lowest and highest values.

    The extremes of the extremes would spend the 256 levels on a few outliers.
    """
    layers = learned_layers(model)
    names = list({name: 0 for node in layers for name in (node.input[0], node.output[0])})
    watched = onnx.ModelProto()
    watched.CopyFrom(model)
    op = Builder(watched.graph, "range")
    ends = [
        op("Reshape", op(end, name), [1]) for name in names for end in ("ReduceMin", "ReduceMax")
    ]
    result = op("Concat", *ends, axis=0)
    watched.graph.node.extend(op.nodes)
    watched.graph.output.add(name=result)
    keep_outputs(watched, [result])
    run = cpu_runner(watched.SerializeToString())
    total, count = np.zeros(len(ends)), 0
    for batch in inputs:
        total += run(batch)[result]
        count += 1
    means = (total / count).reshape(-1, 2).tolist()
    return {name: (low, high) for name, (low, high) in zip(names, means, strict=True)}


def quantize(
    model: onnx.ModelProto, ranges: Ranges, layers: Collection[str], target: Target
) -> onnx.ModelProto:
    """A copy of `model` with the nodes named in `layers` in int8, their weights by channel.

    TensorRT takes only signed values around zero. A CPU is faster with unsigned ones. Weights
    have 7 bits, so that their sums cannot saturate on a processor without VNNI.
    """
    from onnxruntime.quantization import CalibrationMethod, QDQQuantizer, QuantType
    from onnxruntime.quantization.calibrate import TensorsData

    gpu = target == "gpu"
    bounds = {k: tuple(np.array(x, np.float32) for x in ends) for k, ends in ranges.items()}
    root = logging.getLogger()  # The quantiser logs here, and would set it up to print.
    root.addHandler(silence := logging.NullHandler())
    try:
        quantizer = QDQQuantizer(
            onnx.shape_inference.infer_shapes(model),  # A copy, with the types that it needs.
            per_channel=True,
            reduce_range=True,
            weight_qType=QuantType.QInt8,
            activation_qType=QuantType.QInt8 if gpu else QuantType.QUInt8,
            tensors_range=TensorsData(CalibrationMethod.MinMax, bounds),
            nodes_to_quantize=list(layers),
            nodes_to_exclude=[],
            op_types_to_quantize=[*_WEIGHTED, *_BETWEEN],
            extra_options={"ActivationSymmetric": gpu, "QuantizeBias": not gpu},
        )
        quantizer.quantize_model()
        quantizer.model.topological_sort()
    finally:
        root.removeHandler(silence)
    result: onnx.ModelProto = quantizer.model.model
    del result.graph.value_info[:]
    result.producer_name, result.producer_version = model.producer_name, model.producer_version
    return result
