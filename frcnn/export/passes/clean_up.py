"""Makes the exporter's ONNX model into one that meets our contract, and says nothing else."""

from typing import Any

from frcnn.core.errors import FrcnnError
from frcnn.core.spec import METADATA_KEY
from frcnn.core.version import __version__
from frcnn.export.graph import Graph, declare_tensors
from frcnn.export.passes.lowering import expand_pooling
from frcnn.runtime.graphs.editing import set_metadata
from frcnn.runtime.graphs.rows import run_every_row

_DATA_DEPENDENT = {"If", "Loop", "Scan", "NonZero", "NonMaxSuppression", "Compress", "Unique"}
_IR_VERSION = 9  # Nothing here needs a later one, and older runtimes refuse them.
_MAX_BYTES = 2**31 - 2**20


def clean_up(traced: Graph) -> Graph:
    spec = traced.spec
    result = traced.copy()
    model = result.proto
    graph = model.graph
    # The exporter's notes hold stack traces, and with them the paths on the user's machine.
    item: Any
    for item in (model, graph, *graph.node, *graph.initializer, *graph.input, *graph.output):
        item.ClearField("metadata_props")
        item.ClearField("doc_string")
    del graph.value_info[:]
    model.producer_name, model.producer_version = "frcnn", __version__
    model.ir_version = _IR_VERSION
    set_metadata(model, {METADATA_KEY: spec.to_json()})
    expand_pooling(model, spec.target)
    if spec.target == "gpu":
        run_every_row(model)

    declare_tensors(graph, spec)

    foreign = {n.op_type for n in graph.node if n.domain or n.op_type in _DATA_DEPENDENT}
    if foreign and spec.target == "gpu":
        raise FrcnnError(
            f"The model's own layers need {', '.join(sorted(foreign))}, which an engine cannot "
            f"replay as a CUDA graph: rewrite them so that no shape or branch depends on the data."
        )
    if sum(len(tensor.raw_data) for tensor in graph.initializer) > _MAX_BYTES:
        raise FrcnnError("The model's weights pass 2 GB, the limit of one ONNX file.")
    return result
