"""Carries channels-last values on through the layers after them, so that transposes cancel.

The layers run on (pixels, channels) matrices: given four axes, OpenVINO would pick a memory
layout of its own for them, and transpose after all.
"""

from typing import Any, NamedTuple

import onnx
from onnx import TensorProto, helper

from frcnn.runtime.graphs.editing import (
    Builder,
    Shapes,
    attributes,
    keep_outputs,
    set_nodes,
    weight_shapes,
)

TO_LAST, TO_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]


class _Rows(NamedTuple):
    """A feature map as a matrix, and its (N, H, W)."""

    matrix: str
    grid: str


def stay_channels_last(model: onnx.ModelProto, shapes: Shapes) -> None:
    """`shapes` tells the sums of two maps from those that broadcast."""
    graph = model.graph
    weights = weight_shapes(model)
    op = Builder(graph, "channels_last")
    wanted_last = {node.input[0] for node in graph.node if _transposes(node, TO_LAST)}
    known: dict[str, _Rows] = {}

    def flatten(last: str) -> _Rows:
        return _Rows(op("Flatten", last, axis=3), op("Shape", last, end=3))

    def rows(name: str) -> _Rows:
        return known.get(name) or flatten(op("Transpose", name, perm=TO_LAST))

    def unflatten(value: _Rows) -> str:
        shape = op("Concat", value.grid, op("Shape", value.matrix, start=1), axis=0)
        return op("Reshape", value.matrix, shape)

    def convert(node: Any) -> _Rows | None:
        settings, source = attributes(node), node.input[0] if node.input else ""
        if _transposes(node, TO_FIRST):
            return flatten(source)
        if _upsamples(node) and (source in known or source in wanted_last):
            return _upsample(op, node, rows(source))
        is_sum = node.op_type == "Add" and len({shapes.get(x, x) for x in node.input}) == 1
        if is_sum and not known.keys().isdisjoint(node.input):
            a, b = map(rows, node.input)
            return _Rows(op("Add", a.matrix, b.matrix), a.grid)
        if source not in known:
            return None
        matrix, grid = known[source]
        if node.op_type == "Relu":
            return _Rows(op("Relu", matrix), grid)
        if node.op_type == "Conv" and _narrows(weights.get(node.input[1], ()), settings):
            return _Rows(
                op("Gemm", matrix, op("Flatten", node.input[1]), *node.input[2:], transB=1), grid
            )
        return None

    for node in graph.node:
        if _transposes(node, TO_LAST):
            op.nodes.append(
                helper.make_node("Identity", [unflatten(rows(node.input[0]))], node.output)
            )
        elif result := convert(node):
            known[node.output[0]] = result
            op.nodes.append(
                helper.make_node("Transpose", [unflatten(result)], node.output, perm=TO_FIRST)
            )
        else:
            op.nodes.append(node)
    set_nodes(graph, op.nodes)
    keep_outputs(model)


def _transposes(node: onnx.NodeProto, order: list[int]) -> bool:
    return node.op_type == "Transpose" and attributes(node).get("perm") == order


def _upsamples(node: onnx.NodeProto) -> bool:
    by_size = node.op_type == "Resize" and len(node.input) == 4
    return by_size and attributes(node).get("mode") == b"nearest"


def _narrows(weight: tuple[int, ...], settings: dict[str, Any]) -> bool:
    """Whether this is a plain 1x1 convolution that does not widen. One that does is best left as
    it is: engines fuse it with the residual sum after it."""
    steps = {*settings.get("strides", ()), settings.get("group", 1)}
    return (
        weight[2:] == (1, 1)
        and weight[0] <= weight[1]
        and steps == {1}
        and not any(settings.get("pads", ()))
    )


def _upsample(op: Builder, node: onnx.NodeProto, source: _Rows) -> _Rows:
    """Resizes a map of row numbers, and gathers those rows."""
    count = op("Squeeze", op("Shape", source.matrix, end=1))
    numbers = op("Cast", op("Range", 0, count, 1), to=TensorProto.FLOAT)
    numbers = op("Unsqueeze", op("Reshape", numbers, source.grid), [1])
    grid = op("Gather", node.input[3], [0, 2, 3])
    size = op("Concat", op("Gather", grid, [0]), [1], op("Gather", grid, [1, 2]), axis=0)
    chosen = op(
        "Cast", op("Resize", numbers, "", "", size, **attributes(node)), to=TensorProto.INT64
    )
    return _Rows(op("Gather", source.matrix, op("Reshape", chosen, [-1])), grid)
