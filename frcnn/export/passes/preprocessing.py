"""What `frcnn.runtime.preprocess` does, as ONNX nodes that read the input `image`.

Whole numbers are held in floats, which TensorRT and OpenVINO both compute exactly below 2²⁴.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from onnx import TensorProto

from frcnn.core.spec import ModelSpec
from frcnn.runtime.byte_resizes import OPENCV_BITS, PILLOW_BITS
from frcnn.runtime.graphs.editing import Builder
from frcnn.runtime.preprocess import gain_and_bias

Pick = Callable[[str, str], str]
"""From some rows and some columns to those pixels, as floats (N, columns, channels, rows)."""
_TO_PLANAR = [0, 2, 3, 1]


class Sizes(NamedTuple):
    """The names of three int64 (height, width) pairs."""

    original: str
    resized: str
    padded: str


class _Axis(NamedTuple):
    """Floats on the device: the old length, the new one, and each padded pixel's place."""

    old: str
    new: str
    places: str


class _Taps(NamedTuple):
    """For each pixel along an axis: the two old ones around it, and the second's weight."""

    first: str
    second: str
    weight: str


def preprocess_nodes(op: Builder, spec: ModelSpec, sizes: Sizes) -> str:
    y, x = (_axis(op, sizes, axis) for axis in (0, 1))
    pick = partial(_pick_on_gpu if spec.target == "gpu" else _pick_on_cpu, op, sizes)
    if spec.transform.filter == "pillow":
        planar = _as_pillow(op, sizes, y, x, casts_first=spec.target == "gpu")
    else:
        resize = _in_float if spec.transform.filter == "float" else _as_opencv
        planar = op("Transpose", resize(op, pick, y, x), perm=_TO_PLANAR)
    gain, bias = (values[:, None, None] for values in gain_and_bias(spec.transform, 255))
    rows, columns = (_floats(op, op("Less", axis.places, axis.new)) for axis in (y, x))
    inside = op("Mul", op("Unsqueeze", rows, [1]), columns)
    return op("Mul", op("Add", op("Mul", planar, gain), bias), inside)


def on_device(op: Builder, size: str, dtype: int = TensorProto.FLOAT) -> str:
    """See `frcnn.models.anchors.measure`."""
    sides = [op("Gather", size, axis) for axis in (0, 1)]
    ranges = [op("Range", side, op("Add", side, 1), 1) for side in sides]
    return op("Cast", op("Concat", *ranges, axis=0), to=dtype)


def _axis(op: Builder, sizes: Sizes, axis: int) -> _Axis:
    old, new = (op("Gather", on_device(op, size), [axis]) for size in sizes[:2])
    return _Axis(old, new, _floats(op, op("Range", 0, op("Gather", sizes.padded, axis), 1)))


def _floats(op: Builder, values: str) -> str:
    return op("Cast", values, to=TensorProto.FLOAT)


def _as_index(op: Builder, cells: str, axis: _Axis) -> str:
    """Kept inside the picture."""
    return op("Cast", op("Min", op("Relu", cells), op("Sub", axis.old, 1.0)), to=TensorProto.INT32)


def _shifted(op: Builder, values: str, bits: int) -> str:
    return op("Floor", op("Mul", values, 2.0**-bits))


def _pick_on_cpu(op: Builder, sizes: Sizes, rows: str, columns: str) -> str:
    """Columns are picked after a transpose: long runs are much quicker to gather than pixels."""
    upright = op("Transpose", op("Gather", "image", rows, axis=1), perm=[0, 2, 3, 1])
    return op("Cast", op("Gather", upright, columns, axis=1), to=TensorProto.FLOAT)


def _pick_on_gpu(op: Builder, sizes: Sizes, rows: str, columns: str) -> str:
    """One Gather. TensorRT can only cast uint8, but it fuses that in."""
    shape = op("Concat", [0, -1], op("Shape", "image", start=3), axis=0)
    pixels = op("Reshape", op("Cast", "image", to=TensorProto.FLOAT), shape)
    width = op("Gather", on_device(op, sizes.original, TensorProto.INT32), [1])
    places = op("Add", op("Mul", rows, width), op("Unsqueeze", columns, [1]))
    return op("Transpose", op("Gather", pixels, places, axis=1), perm=[0, 1, 3, 2])


def _taps(op: Builder, axis: _Axis, at: str) -> _Taps:
    first = op("Floor", at)
    places = (_as_index(op, cells, axis) for cells in (first, op("Add", first, 1.0)))
    return _Taps(*places, op("Sub", at, first))  # type: ignore[call-arg]


