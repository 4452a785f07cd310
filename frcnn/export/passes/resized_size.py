"""`Transform.resized`, as ONNX nodes.

It is worked out in double precision, which neither TensorRT nor OpenVINO has, and the rounding
shows: a short side that should become 800 often becomes 799. So the rounding is reproduced in whole
numbers. OpenVINO divides even those as floats, so they are kept under 2²⁴ for as long as a side
times `max_size` is.
"""

import numpy as np

from frcnn.core.spec import Transform
from frcnn.runtime.graphs.editing import Builder

_POWERS_OF_TWO = 2 ** np.arange(18, dtype=np.int64)


def resized_size(op: Builder, transform: Transform, size: str) -> str:
    """`size` and the result are int64 (height, width). A side is never less than 1."""
    if transform.fixed_size:
        return op.constant(transform.fixed_size)
    if transform.min_size is None:
        return size
    sides = [op("Gather", size, axis) for axis in (0, 1)]
    short, long = op("Min", *sides), op("Max", *sides)
    min_size, max_size = transform.min_size, transform.max_size
    long_is_limit = op("Less", op("Mul", short, max_size), op("Mul", long, min_size))
    top = op("Where", long_is_limit, max_size, min_size)
    bottom = op("Where", long_is_limit, long, short)

    def scaled(side: str) -> str:
        if transform.rounding == "down":
            return _floor_of_scaled(op, side, top, bottom)
        halves = _floor_of_scaled(op, side, op("Mul", top, 2), bottom)
        if transform.rounding == "nearest, in two steps":
            # Its second step rounds a side that ends in exactly a half up far more often than down.
            halves = op(
                "Where", long_is_limit, op("Div", op("Mul", side, 2 * max_size), long), halves
            )
        return op("Div", op("Add", halves, 1), 2)

    resized = (op("Unsqueeze", scaled(side), [0]) for side in sides)
    # No side passes max_size, but TensorRT must see that, to reserve no more memory.
    return op("Min", op("Max", op("Concat", *resized, axis=0), [1]), [max_size])


def _floor_of_scaled(op: Builder, side: str, top: str, bottom: str) -> str:
    """floor(side * (top / bottom)), as double precision gives it.

    That differs from the true value only if this is a whole number, the quotient was rounded down,
    and the product then falls more than halfway to the double below.
    """
    product = op("Mul", side, top)
    whole = op("Div", product, bottom)
    is_whole = op("Equal", op("Mul", whole, bottom), product)

    # Powers of two change no rounding. These bring the quotient between 1 and 2.
    bottom = _doubled_until(op, bottom, top)
    top = _doubled_until(op, top, bottom)
    lost = top  # Becomes what is left over once the quotient has its 52 bits.
    for bits in (8, 8, 9, 9, 9, 9):
        shifted = op("Mul", lost, 2**bits)
        lost = op("Sub", shifted, op("Mul", op("Div", shifted, bottom), bottom))
    lost = op("Where", op("Less", op("Add", lost, lost), bottom), lost, 0)

    # The product is short by whole · lost / (top · 2⁵²), and doubles are power / 2⁵³ apart there.
    power = _power_of_two_from(op, whole)
    is_far = op("Greater", op("Mul", op("Mul", whole, lost), 4), op("Mul", top, power))
    return op("Where", op("And", is_whole, is_far), op("Sub", whole, 1), whole)


def _doubled_until(op: Builder, value: str, limit: str) -> str:
    factor = op("Div", op("Sub", op("Add", value, limit), 1), value)
    return op("Mul", value, _power_of_two_from(op, factor))


def _power_of_two_from(op: Builder, value: str) -> str:
    """The smallest that is at least as large."""
    large_enough = op("Where", op("Less", _POWERS_OF_TWO, value), 2**17, _POWERS_OF_TWO)
    return op("ReduceMin", large_enough, keepdims=0)
