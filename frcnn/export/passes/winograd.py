"""Rewrites 3x3 convolutions as Winograd's F(m x m, 3 x 3), where a CPU gains by it.

A tile of (m + 2)² pixels gives m² outputs in (m + 2)² multiplications for each pair of channels,
against 9m² done directly: a fifth as many for m = 6. With channels last, all of it is a Gather
and three MatMuls. The weights are transformed in the graph, so the file does not grow, and an
engine folds that when it loads.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper

from frcnn.export.passes.channels_last import TO_FIRST, TO_LAST
from frcnn.runtime.graphs.editing import (
    Builder,
    Shape,
    Shapes,
    attributes,
    keep_outputs,
    set_nodes,
    weight_shapes,
)

_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)  # These keep the rounding error smallest.
_PART_BYTES = 12 << 20  # Parts of this size stay in the cache from one step to the next.
# The cost model's constants, in multiply-adds: moving a float, and fetching a weight from memory.
_MOVE, _FETCH = 16, 30


def use_winograd(model: onnx.ModelProto, shapes: Shapes) -> None:
    """Decide for each convolution by its usual size in `shapes`. Any size still works."""
    weights = weight_shapes(model)
    convolutions = [node for node in model.graph.node if _is_plain_3x3(node, weights)]
    plans = {
        node.output[0]: plan
        for node in convolutions
        if (plan := _plan(shapes[node.input[0]], weights[node.input[1]][0]))
    }
    rewrite(model, plans)


def rewrite(model: onnx.ModelProto, plans: Mapping[str, tuple[int, int]]) -> None:
    """`plans` gives the tile size and the number of parts for convolutions, by their outputs."""
    graph = model.graph
    weights = weight_shapes(model)
    readers: dict[str, list[Any]] = {output.name: [None] for output in graph.output}
    for node in graph.node:
        for name in node.input:
            readers.setdefault(name, []).append(node)
    op = Builder(graph, "winograd")
    absorbed = set()
    for node in graph.node:
        if node.output[0] in plans:
            after = readers[node.output[0]]
            relu = len(after) == 1 and after[0] is not None and after[0].op_type == "Relu"
            name = after[0].output[0] if relu else node.output[0]
            absorbed.add(name)
            result = _convolve(op, node, weights[node.input[1]], *plans[node.output[0]], relu=relu)
            op.nodes.append(helper.make_node("Transpose", [result], [name], perm=TO_FIRST))
        elif node.output[0] not in absorbed:
            op.nodes.append(node)
    set_nodes(graph, op.nodes)
    keep_outputs(model)


def _is_plain_3x3(node: onnx.NodeProto, weights: Mapping[str, Shape]) -> bool:
    if node.op_type != "Conv" or weights.get(node.input[1], ())[2:] != (3, 3):
        return False
    settings = attributes(node)
    steps = {*settings.get("strides", ()), *settings.get("dilations", ()), settings.get("group", 1)}
    return steps == {1} and settings.get("pads") == [1, 1, 1, 1]


def _plan(shape: Shape, outputs: int) -> tuple[int, int] | None:
    batch, inputs, height, width = shape

    def tiles(m: int) -> int:
        return batch * math.ceil(height / m) * math.ceil(width / m)

    def cost(m: int) -> int:
        area = (m + 2) ** 2
        transforms = area * (area * inputs + m * m * outputs) * 3 // 2
        moves = _MOVE * 2 * (area * inputs + m * m * outputs)
        return tiles(m) * (transforms + moves) + (tiles(m) + _FETCH) * area * inputs * outputs

    m = min((4, 5, 6) if batch > 1 else (4, 6), key=cost)  # 5 wastes least of a 14x14 RoI.
    if cost(m) > 0.85 * (batch * height * width + _FETCH) * 9 * inputs * outputs:
        return None
    return m, math.ceil(tiles(m) * (m + 2) ** 2 * max(inputs, outputs) * 4 / _PART_BYTES)


def _matrices(m: int) -> list[NDArray[np.float64]]:
    """The transforms of a flattened input tile, of a filter, and back to an output tile."""

    def evaluate(degree: int) -> NDArray[np.float64]:
        """A polynomial's values at the points and at infinity, from its coefficients."""
        at_points = np.vander(np.array(_POINTS[: m + 1], float), degree, increasing=True)
        return np.vstack([at_points, np.eye(degree)[-1]])

    one_axis = (np.linalg.inv(evaluate(m + 2)).T, evaluate(3), evaluate(m).T)
    return [np.kron(matrix, matrix).astype(float) for matrix in one_axis]


