"""Runs fp16 graphs on a CPU, which has no half-precision kernels to speak of."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from frcnn.runtime.graphs.editing import set_nodes

_NEVER_ROUND = frozenset(
    "Concat DequantizeLinear Expand Flatten Gather Identity MaxPool Relu Reshape ScatterND Slice "
    "Split Squeeze Transpose Trilu Unsqueeze".split()
)
"""These only move data, or are fused into the layer that reads them."""


def has_halves(model: onnx.ModelProto) -> bool:
    return any(tensor.data_type == TensorProto.FLOAT16 for tensor in model.graph.initializer)


def widen(model: onnx.ModelProto, *, rounded: bool = False) -> None:
    """Turn every half in `model` into a float.

    If `rounded`, each result that was a half is rounded to one, overflow included. That is what a
    GPU does, and what ONNX Runtime's CPU provider would skip.
    """
    halves: set[str] = set()
    if rounded:
        inferred = onnx.shape_inference.infer_shapes(model).graph.value_info
        halves = {v.name for v in inferred if v.type.tensor_type.elem_type == TensorProto.FLOAT16}
    graph = model.graph
    nodes = []
    for node in graph.node:
        nodes.append(node)
        for attribute in node.attribute:
            _widen_tensor(attribute.t)
            if node.op_type == "Cast" and attribute.name == "to":
                attribute.i = (
                    TensorProto.FLOAT if attribute.i == TensorProto.FLOAT16 else attribute.i
                )
        for i, name in enumerate(node.output):
            if name in halves and node.op_type not in _NEVER_ROUND:
                node.output[i] = exact = f"{name}/exact"
                nodes += [
                    helper.make_node("Cast", [exact], [f"{name}/half"], to=TensorProto.FLOAT16),
                    helper.make_node("Cast", [f"{name}/half"], [name], to=TensorProto.FLOAT),
                ]
    for tensor in graph.initializer:
        _widen_tensor(tensor)
    set_nodes(graph, nodes)
    del graph.value_info[:]


def _widen_tensor(tensor: TensorProto) -> None:
    if tensor.data_type == TensorProto.FLOAT16:
        values = numpy_helper.to_array(tensor).astype(np.float32)
        tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
