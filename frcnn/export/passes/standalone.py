"""Puts a stage before a graph and one after it, so that pixels go in and their boxes come out."""

from dataclasses import replace

import onnx
from onnx import TensorProto, helper

from frcnn.core.contract import output_types, veto_types
from frcnn.core.spec import ModelSpec
from frcnn.export.graph import Graph, declare_tensors
from frcnn.export.passes.preprocessing import Sizes, on_device, preprocess_nodes
from frcnn.export.passes.resized_size import resized_size
from frcnn.runtime.graphs.editing import Builder, keep_outputs, rename, set_nodes


def make_standalone(network: Graph) -> Graph:
    spec = replace(network.spec, standalone=True)
    result = network.with_spec(spec)
    graph = result.proto.graph
    before, after = Builder(graph, "before"), Builder(graph, "after")

    sizes = _sizes(before, spec)
    images = preprocess_nodes(before, spec, sizes)
    one_each = before("Concat", before("Shape", "image", end=1), [2], axis=0)
    each_size = before("Expand", on_device(before, sizes.resized, TensorProto.INT32), one_each)
    rename(graph, {"images": images, "sizes": each_size, "boxes": "resized_boxes"})
    for name in veto_types(network.spec):
        _suppress_nothing(graph, name, images)

    ratios = before("Div", on_device(before, sizes.original), on_device(before, sizes.resized))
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


def _sizes(op: Builder, spec: ModelSpec) -> Sizes:
    transform = spec.transform
    if camera := spec.image_size:
        sizes = (camera, transform.resized(camera), transform.input_size(camera))
        return Sizes(*map(op.constant, sizes))
    original = op("Shape", "image", start=1, end=3)
    resized, step = resized_size(op, transform, original), transform.size_divisible
    padded = op("Mul", op("Div", op("Add", resized, step - 1), step), step)
    return Sizes(original, resized, padded)
