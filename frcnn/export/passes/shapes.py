"""Finds the shapes of a graph's values by running it."""

from collections.abc import Collection

import onnx
from onnx import helper

from frcnn.core.contract import Arrays
from frcnn.runtime.backends.cpu.onnx_runtime import cpu_runner
from frcnn.runtime.graphs.editing import Shapes, copy_of, weight_shapes


def measure_shapes(model: onnx.ModelProto, operators: Collection[str], inputs: Arrays) -> Shapes:
    """The shape of every weight, and of what nodes of these `operators` read, given `inputs`."""
    weights = weight_shapes(model)
    nodes = (node for node in model.graph.node if node.op_type in operators)
    names = {name for node in nodes for name in node.input if name and name not in weights}
    watched = copy_of(model)
    for name in names:
        watched.graph.node.append(helper.make_node("Shape", [name], [f"{name}/shape"]))
        watched.graph.output.add(name=f"{name}/shape")
    outputs = cpu_runner(watched.SerializeToString())(inputs)
    return weights | {name: tuple(outputs[f"{name}/shape"].tolist()) for name in names}


def with_usual_rows(model: onnx.ModelProto, shapes: Shapes, rows: int) -> Shapes:
    """As if the mask and keypoint heads had that many detections. A made-up image may have none."""
    in_heads: set[str] = set()
    for node in model.graph.node:
        if node.op_type == "Compress" or not in_heads.isdisjoint(node.input):
            in_heads.update(node.output)
    return {
        name: (max(rows, x[0]), *x[1:]) if name in in_heads and x else x
        for name, x in shapes.items()
    }
