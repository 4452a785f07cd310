"""Checks an exported graph's raw outputs against torchvision's, stage by stage.

Each stage of torchvision gets the graph's own results from the stage before. A tie that breaks
the other way then costs nothing, and the check has force even on an image with no detection.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.rpn import concat_box_prediction_layers
from torchvision.ops import batched_nms, clip_boxes_to_image

from frcnn.core.contract import Arrays, Status, tensor_types
from frcnn.core.errors import FrcnnError
from frcnn.core.spec import ModelSpec, Size, size_text
from frcnn.datasets.scenes import made_up_image
from frcnn.export.passes.trace import NEEDS_FIXED_SIZE
from frcnn.runtime.backends.cpu.backend import Runner
from frcnn.runtime.preprocess import gain_and_bias

TOLERANCES = {"fp32": 1e-3, "fp16": 5e-2}
"""The largest error allowed in a learned layer's output, over that output's largest value."""
_EXACT = TOLERANCES["fp32"]


class Mismatch(FrcnnError):
    pass


def check_graph(run: Runner, model: Any, spec: ModelSpec, unproven: list[tuple[int, Size]]) -> None:
    """Check the usual size, a batch of another, and each (batch, padded size) in `unproven`."""
    try:
        check_raw_outputs(run, model, spec, 1, spec.typical_input_size())
    except Mismatch as error:
        advice = " Try --precision fp32." if spec.precision != "fp32" else ""
        raise FrcnnError(f"{error}, so nothing was written.{advice}") from error
    # A narrow upright size: cheap, and as far as can be from the one that was traced.
    narrow = min(spec.input_sizes(), key=lambda size: (size[1] < 64, size[1], -size[0]))
    for batch, size in dict.fromkeys([(2, narrow), *unproven]):
        if not _can_run(model, spec, size):
            continue
        try:
            check_raw_outputs(run, model, spec, batch, size)
        except FrcnnError as error:
            advice = "" if spec.image_size else f": {NEEDS_FIXED_SIZE}"
            raise FrcnnError(
                f"The export does not hold for every input shape, so nothing was written{advice}. "
                f"({str(error).rstrip('.')}.)"
            ) from error


def _can_run(model: Any, spec: ModelSpec, size: Size) -> bool:
    """Where torchvision itself fails, there is no answer to differ from."""
    try:
        model.backbone(torch.zeros(1, spec.transform.channels, *size))
    except RuntimeError:
        return False
    return True


def check_raw_outputs(run: Runner, model: Any, spec: ModelSpec, batch: int, padded: Size) -> None:
    """Compare the last image of a made-up batch with what torchvision's `model` makes of it."""
    inputs = made_up_inputs(spec, batch, padded)
    ours = {name: torch.from_numpy(values[-1]) for name, values in run(inputs).items()}
    height, width = inputs["sizes"][-1].tolist()
    images = ImageList(torch.from_numpy(inputs["images"][-1:]), [(height, width)])
    tolerance = TOLERANCES[spec.precision]
    for name, found, expected, limit in _stages(model, spec, images, ours, tolerance):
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
    inputs = {name: np.zeros(*layout) for name, layout in tensor_types(spec, batch, padded).items()}
    gain, bias = gain_and_bias(spec.transform, 255)
    slack = min(spec.transform.size_divisible - 1, 3)
    height, width = inputs["sizes"][:] = (padded[0] - slack, padded[1] - slack)
    for seed, image in enumerate(inputs["images"]):
        pixels = made_up_image(seed, (height, width), spec.transform.channels)
        image[:, :height, :width] = (pixels * gain + bias).transpose(2, 0, 1)
    return {name: inputs[name] for name in ("images", "sizes", "suppressed")}


def _stages(
    model: Any, spec: ModelSpec, images: ImageList, ours: dict[str, Tensor], tolerance: float
) -> Iterator[tuple[str, Tensor, Tensor, float]]:
    rpn, heads, size = model.rpn, model.roi_heads, images.image_sizes[0]
    maps = model.backbone(images.tensors)
    maps = {"0": maps} if isinstance(maps, Tensor) else maps
    by_level = rpn.head(list(maps.values()))
    objectness, deltas = concat_box_prediction_layers(*by_level)
    yield "objectness scores", ours["objectness"], objectness.flatten(), tolerance
    yield "proposal offsets", ours["rpn_deltas"], deltas, tolerance

    anchors = rpn.anchor_generator(images, list(maps.values()))
    decoded = clip_boxes_to_image(rpn.box_coder.decode(ours["rpn_deltas"], anchors)[:, 0], size)
    counts = [level.numel() for level in by_level[0]]
    levels = zip(decoded.split(counts), ours["objectness"].split(counts), strict=True)
    for (boxes, logits), found in zip(levels, ours["rpn_boxes"], strict=True):
        best = logits.argsort(descending=True, stable=True)[: spec.level_top_n]
        # Logits nearer to zero than this all score exactly a half, so any order will do.
        ranked = logits[best].abs() > 1e-8
        yield "decoded anchors", found[: len(best)][ranked], boxes[best][ranked], _EXACT

    pooled = heads.box_roi_pool(maps, [ours["proposals"]], [size])
    logits, deltas = heads.box_predictor(heads.box_head(pooled))
    real = ours["class_logits"].ne(0).any(1)  # A graph for the CPU skips padded proposals.
    real |= (ours["candidate_scores"] >= 0).any(1)
    yield "class scores", ours["class_logits"][real], logits.flatten(1)[real], tolerance
    yield "box offsets", ours["box_deltas"].flatten(1)[real], deltas.flatten(1)[real], tolerance

    valid = (ours["candidate_scores"] >= 0).nonzero(as_tuple=True)
    boxes, scores = ours["candidate_boxes"][valid], ours["candidate_scores"][valid]
    decoded = heads.box_coder.decode(ours["box_deltas"].flatten(1), [ours["proposals"]])
    yield "decoded boxes", boxes, clip_boxes_to_image(decoded[:, 1:], size)[valid], _EXACT
    yield "probabilities", scores, ours["class_logits"].softmax(-1)[:, 1:][valid], _EXACT
    if not ours["status"] & Status.DETECTIONS_UNSETTLED.value:
        # In double precision, which torchvision's shifting of each class's boxes does not blur.
        passed = scores > heads.score_thresh
        boxes, scores, labels = boxes[passed], scores[passed], valid[1][passed]
        kept = batched_nms(boxes.double(), scores.double(), labels, heads.nms_thresh)
        expected = scores[kept[: spec.detections.top_n]]
        yield "final scores", ours["scores"][: int(ours["count"])], expected, _EXACT
