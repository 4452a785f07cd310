"""Traces our model with `torch.export`, and translates it to ONNX."""

import contextlib
import io
import logging
import math
import warnings
from collections.abc import Iterator
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from frcnn.core.contract import input_types, map_types
from frcnn.core.errors import FrcnnError, first_line
from frcnn.core.spec import ModelSpec, Size
from frcnn.export.graph import Graph
from frcnn.export.passes.lowering import TRANSLATIONS
from frcnn.export.passes.size_guards import allowing_sizes_of_one, size_assumptions
from frcnn.models.faster_rcnn import FasterRCNN, Outputs
from frcnn.models.freeze import blank_inputs

OPSET = 18
NEEDS_FIXED_SIZE = "export it for one camera with --image-size HEIGHTxWIDTH"
_MOST_UNPROVEN = 24
_LONGEST_FORMULA = 400


def trace(model: FasterRCNN) -> Graph:
    """`model` must come from `lower`."""
    spec = model.spec
    free = torch.export.Dim.DYNAMIC
    fixed = len(spec.input_sizes()) == 1
    example = blank_inputs(model, 2)
    shapes = [{0: free} if fixed else {0: free, 2: free, 3: free}, *[{0: free}] * len(example[1:])]
    absent = Outputs._field_defaults.keys() - map_types(spec).keys()
    try:
        with _quiet(), allowing_sizes_of_one(), _watching_sizes(model):
            program = torch.export.export(model, example, dynamic_shapes=shapes, strict=False)
            unproven = _unproven_shapes(program, spec)
            result = torch.onnx.export(
                program,
                input_names=list(input_types(spec)),
                output_names=[name for name in Outputs._fields if name not in absent],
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
    return Graph(result.model_proto, spec, unproven)


def _unproven_shapes(
    program: torch.export.ExportedProgram, spec: ModelSpec
) -> tuple[tuple[int, Size], ...]:
    """The graph is proven where the trace's assumptions hold. Elsewhere it must be compared."""
    holds, sizes = size_assumptions(program), sorted(spec.input_sizes(), key=math.prod)
    unproven = tuple((n, size) for size in sizes for n in (1, 2) if not holds(n, *size))
    if len(unproven) > _MOST_UNPROVEN:
        raise FrcnnError(f"The model's code branches on the input's size: {NEEDS_FIXED_SIZE}.")
    return unproven


@contextlib.contextmanager
def _watching_sizes(model: FasterRCNN) -> Iterator[None]:
    """Where layers pad by their input's size, as timm's `tf_` ones do, the formula for each size
    holds several copies of the one before, and working with them soon takes hours."""

    def check(module: nn.Module, inputs: object, output: object) -> None:
        if isinstance(output, Tensor) and len(str(output.shape)) > _LONGEST_FORMULA:
            raise FrcnnError(
                f"The model's padding depends on the input's size: {NEEDS_FIXED_SIZE}."
            )

    with ExitStack() as hooks:
        for module in model.backbone.modules():
            if isinstance(module, nn.Conv2d):
                hooks.enter_context(module.register_forward_hook(check))
        yield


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
