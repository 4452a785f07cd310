"""Small tools for rewriting ONNX graphs."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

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


def rename(graph: onnx.GraphProto, new_names: Mapping[str, str]) -> None:
    """Among the nodes. The graph's own inputs and outputs keep their names."""
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [new_names.get(name, name) for name in names]


def set_values(graph: onnx.GraphProto, values: Mapping[str, NDArray[Any]]) -> None:
    """Make constants of some values that nodes compute."""
    for node in graph.node:
        node.output[:] = [f"{name}/unused" if name in values else name for name in node.output]
    graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in values.items())


def weight_shapes(model: onnx.ModelProto) -> Shapes:
    return {tensor.name: tuple(tensor.dims) for tensor in model.graph.initializer}


def copy_of(model: onnx.ModelProto) -> onnx.ModelProto:
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    return copy


def metadata_of(model: onnx.ModelProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in model.metadata_props}


def set_metadata(model: onnx.ModelProto, changes: Mapping[str, str | None]) -> None:
    """None removes an entry."""
    entries = {**metadata_of(model), **changes}
    helper.set_model_props(model, {key: text for key, text in entries.items() if text is not None})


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
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        key = (operator, *names, repr(settings))
        if key not in self._made:
            name = f"{self._prefix}_{len(self._made)}"
            self._made[key] = [f"{name}_{i}" for i in range(count)]
            self.nodes.append(helper.make_node(operator, names, self._made[key], name, **settings))
        return self._made[key]

    def constant(self, values: Any, *, owner: str = "") -> str:
        """Python's own numbers become int64 or float32, and doubles become float32.

        Equal values share one constant, unless they have different owners.
        """
        if not isinstance(values, np.ndarray | np.generic) and np.asarray(values).dtype.kind == "i":
            values = np.asarray(values, np.int64)
        values = np.asarray(values)
        values = values.astype(np.float32) if values.dtype == np.float64 else values
        key = (owner, values.dtype.str, values.shape, values.tobytes())
        if key not in self._made:
            self._made[key] = [f"{self._prefix}_{len(self._made)}"]
            self._graph.initializer.append(numpy_helper.from_array(values, self._made[key][0]))
        return self._made[key][0]
