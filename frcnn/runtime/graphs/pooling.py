"""The two forms that RoIAlign's weighted sums take in an ONNX graph.

TensorRT fuses a chain of Gathers and sums into one kernel that stores nothing on the way. ONNX
Runtime would make a pass over memory for each link, so it gets a few matrix products instead.
"""

import functools
import itertools
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto, helper

from frcnn.core.records import dump_record, load_record
from frcnn.runtime.graphs.editing import Builder, keep_outputs, metadata_of, set_metadata, set_nodes

CHAIN_KEY = "frcnn.bin_sums"
"""The metadata entry that holds the `BinSums` of a graph in the chain form. Those of later
heads have ".1", ".2" and so on after it."""
PARTS_KEY = "frcnn.pooling"
"""In the other form, the names of the table, rows, weights and sums, for OpenVINO to fuse.
Each head has four."""
MOST_PARTS_ON_A_CPU, MOST_PARTS_ON_A_GPU = 49, 7
"""A CPU wants parts that stay in its cache, and a GPU few kernels."""


@dataclass(frozen=True, kw_only=True)
class BinSums:
    """The names of the values in a graph for which, with V boxes and F channels:

        sums[v, i, j] = Σ weight_y[v, i, a] · weight_x[v, j, b] · table[y[v, i, a] + x[v, j, b]]

    a and b each run over `taps`, or are equal if the taps are `paired`. `sums` is float32
    (V, *bins, F), whatever the table's type.
    """

    table: str
    y: str
    x: str
    weight_y: str
    weight_x: str
    sums: str
    bins: tuple[int, int]
    taps: int
    paired: bool = False

    @property
    def format_needed(self) -> int:
        return 2 if self.paired else 1


def pool_as_chains(model: onnx.ModelProto, pools: Sequence[BinSums]) -> None:
    """Compute each one's `sums` in the form for TensorRT, and note where it is."""
    op = Builder(model.graph, "chain")
    for number, pool in enumerate(pools):
        _replace_sums(model, pool, op, _chain(op, pool))
        set_metadata(model, {_chain_key(number): dump_record(pool)})
    keep_outputs(model)


def _chain_key(number: int) -> str:
    return f"{CHAIN_KEY}.{number}" if number else CHAIN_KEY


def _chain(op: Builder, pool: BinSums) -> str:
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
    if pool.paired:
        weights = [op("Mul", *pair) for pair in zip(weights_y, weights_x, strict=True)]
        return weighted_sum(list(map(features, ys, xs)), weights)
    lines = [weighted_sum([features(y, x) for x in xs], weights_x) for y in ys]
    return weighted_sum(lines, weights_y)


def find_chains(model: onnx.ModelProto) -> list[BinSums]:
    texts = map(metadata_of(model).get, map(_chain_key, itertools.count()))
    what = "The model's note of its RoIAlign"
    return [load_record(BinSums, str(text), what) for text in itertools.takewhile(bool, texts)]


def pool_in_parts(
    model: onnx.ModelProto, pools: Sequence[BinSums], most_parts: int, *, half: bool = False
) -> None:
    """Compute each one's `sums` as matrix products. `half` says that the tables hold halves.

    Gathering all the rows at once would take 800 MB for ResNet-50.
    """
    op, names = Builder(model.graph, "parts"), []
    for number, pool in enumerate(pools):
        parts = max(n for n in range(1, most_parts + 1) if math.prod(pool.bins) % n == 0)
        result, fusable = _products(op, pool, parts, half)
        _replace_sums(model, pool, op, result)
        names += fusable
        set_metadata(model, {_chain_key(number): None, PARTS_KEY: json.dumps(names)})
    keep_outputs(model)


def _products(op: Builder, pool: BinSums, parts: int, half: bool) -> tuple[str, list[str]]:
    """The sums, and the names for `PARTS_KEY`."""

    def each_pair(operator: str, along_y: str, along_x: str) -> str:
        """(V · bins, pairs). Spelling the pairs out first gives the broadcast a long inner axis."""
        pairs = pool.taps if pool.paired else pool.taps**2
        if not pool.paired:
            a, b = np.divmod(np.arange(pairs), pool.taps)
            along_y, along_x = op("Gather", along_y, a, axis=2), op("Gather", along_x, b, axis=2)
        y, x = op("Unsqueeze", along_y, [2]), op("Unsqueeze", along_x, [1])
        return op("Reshape", op(operator, y, x), [-1, pairs])

    def split(value: str) -> list[str]:
        return op.several(parts, "Split", value, num_outputs=parts) if parts > 1 else [value]

    rows, weights = each_pair("Add", pool.y, pool.x), each_pair("Mul", pool.weight_y, pool.weight_x)
    weights = op("Cast", weights, to=TensorProto.FLOAT16) if half else weights
    pieces = zip(split(op("Unsqueeze", weights, [1])), split(rows), strict=True)
    products = [op("MatMul", w, op("Gather", pool.table, r)) for w, r in pieces]
    sums = op("Squeeze", op("Concat", *products, axis=0), [1])
    shape = op("Concat", [-1, *pool.bins], op("Shape", pool.table, start=1), axis=0)
    binned = op("Reshape", sums, shape)
    result = op("Cast", binned, to=TensorProto.FLOAT) if half else binned
    return result, [pool.table, rows, weights, sums]


def _replace_sums(model: onnx.ModelProto, pool: BinSums, op: Builder, result: str) -> None:
    nodes = list(model.graph.node)
    place = next(i for i, node in enumerate(nodes) if pool.sums in node.output)
    nodes[place : place + 1] = [*op.nodes, helper.make_node("Identity", [result], [pool.sums])]
    set_nodes(model.graph, nodes)
    op.nodes.clear()  # A later head still shares what they compute.
