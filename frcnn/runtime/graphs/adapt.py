"""Gives a graph that was exported for TensorRT the form that suits ONNX Runtime, as it loads."""

import onnx

from frcnn.runtime.graphs.halves import has_halves, widen
from frcnn.runtime.graphs.pooling import (
    MOST_PARTS_ON_A_CPU,
    MOST_PARTS_ON_A_GPU,
    find_chains,
    pool_in_parts,
)
from frcnn.runtime.graphs.quantize import requantize_for_cpu
from frcnn.runtime.graphs.rows import skip_padding_rows


def adapt_for_cpu(model: onnx.ModelProto, *, round_as_gpu: bool = False) -> bytes:
    """Changes `model`, and returns it serialised.

    By default it takes the CPU's fastest arithmetic. With `round_as_gpu`, halves and int8 values
    are rounded just where a GPU would round them, which is slower.
    """
    if has_halves(model):
        widen(model, rounded=round_as_gpu)
    pool_in_parts(model, find_chains(model), MOST_PARTS_ON_A_CPU)
    skip_padding_rows(model)
    if not round_as_gpu:
        requantize_for_cpu(model)
    return bytes(model.SerializeToString())


def adapt_for_cuda(model: onnx.ModelProto) -> bytes:
    """Changes `model`, and returns it serialised."""
    pool_in_parts(model, find_chains(model), MOST_PARTS_ON_A_GPU, half=has_halves(model))
    return bytes(model.SerializeToString())
