"""Puts a stage before a graph and one after it, so that pixels go in and their boxes come out.

The first does what `frcnn.runtime.preprocess` does, in the same order.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import onnx
from onnx import TensorProto, helper

from frcnn.core.contract import output_types, veto_types
from frcnn.core.spec import ModelSpec
from frcnn.export.graph import Graph, declare_tensors
from frcnn.export.passes.resized_size import resized_size
from frcnn.runtime.graphs.editing import Builder, keep_outputs, rename, set_nodes
from frcnn.runtime.preprocess import gain_and_bias


class _Sizes(NamedTuple):
    """The names of three int64 (height, width) pairs."""

    original: str
    resized: str
    padded: str


class _Taps(NamedTuple):
    """For each padded pixel along an axis: the two old ones around it, the second's weight, and 1
    or 0 for whether it lies in the picture."""

    first: str
    second: str
    weight: str
    inside: str


def make_standalone(network: Graph) -> Graph:
    spec = replace(network.spec, standalone=True)
    result = network.with_spec(spec)
    graph = result.proto.graph
    before, after = Builder(graph, "before"), Builder(graph, "after")

    sizes = _sizes(before, spec)
    images = _preprocess(before, spec, sizes)
    one_each = before("Concat", before("Shape", "image", end=1), [2], axis=0)
    each_size = before("Expand", _on_device(before, sizes.resized, TensorProto.INT32), one_each)
    rename(graph, {"images": images, "sizes": each_size, "boxes": "resized_boxes"})
    for name in veto_types(network.spec):
        _suppress_nothing(graph, name, images)

    ratios = before("Div", _on_device(before, sizes.original), _on_device(before, sizes.resized))
    factors = after("Gather", ratios, [1, 0, 1, 0])
    rescale = helper.make_node("Mul", ["resized_boxes", factors], ["boxes"])
    set_nodes(graph, [*before.nodes, *graph.node, *after.nodes, rescale])
    del graph.input[:]
    graph.input.add(name="image")
    keep_outputs(result.proto, output_types(spec))
    declare_tensors(graph, spec)
    return result


def _suppress_nothing(graph: onnx.GraphProto, name: str, images: str) -> None:
    """Take out `valid & (name == 0)`. TensorRT for RTX cannot compile it for constant zeros."""
    tests = {
        node.output[0] for node in graph.node if node.op_type == "Equal" and name in node.input
    }
    for node in graph.node:
        if node.op_type == "And" and not tests.isdisjoint(node.input):
            node.op_type, node.input[:] = "Identity", [x for x in node.input if x not in tests]
    rename(graph, {name: images})  # Whatever else reads it wants only the batch size.


def _sizes(op: Builder, spec: ModelSpec) -> _Sizes:
    transform = spec.transform
    if camera := spec.image_size:
        sizes = (camera, transform.resized(camera), transform.input_size(camera))
        return _Sizes(*map(op.constant, sizes))
    original = op("Shape", "image", start=1, end=3)
    resized, step = resized_size(op, transform, original), transform.size_divisible
    padded = op("Mul", op("Div", op("Add", resized, step - 1), step), step)
    return _Sizes(original, resized, padded)


def _on_device(op: Builder, size: str, dtype: int = TensorProto.FLOAT) -> str:
    """See `frcnn.models.anchors.measure`."""
    sides = [op("Gather", size, axis) for axis in (0, 1)]
    ranges = [op("Range", side, op("Add", side, 1), 1) for side in sides]
    return op("Cast", op("Concat", *ranges, axis=0), to=dtype)


def _preprocess(op: Builder, spec: ModelSpec, sizes: _Sizes) -> str:
    """Only the pixels that are needed become floats, so a large picture costs little more."""
    y, x = (_taps(op, sizes, axis) for axis in (0, 1))
    corner = partial(_pick_on_gpu if spec.target == "gpu" else _pick_on_cpu, op, sizes)

    def blend(a: str, b: str, weight: str) -> str:
        return op("Add", op("Mul", op("Sub", b, a), weight), a)

    left, right = (
        blend(corner(y.first, columns), corner(y.second, columns), y.weight)
        for columns in (x.first, x.second)
    )
    resized = blend(left, right, op("Unsqueeze", x.weight, [1, 2]))
    planar = op("Transpose", resized, perm=[0, 2, 3, 1])
    gain, bias = (values[:, None, None] for values in gain_and_bias(spec.transform, 255))
    inside = op("Mul", op("Unsqueeze", y.inside, [1]), x.inside)
    return op("Mul", op("Add", op("Mul", planar, gain), bias), inside)


def _pick_on_cpu(op: Builder, sizes: _Sizes, rows: str, columns: str) -> str:
    """Those pixels, as floats (N, columns, channels, rows).

    Columns are picked after a transpose: a CPU gathers long runs much faster than single pixels.
    """
    upright = op("Transpose", op("Gather", "image", rows, axis=1), perm=[0, 2, 3, 1])
    return op("Cast", op("Gather", upright, columns, axis=1), to=TensorProto.FLOAT)


def _pick_on_gpu(op: Builder, sizes: _Sizes, rows: str, columns: str) -> str:
    """The same in one Gather. TensorRT can only cast uint8, but it fuses that in."""
    shape = op("Concat", [0, -1], op("Shape", "image", start=3), axis=0)
    pixels = op("Reshape", op("Cast", "image", to=TensorProto.FLOAT), shape)
    width = op("Gather", _on_device(op, sizes.original, TensorProto.INT32), [1])
    places = op("Add", op("Mul", rows, width), op("Unsqueeze", columns, [1]))
    return op("Transpose", op("Gather", pixels, places, axis=1), perm=[0, 1, 3, 2])


def _taps(op: Builder, sizes: _Sizes, axis: int) -> _Taps:
    old, new = (op("Gather", _on_device(op, size), [axis]) for size in sizes[:2])
    index = op("Range", 0, op("Gather", sizes.padded, axis), 1)
    index, last = op("Cast", index, to=TensorProto.FLOAT), op("Sub", old, 1.0)
    at = op("Relu", op("Sub", op("Mul", op("Div", old, new), op("Add", index, 0.5)), 0.5))
    first = op("Min", op("Floor", at), last)
    second = op("Min", op("Add", first, 1.0), last)
    return _Taps(
        op("Cast", first, to=TensorProto.INT32),
        op("Cast", second, to=TensorProto.INT32),
        op("Sub", at, first),
        op("Cast", op("Less", index, new), to=TensorProto.FLOAT),
    )