def _in_float(op: Builder, pick: Pick, y: _Axis, x: _Axis) -> str:
    """Only the pixels that are needed become floats, so a large picture costs little more."""

    def taps(axis: _Axis) -> _Taps:
        scaled = op("Mul", op("Div", axis.old, axis.new), op("Add", axis.places, 0.5))
        return _taps(op, axis, op("Relu", op("Sub", scaled, 0.5)))

    def blend(a: str, b: str, weight: str) -> str:
        return op("Add", op("Mul", op("Sub", b, a), weight), a)

    down, across = taps(y), taps(x)
    left, right = (
        blend(pick(down.first, columns), pick(down.second, columns), down.weight)
        for columns in across[:2]
    )
    return blend(left, right, op("Unsqueeze", across.weight, [1, 2]))


def _twice_centres(op: Builder, axis: _Axis) -> str:
    """Each new pixel's centre, in old pixels, times 2 · new: a whole number."""
    return op("Mul", op("Add", op("Add", axis.places, axis.places), 1.0), axis.old)


def _as_opencv(op: Builder, pick: Pick, y: _Axis, x: _Axis) -> str:
    def place(axis: _Axis) -> str:
        return op("Div", op("Sub", _twice_centres(op, axis), axis.new), op("Mul", axis.new, 2.0))

    def weights(share: str) -> list[str]:
        return [op("Round", op("Mul", x, 2.0**OPENCV_BITS)) for x in (op("Sub", 1.0, share), share)]

    down, across = _taps(op, y, place(y)), _taps(op, x, op("Relu", place(x)))
    left, right = weights(op("Unsqueeze", across.weight, [1, 2]))
    terms = []
    for rows, weight in zip(down[:2], weights(down.weight), strict=True):
        pair = (
            op("Mul", pick(rows, across.first), left),
            op("Mul", pick(rows, across.second), right),
        )
        terms.append(_shifted(op, op("Mul", _shifted(op, op("Add", *pair), 4), weight), 16))
    return _shifted(op, op("Add", op("Add", *terms), 2.0), 2)


def _as_pillow(op: Builder, sizes: Sizes, y: _Axis, x: _Axis, *, casts_first: bool) -> str:
    """Across and then down, each along axis 1. The result is planar."""
    values = _floats(op, "image") if casts_first else "image"
    half = PILLOW_BITS // 2
    for number, axis in ((1, x), (0, y)):
        old, new = (op("Gather", size, number) for size in sizes[:2])
        count = op("Add", op("Div", op("Mul", op("Max", old, new), 2), new), 1)
        cells, *halves = _pillow_taps(op, axis, count)
        turned = op("Transpose", values, perm=[0, 2, 3, 1] if number else [0, 3, 2, 1])
        pixels = _floats(op, op("Gather", turned, cells, axis=1))  # (N, new, taps, channels, other)
        high, low = (
            op("ReduceSum", op("Mul", pixels, op("Unsqueeze", part, [2, 3])), [2], keepdims=0)
            for part in halves
        )
        values = _shifted(
            op, op("Add", op("Add", high, _shifted(op, low, half)), 2.0 ** (half - 1)), half
        )
    return op("Transpose", values, perm=[0, 2, 1, 3])


def _pillow_taps(op: Builder, axis: _Axis, count: str) -> tuple[str, str, str]:
    """For each new pixel, `count` old ones, and the high and low halves of their weights.

    The halves are found and summed apart, since a whole sum takes 30 bits.
    Lengths here are times 2 · new.
    """
    centres, pixel = op("Unsqueeze", _twice_centres(op, axis), [1]), op("Mul", axis.new, 2.0)
    reach = op("Mul", op("Max", axis.old, axis.new), 2.0)
    first = op("Floor", op("Div", op("Add", op("Sub", centres, reach), axis.new), pixel))
    cells = op("Add", op("Relu", first), _floats(op, op("Range", 0, count, 1)))
    gaps = op("Abs", op("Sub", op("Add", op("Mul", cells, pixel), axis.new), centres))
    heights = op(
        "Mul", op("Relu", op("Sub", reach, gaps)), _floats(op, op("Less", cells, axis.old))
    )
    total, shift = op("Max", op("ReduceSum", heights, [1]), 1.0), 2.0 ** (PILLOW_BITS // 2)
    high = op("Floor", op("Div", op("Mul", heights, shift), total))
    left_over = op("Sub", op("Mul", heights, shift), op("Mul", high, total))
    low = op("Floor", op("Add", op("Div", op("Mul", left_over, shift), total), 0.5))
    return _as_index(op, cells, axis), high, low
