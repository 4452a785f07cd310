"""Small tools for rewriting ONNX graphs."""

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from frcnn.runtime.backends.onnx_runtime import cpu_runner
from frcnn.runtime.contract import Arrays

Shape = tuple[int, ...]
Shapes = dict[str, Shape]


def needed_for(nodes: Iterable[onnx.NodeProto], names: Iterable[str]) -> set[str]:
    """`names`, and every value that they are computed from."""
    needed = set(names)
    for node in reversed(list(nodes)):
        if not needed.isdisjoint(node.output):
            needed.update(node.input)
    return needed


def set_nodes(graph: onnx.GraphProto, nodes: Iterable[onnx.NodeProto]) -> None:
    old = len(graph.node)
    graph.node.extend(list(nodes))
    del graph.node[:old]


def keep_outputs(model: onnx.ModelProto, names: Collection[str] | None = None) -> None:
    """Drop every other output, and whatever no output needs."""
    graph = model.graph
    names = names or [output.name for output in graph.output]
    needed = needed_for(graph.node, names)
    set_nodes(graph, (node for node in graph.node if not needed.isdisjoint(node.output)))
    items: Any
    for items, keep in ((graph.output, names), (graph.initializer, needed)):
        for i in reversed(range(len(items))):
            if items[i].name not in keep:
                del items[i]


def weight_shapes(model: onnx.ModelProto) -> Shapes:
    return {tensor.name: tuple(tensor.dims) for tensor in model.graph.initializer}


def measure_shapes(model: onnx.ModelProto, operators: Collection[str], inputs: Arrays) -> Shapes:
    """The shape of every weight, and of what nodes of these `operators` read, given `inputs`."""
    weights = weight_shapes(model)
    nodes = (node for node in model.graph.node if node.op_type in operators)
    names = {name for node in nodes for name in node.input if name and name not in weights}
    watched = onnx.ModelProto()
    watched.CopyFrom(model)
    for name in names:
        watched.graph.node.append(helper.make_node("Shape", [name], [f"{name}/shape"]))
        watched.graph.output.add(name=f"{name}/shape")
    outputs = cpu_runner(watched.SerializeToString())(inputs)
    return weights | {name: tuple(outputs[f"{name}/shape"].tolist()) for name in names}


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


class Builder:
    """Collects nodes. Anything but a name among their inputs becomes a constant.

    Asking for the same node twice gives the same value, so shared work is done once.
    """

    def __init__(self, graph: onnx.GraphProto, prefix: str) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._graph, self._prefix = graph, prefix
        self._made: dict[Any, list[str]] = {}

    def __call__(self, operator: str, *inputs: Any, **settings: Any) -> str:
        return self.several(1, operator, *inputs, **settings)[0]

    def several(self, count: int, operator: str, *inputs: Any, **settings: Any) -> list[str]:
        names = [x if isinstance(x, str) else self._constant(np.asarray(x)) for x in inputs]
        key = (operator, *names, repr(settings))
        if key not in self._made:
            name = f"{self._prefix}_{len(self._made)}"
            self._made[key] = [f"{name}_{i}" for i in range(count)]
            self.nodes.append(helper.make_node(operator, names, self._made[key], name, **settings))
        return self._made[key]

    def _constant(self, values: Any) -> str:
        values = values.astype(np.float32 if values.dtype.kind == "f" else np.int64)
        key = (values.dtype.str, values.shape, values.tobytes())
        if key not in self._made:
            self._made[key] = [f"{self._prefix}_{len(self._made)}"]
            self._graph.initializer.append(numpy_helper.from_array(values, self._made[key][0]))
        return self._made[key][0]
