"""Whether the mask and keypoint heads skip their padding rows. An engine cannot, and a CPU should.

One Compress node picks the rows, and all after it takes any number of them.
"""

import json

import onnx
from onnx import helper

from frcnn.runtime.graphs.editing import metadata_of, set_metadata

_ROWS_KEY = "frcnn.rows"
"""The name of each list of rows, with that of the flags which would pick from it."""


def run_every_row(model: onnx.ModelProto) -> None:
    flags = {}
    for node in model.graph.node:
        if node.op_type == "Compress":
            flags[node.output[0]] = node.input[1]
            # The flags stay in the graph: the list of rows is made from their length.
            node.CopyFrom(helper.make_node("Identity", node.input[:1], node.output, node.name))
    if flags:
        set_metadata(model, {_ROWS_KEY: json.dumps(flags)})


def skip_padding_rows(model: onnx.ModelProto) -> None:
    """Undoes `run_every_row`."""
    flags = json.loads(metadata_of(model).get(_ROWS_KEY, "{}"))
    for node in model.graph.node:
        if node.op_type == "Identity" and node.output[0] in flags:
            inputs = [node.input[0], flags[node.output[0]]]
            node.CopyFrom(helper.make_node("Compress", inputs, node.output, node.name, axis=0))
