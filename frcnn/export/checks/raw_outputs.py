"""Checks a graph's raw outputs against the reference's, stage by stage, on made-up images."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from frcnn.core.contract import Arrays, Status, graph_inputs
from frcnn.core.errors import FrcnnError
from frcnn.core.spec import ModelSpec, Size, size_text
from frcnn.datasets.scenes import made_up_image
from frcnn.export.graph import Graph
from frcnn.export.passes.trace import NEEDS_FIXED_SIZE
from frcnn.runtime.graphs.editing import set_values
from frcnn.runtime.preprocess import gain_and_bias
from frcnn.sources.reference import Reference, Stage

TOLERANCES = {"fp32": 1e-3, "fp16": 5e-2}
"""The largest error allowed in a learned layer's output, over that output's largest value."""
_BOXES = ((0, 0, 1, 1), (0.3, 0.2, 0.7, 0.7), (0.1, 0.6, 0.3, 0.8), (0.9, 0.4, 1, 0.47))
"""As shares of the image: sizes that pool from different maps."""


class Mismatch(FrcnnError):
    pass


def check_raw_outputs(graph: Graph, reference: Reference) -> None:
    """Check the usual size, a batch of another, and each of the graph's unproven shapes."""
    spec = graph.spec
    try:
        _check_shape(graph, reference, 1, spec.typical_input_size())
        if spec.has_maps:
            _check_maps(graph, reference)
    except Mismatch as error:
        advice = " Try --precision fp32." if spec.precision != "fp32" else ""
        raise FrcnnError(f"{error}, so nothing was written.{advice}") from error
    # A narrow upright size: cheap, and as far as can be from the one that was traced.
    narrow = min(spec.input_sizes(), key=lambda size: (size[1] < 64, size[1], -size[0]))
    for batch, size in dict.fromkeys([(2, narrow), *graph.unproven]):
        if not reference.takes(size):  # Then there is no answer to differ from.
            continue
        try:
            _check_shape(graph, reference, batch, size)
        except FrcnnError as error:
            advice = "" if spec.image_size else f": {NEEDS_FIXED_SIZE}"
            raise FrcnnError(
                f"The export does not hold for every input shape, so nothing was written{advice}. "
                f"({str(error).rstrip('.')}.)"
            ) from error


def _check_shape(graph: Graph, reference: Reference, batch: int, padded: Size) -> None:
    """Compare the last image of a made-up batch."""
    inputs = made_up_inputs(graph.spec, batch, padded)
    outputs = graph.backend.runner(inputs)
    if outputs["status"][-1] & Status.TOO_MANY_THIN_ROIS.value:
        inputs["suppressed"][..., graph.spec.thin_rois // graph.spec.levels :] = 1
        outputs = graph.backend.runner(inputs)
    _compare(reference.stages(*_last_image(inputs, outputs)), graph.spec, padded)


def _check_maps(graph: Graph, reference: Reference) -> None:
    """The heads are handed boxes, since a model may find nothing in a made-up image."""
    spec, padded = graph.spec, graph.spec.typical_input_size()
    inputs, rows = made_up_inputs(spec, 1, padded), np.arange(spec.detections.top_n)
    shares = np.resize(_BOXES, (1, len(rows), 4))
    given: Arrays = {
        "boxes": (shares * np.tile(inputs["sizes"][0, ::-1], 2)).astype(np.float32),
        "labels": ((rows % len(spec.class_names) + 1) * (rows < len(_BOXES))).astype(np.int32)[
            None
        ],
    }
    heads = graph.copy()
    set_values(heads.proto.graph, given)
    outputs = heads.backend.runner(inputs)
    _compare(reference.map_stages(*_last_image(inputs, outputs)), spec, padded)


def _last_image(inputs: Arrays, outputs: Arrays) -> tuple[Tensor, Size, dict[str, Tensor]]:
    ours = {name: torch.from_numpy(values[-1]) for name, values in outputs.items()}
    height, width = inputs["sizes"][-1].tolist()
    return torch.from_numpy(inputs["images"][-1]), (height, width), ours


def _compare(stages: Iterable[Stage], spec: ModelSpec, padded: Size) -> None:
    for name, found, expected, is_learned in stages:
        limit = TOLERANCES[spec.precision if is_learned else "fp32"]
        if not expected.isfinite().all():
            raise FrcnnError(f"The source model's {name} are not finite: check its weights.")
        if not found.isfinite().all():
            raise FrcnnError(f"The model's {name} overflow in {spec.precision}: export it in fp32.")
        if found.shape != expected.shape:
            problem = f"have shape {tuple(found.shape)}, not {tuple(expected.shape)}"
        elif not found.numel():
            continue
        else:
            error = (found - expected).abs().max() / expected.abs().max().clamp(min=0.1)
            if error <= limit:
                continue
            problem = f"differ from PyTorch's by {error:.2%} of their range ({limit:.1%} may)"
        raise Mismatch(f"At {size_text(padded)}, the {spec.precision} export's {name} {problem}")


def made_up_inputs(spec: ModelSpec, batch: int, padded: Size) -> Arrays:
    gain, bias = gain_and_bias(spec.transform, 255)
    slack = min(spec.transform.size_divisible - 1, 3)
    height, width = padded[0] - slack, padded[1] - slack
    images = np.zeros((batch, spec.transform.channels, *padded), np.float32)
    for seed, image in enumerate(images):
        pixels = made_up_image(seed, (height, width), spec.transform.channels)
        image[:, :height, :width] = (pixels * gain + bias).transpose(2, 0, 1)
    return graph_inputs(spec, [(image, (height, width)) for image in images])
