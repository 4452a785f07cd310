"""Finds the layers that may go to int8, and the ranges of the values around them."""

from collections.abc import Sequence

import numpy as np
import onnx

from frcnn.export.graph import Graph
from frcnn.media.images import ImageLike, load_frame
from frcnn.runtime.backends.cpu.backend import HostBackend
from frcnn.runtime.backends.cpu.onnx_runtime import cpu_runner
from frcnn.runtime.graphs.adapt import adapt_for_cpu
from frcnn.runtime.graphs.editing import Builder, copy_of, keep_outputs
from frcnn.runtime.graphs.halves import widen
from frcnn.runtime.graphs.quantize import WEIGHTED, Calibration

_BETWEEN = ("Add", "Relu", "MaxPool", "Resize")
"""Quantised where they join integer layers, so that values need not turn back into floats."""


def learned_layers(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """The nodes that may be quantised, in order.

    The layers that give scores, offsets and maps are not among them, and so neither is any box
    arithmetic: it all comes after one of those.
    """
    graph = model.graph
    weights = {tensor.name for tensor in graph.initializer}
    makers = {name: node for node in graph.node for name in node.output}
    last: set[str] = set()
    pending = ["objectness", "rpn_deltas", "class_logits", "box_deltas", "masks", "keypoint_maps"]
    seen = set(pending)
    while pending:
        node = makers.get(pending.pop())
        if node is not None and node.op_type in WEIGHTED:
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
        weighted = node.op_type in WEIGHTED and node.input[1] in weights
        data = node.input if node.op_type == "Add" else node.input[:1]
        joins = node.op_type in _BETWEEN and integer.issuperset(data)
        if joins or (weighted and node.output[0] not in last):
            layers.append(node)
            integer.add(node.output[0])
    return layers


def calibrate(floats: Graph, images: Sequence[ImageLike]) -> Calibration:
    """All the `learned_layers`. A range is the mean, over `images`, of the lowest and the highest.

    The extremes of the extremes would spend the 256 levels on a few outliers.
    """
    layers = learned_layers(floats.proto)
    names = list({name: 0 for node in layers for name in (node.input[0], node.output[0])})
    watched = copy_of(floats.proto)
    widen(watched)
    op = Builder(watched.graph, "range")
    ends = [
        op("Reshape", op(end, name), [1]) for name in names for end in ("ReduceMin", "ReduceMax")
    ]
    result = op("Concat", *ends, axis=0)
    watched.graph.node.extend(op.nodes)
    watched.graph.output.add(name=result)
    keep_outputs(watched, [result])
    spec = floats.spec
    backend = HostBackend(spec, "calibration", cpu_runner(adapt_for_cpu(watched)))
    total = np.zeros(len(ends))
    for image in images:
        frame = load_frame(image, spec.transform.channels)
        spec.input_size(frame.size)  # Refuses an image that is not the camera's size.
        total += backend.run([backend.prepare(frame)], None, None)[result]
    means = (total / len(images)).reshape(-1, 2).tolist()
    ranges = ((name, low, high) for name, (low, high) in zip(names, means, strict=True))
    return Calibration(tuple(node.name for node in layers), tuple(ranges))
