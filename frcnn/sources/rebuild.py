"""Builds our model from a checkpoint, whose tensors' shapes give the layers."""

import logging
import math
import shlex
from dataclasses import replace
from pathlib import Path

from torch import nn
from torchvision.models.detection.faster_rcnn import (
    FastRCNNConvFCHead,
    FastRCNNPredictor,
    TwoMLPHead,
)
from torchvision.models.detection.rpn import RPNHead
from torchvision.ops import FrozenBatchNorm2d

from frcnn.core.errors import FrcnnError, first_line
from frcnn.core.settings import Overrides, Settings, as_options, option_name
from frcnn.models.build import build_model
from frcnn.models.design import Design, Layers
from frcnn.models.faster_rcnn import FasterRCNN
from frcnn.sources.backbones import backbone_for, count_blocks, under
from frcnn.sources.checkpoints import PREDICTOR, Checkpoint, Weights
from frcnn.sources.presets import DEFAULTS, STOCK

log = logging.getLogger(__name__)


_PREFIXES = ("backbone.", "rpn.head.", "roi_heads.box_head.", "roi_heads.box_predictor.")
"""Those of the tensors of each of the `Layers`."""


def rebuild(path: Path, checkpoint: Checkpoint, overrides: Overrides) -> FasterRCNN:
    """`overrides` must supply the anchors and the input size, if the file lacks them."""
    weights = checkpoint.weights
    try:
        layers, levels, side = _layers(weights)
        _load(layers, weights)
    except (FrcnnError, LookupError, RuntimeError, ValueError) as error:
        reason = " ".join(str(error).split()[:30]) or first_line(error)
        raise FrcnnError(
            f"{path} has layers that frcnn cannot rebuild ({reason.rstrip('.')}): write a function "
            f"that returns the model, and export file.py:function."
        ) from error
    known = checkpoint.settings | overrides
    needed = DEFAULTS.keys() - ({"min_size"} if known.get("resize") is False else set())
    if missing := [name for name in DEFAULTS if name in needed and name not in known]:
        raise FrcnnError(_missing_settings(path, checkpoint, levels, known, missing))
    variances = [v.min() for name, v in weights.items() if name.endswith("running_var")]
    if known.get("norm_eps") is None and variances and min(variances) < 1e-4 and _like_v1(weights):
        log.info("If this was fine-tuned from torchvision's COCO_V1 weights, add --norm-eps 0.")
    settings = replace(Settings(norm_eps=1e-5 if variances else None), **known)
    design = Design(settings=settings, class_names=checkpoint.class_names, pooled_size=(side, side))
    return build_model(layers, design).requires_grad_(False)


def _layers(weights: Weights) -> tuple[Layers, int, int]:
    """Untrained layers, their number of feature maps, and the side of the pooled square."""
    backbone, levels = backbone_for(under(weights, "backbone."))
    anchors, channels = weights["rpn.head.cls_logits.weight"].shape[:2]
    rpn_head = RPNHead(channels, anchors, count_blocks(weights, "rpn.head.conv."))
    box_head, side = _box_head(under(weights, "roi_heads.box_head."), channels)
    classes, features = weights[PREDICTOR].shape
    return Layers(backbone, rpn_head, box_head, FastRCNNPredictor(features, classes)), levels, side


def _load(layers: Layers, weights: Weights) -> None:
    if unknown := [name for name in weights if not name.startswith(_PREFIXES)]:
        raise FrcnnError(f"No layer has the tensor {unknown[0]}.")
    for layer, prefix in zip(layers, _PREFIXES, strict=True):
        layer.load_state_dict(under(weights, prefix))


def _box_head(weights: Weights, channels: int) -> tuple[nn.Module, int]:
    """The head, and the side of the pooled square that it takes."""
    if "fc6.weight" in weights:
        width, inputs = weights["fc6.weight"].shape
        return TwoMLPHead(inputs, width), math.isqrt(inputs // channels)
    layers = [
        weights.get(f"{i}.0.weight", weights.get(f"{i}.weight"))
        for i in range(count_blocks(weights, ""))
    ]
    convolutions = [len(w) for w in layers if w is not None and w.ndim == 4]
    linears = [w for w in layers if w is not None and w.ndim == 2]
    side = math.isqrt(linears[0].shape[1] // [channels, *convolutions][-1])
    norm = FrozenBatchNorm2d if "0.1.running_var" in weights else None
    widths = [len(w) for w in linears]
    return FastRCNNConvFCHead((channels, side, side), convolutions, widths, norm), side


def _like_v1(weights: Weights) -> bool:
    return {"backbone.body.layer1.0.conv3.weight", "roi_heads.box_head.fc6.weight"} <= set(weights)


def _missing_settings(
    path: Path, checkpoint: Checkpoint, levels: int, given: Overrides, missing: list[str]
) -> str:
    anchors = len(checkpoint.weights["rpn.head.cls_logits.weight"])
    v2 = "rpn.head.conv.1.0.weight" in checkpoint.weights
    fitting = [
        name
        for name, stock in STOCK.items()
        if (levels, anchors) == (len(stock["anchor_sizes"]), 3 * len(stock["anchor_sizes"][0]))
        and name.endswith("v2") == v2
    ]
    start = f"frcnn export {shlex.quote(str(path))} -o model.onnx"
    known = checkpoint.hint | given
    lines = [
        f"{path} does not hold its anchors or input size, and a wrong guess would give wrong "
        "boxes. "
        f"Missing: {', '.join(map(option_name, missing))}."
    ]
    if fitting:
        lines.append("If it was trained with the settings of a stock model, these fit its layers:")
        lines += [f"  {start} --arch {name} {as_options(known)}".rstrip() for name in fitting]
    lines.append(
        f"Otherwise give the values it was trained with ({levels} feature maps, {anchors} anchors "
        f"a cell), in this form:\n  {start} {as_options(DEFAULTS | known)}"
    )
    return "\n".join(lines)
