"""Traces our model with `torch.export`, and translates it to ONNX."""

import contextlib
import io
import itertools
import logging
import math
import warnings
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import onnx
import torch
from torch.fx.experimental import _config as shape_config

from frcnn.core.contract import INPUTS
from frcnn.core.errors import FrcnnError, first_line
from frcnn.core.spec import ModelSpec, Size
from frcnn.export.passes.lowering import TRANSLATIONS, lower
from frcnn.models.faster_rcnn import FasterRCNN, Outputs
from frcnn.models.freeze import blank_inputs

OPSET = 18
NEEDS_FIXED_SIZE = "export it for one camera with --image-size HEIGHTxWIDTH"
_MOST_UNPROVEN = 24


class Trace(NamedTuple):
    """`unproven` lists each (batch, padded size) for which the trace may not hold."""

    model: onnx.ModelProto
    unproven: list[tuple[int, Size]]


def trace(model: FasterRCNN) -> Trace:
    spec = model.spec
    lower(model)
    free = torch.export.Dim.DYNAMIC
    fixed = len(spec.input_sizes()) == 1
    shapes = ({0: free} if fixed else {0: free, 2: free, 3: free}, {0: free}, {0: free})
    example = blank_inputs(spec, 2, spec.typical_input_size())
    try:
        # Size-oblivious: otherwise the trace takes it that no dimension is ever 1.
        with _quiet(), shape_config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
            program = torch.export.export(model, example, dynamic_shapes=shapes, strict=False)
            unproven = _where_assumptions_fail(program, spec)
            result = torch.onnx.export(
                program,
                input_names=INPUTS,
                output_names=Outputs._fields,
                opset_version=OPSET,
                custom_translation_table=TRANSLATIONS,
                dynamo=True,
                verbose=False,
            )
    except FrcnnError:
        raise
    except Exception as error:
        cause = error.__cause__ or error
        advice = "" if fixed else f" If its code depends on the input's size, {NEEDS_FIXED_SIZE}."
        raise FrcnnError(
            f"PyTorch cannot export the model: {first_line(cause)}.{advice}"
        ) from error
    assert result is not None
    return Trace(result.model_proto, unproven)


def _where_assumptions_fail(program: Any, spec: ModelSpec) -> list[tuple[int, Size]]:
    """Tracing assumes an answer wherever code branches on a size, and ONNX drops the assumption.

    The graph is proven where they all hold. Everywhere else it has to be run and compared.
    """
    images = next(node for node in program.graph.nodes if node.name == "images").meta["val"]
    sides = [images.shape[axis] for axis in (0, 2, 3)]
    symbols = [side.node._expr if isinstance(side, torch.SymInt) else None for side in sides]
    shape_env = sides[0].node.shape_env
    asserted = [item for items in shape_env.deferred_runtime_asserts.values() for item in items]
    assumptions = [
        (guard.expr, [i for i, s in enumerate(symbols) if s in guard.expr.free_symbols])
        for guard in (*shape_env.guards, *asserted)
        # Every export is checked with a batch of one and of two.
        if guard.expr.free_symbols <= set(symbols) and guard.expr.free_symbols != {symbols[0]}
    ]

    @cache
    def holds(number: int, values: tuple[int, ...]) -> bool:
        expression, axes = assumptions[number]
        return bool(expression.xreplace({symbols[i]: v for i, v in zip(axes, values, strict=True)}))

    unproven = []
    for size in sorted(spec.input_sizes(), key=math.prod):
        for shape in ((1, *size), (2, *size)):
            values = (tuple(shape[i] for i in axes) for _, axes in assumptions)
            if not all(map(holds, itertools.count(), values)):
                unproven.append((shape[0], size))
    if len(unproven) > _MOST_UNPROVEN:
        raise FrcnnError(f"The model's code branches on the input's size: {NEEDS_FIXED_SIZE}.")
    return unproven


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns about its own internals, which users can do nothing about."""
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(disabled)