def _convolve(
    op: Builder, node: onnx.NodeProto, weight: Shape, m: int, parts: int, *, relu: bool
) -> str:
    """The convolution's (N, H, W, outputs) result."""
    outputs, inputs = weight[:2]
    area = (m + 2) ** 2
    to_tile, to_filter, from_tile = _matrices(m)
    taps = op("Reshape", op("Transpose", node.input[1], perm=[2, 3, 1, 0]), [9, -1])
    filters = op("Reshape", op("MatMul", to_filter, taps), [area, inputs, outputs])

    last = op("Transpose", node.input[0], perm=TO_LAST)
    table = op("Concat", np.zeros((1, inputs)), op("Reshape", last, [-1, inputs]), axis=0)
    sources, places = _indices(op, op("Shape", last), m, parts)
    results = []
    for rows in sources:
        tiles = op("Reshape", op("Gather", table, rows), [area, -1])
        spectra = op("Reshape", op("MatMul", to_tile, tiles), [area, -1, inputs])
        products = op("Reshape", op("MatMul", spectra, filters), [area, -1])
        result = op("Reshape", op("MatMul", from_tile, products), [-1, outputs])
        if len(node.input) > 2 and node.input[2]:
            result = op("Add", result, node.input[2])
        results.append(op("Relu", result) if relu else result)
    return op("Gather", op("Concat", *results, axis=0) if parts > 1 else results[0], places)


def _indices(op: Builder, shape: str, m: int, parts: int) -> tuple[list[str], str]:
    """For each part, the (area, tiles) rows that its tiles read, where row 0 is the padding. Then
    the (N, H, W) rows of the parts' results that make up the output."""
    batch, height, width = (op("Gather", shape, axis) for axis in range(3))

    def ceil_div(a: str, b: int) -> str:
        return op("Div", op("Add", a, b - 1), b)

    def divide(a: str, b: Any) -> tuple[str, str]:
        quotient = op("Div", a, b)
        return quotient, op("Sub", a, op("Mul", quotient, b))

    def join(high: str, base: Any, low: Any) -> str:
        return op("Add", op("Mul", high, base), low)

    down, across = ceil_div(height, m), ceil_div(width, m)
    per_part = ceil_div(op("Mul", op("Mul", batch, down), across), parts)

    band, tile_x = divide(op("Range", 0, op("Mul", per_part, parts), 1), across)
    image, tile_y = divide(band, down)
    offsets = np.arange(-1, m + 1)
    y, x = join(tile_y, m, offsets[:, None, None]), join(tile_x, m, offsets[:, None])
    y_inside = op(
        "And", op("And", op("Greater", y, -1), op("Less", y, height)), op("Less", image, batch)
    )
    x_inside = op("And", op("Greater", x, -1), op("Less", x, width))
    row = join(join(image, height, y), width, op("Add", x, 1))
    rows = op("Reshape", op("Where", op("And", y_inside, x_inside), row, 0), [(m + 2) ** 2, -1])
    sources = op.several(parts, "Split", rows, axis=1, num_outputs=parts) if parts > 1 else [rows]

    tile_y, y = divide(op("Reshape", op("Range", 0, height, 1), [-1, 1]), m)
    tile_x, x = divide(op("Range", 0, width, 1), m)
    image = op("Reshape", op("Range", 0, batch, 1), [-1, 1, 1])
    part, tile = divide(join(join(image, down, tile_y), across, tile_x), per_part)
    return sources, join(join(part, m * m, join(y, m, x)), per_part, tile)
