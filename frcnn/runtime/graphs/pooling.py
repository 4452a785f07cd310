"""The two forms that RoIAlign's weighted sums take in an ONNX graph.

TensorRT fuses a chain of Gathers and sums into one kernel that stores nothing on the way. ONNX
Runtime would make a pass over memory for each link, so it gets a few matrix products instead.
"""

import functools
import json
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto, helper

from frcnn.core.records import dump_record, load_record
from frcnn.runtime.graphs.editing import Builder, keep_outputs, metadata_of, set_metadata, set_nodes

CHAIN_KEY = "frcnn.bin_sums"
"""The metadata entry that holds the `BinSums` of a graph in the chain form."""
PARTS_KEY = "frcnn.pooling"
"""In the other form, the names of the table, rows, weights and sums, for OpenVINO to fuse."""


@dataclass(frozen=True, kw_only=True)
class BinSums:
    """The names of the values in a graph for which, with V boxes and F channels:

        sums[v, i, j] = Σ weight_y[v, i, a] · weight_x[v, j, b] · table[y[v, i, a] + x[v, j, b]]

    a and b each run over `taps`. `sums` is float32 (V, *bins, F), whatever the table's type.
    """

    table: str
    y: str
    x: str
    weight_y: str
    weight_x: str
    sums: str
    bins: tuple[int, int]
    taps: int


def pool_as_chain(model: onnx.ModelProto, pool: BinSums) -> None:
    """Compute `pool.sums` in the form for TensorRT, and note where it is."""
    op = Builder(model.graph, "chain")
    bins_y, bins_x = pool.bins

    def stored(value: str) -> str:
        """See `frcnn.models.barrier`."""
        return op("ScatterND", value, [[0]], op("Slice", value, [0], [1], [0]))

    def each_tap(along_y: str, along_x: str) -> list[list[str]]:
        """For each tap, its (V, bins_y, 1) values along y, and then its (V, 1, bins_x) along x."""
        both = stored(op("Concat", along_y, along_x, axis=1))
        y, x = op.several(2, "Split", both, [bins_y, bins_x], axis=1)
        split = functools.partial(op.several, pool.taps, "Split", num_outputs=pool.taps)
        return [split(y, axis=2), split(op("Transpose", x, perm=[0, 2, 1]), axis=1)]

    def weighted_sum(values: list[str], weights: list[str]) -> str:
        pairs = zip(values, weights, strict=True)
        terms = [op("Mul", value, op("Unsqueeze", weight, [3])) for value, weight in pairs]
        return functools.reduce(functools.partial(op, "Add"), terms)

    def features(y: str, x: str) -> str:
        return op("Cast", op("Gather", table, op("Add", y, x)), to=TensorProto.FLOAT)

    table = stored(pool.table)
    ys, xs = each_tap(pool.y, pool.x)
    weights_y, weights_x = each_tap(pool.weight_y, pool.weight_x)
    lines = [weighted_sum([features(y, x) for x in xs], weights_x) for y in ys]
    _replace_sums(model, pool, op, weighted_sum(lines, weights_y))
    set_metadata(model, {CHAIN_KEY: dump_record(pool)})


def find_chain(model: onnx.ModelProto) -> BinSums | None:
    text = metadata_of(model).get(CHAIN_KEY)
    return load_record(BinSums, text, "The model's note of its RoIAlign") if text else None


def pool_in_parts(model: onnx.ModelProto, pool: BinSums, parts: int, *, half: bool = False) -> None:
    """Compute `pool.sums` as matrix products. `half` says that the table holds halves.

    `parts` must divide the bins. Gathering all the rows at once would take 800 MB for ResNet-50.
    """
    op = Builder(model.graph, "parts")

    def each_pair(operator: str, along_y: str, along_x: str) -> str:
        """(V · bins, taps²). Spelling the pairs out first gives the broadcast a long inner axis."""
        a, b = np.divmod(np.arange(pool.taps**2), pool.taps)
        y = op("Unsqueeze", op("Gather", along_y, a, axis=2), [2])
        x = op("Unsqueeze", op("Gather", along_x, b, axis=2), [1])
        return op("Reshape", op(operator, y, x), [-1, pool.taps**2])

    def split(value: str) -> list[str]:
        return op.several(parts, "Split", value, num_outputs=parts) if parts > 1 else [value]

    rows, weights = each_pair("Add", pool.y, pool.x), each_pair("Mul", pool.weight_y, pool.weight_x)
    weights = op("Cast", weights, to=TensorProto.FLOAT16) if half else weights
    pieces = zip(split(op("Unsqueeze", weights, [1])), split(rows), strict=True)
    products = [op("MatMul", w, op("Gather", pool.table, r)) for w, r in pieces]
    sums = op("Squeeze", op("Concat", *products, axis=0), [1])
    shape = op("Concat", [-1, *pool.bins], op("Shape", pool.table, start=1), axis=0)
    binned = op("Reshape", sums, shape)
    _replace_sums(model, pool, op, op("Cast", binned, to=TensorProto.FLOAT) if half else binned)
    set_metadata(model, {CHAIN_KEY: None, PARTS_KEY: json.dumps([pool.table, rows, weights, sums])})


def _replace_sums(model: onnx.ModelProto, pool: BinSums, op: Builder, result: str) -> None:
    nodes = list(model.graph.node)
    place = next(i for i, node in enumerate(nodes) if pool.sums in node.output)
    nodes[place : place + 1] = [*op.nodes, helper.make_node("Identity", [result], [pool.sums])]
    set_nodes(model.graph, nodes)
    keep_outputs(model)
