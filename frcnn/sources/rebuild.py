"""Rebuilds a torchvision Faster R-CNN from a checkpoint: the layers from its tensors' shapes."""

import dataclasses
import logging
import math
import shlex
from pathlib import Path
from typing import Any

from torch import nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.faster_rcnn import (
    FastRCNNConvFCHead,
    FastRCNNPredictor,
    TwoMLPHead,
)
from torchvision.models.detection.rpn import RPNHead
from torchvision.ops import FrozenBatchNorm2d, MultiScaleRoIAlign

from frcnn.core.errors import FrcnnError, first_line
from frcnn.models.settings import DEFAULTS, STOCK, Settings, apply_settings
from frcnn.sources.backbones import backbone_for, count_blocks, under
from frcnn.sources.checkpoints import PREDICTOR, Checkpoint, Weights

log = logging.getLogger(__name__)


def rebuild(path: Path, checkpoint: Checkpoint, settings: Settings) -> FasterRCNN:
    """`settings` override the file's own, and must supply the anchors and input size it lacks."""
    weights = checkpoint.weights
    try:
        model, levels = _layers(weights)
        model.load_state_dict(weights)
    except (FrcnnError, LookupError, RuntimeError, ValueError) as error:
        reason = " ".join(str(error).split()[:30]) or first_line(error)
        raise FrcnnError(
            f"{path} has layers that frcnn cannot rebuild ({reason.rstrip('.')}): write a function "
            f"that returns the model, and export file.py:function."
        ) from error
    settings = checkpoint.settings | settings
    needed = ["anchor_sizes", "aspect_ratios", "max_size"]
    needed += [] if settings.resize is False else ["min_size"]
    if missing := [name for name in needed if name not in settings.given()]:
        raise FrcnnError(_missing_settings(path, checkpoint, levels, settings, missing))
    apply_settings(model, dataclasses.replace(settings, drop_levels=None), levels)
    variances = [v.min() for name, v in weights.items() if name.endswith("running_var")]
    if settings.norm_eps is None and variances and min(variances) < 1e-4 and _like_v1(weights):
        log.info("If this was fine-tuned from torchvision's COCO_V1 weights, add --norm-eps 0.")
    return model.eval()


def _layers(weights: Weights) -> tuple[FasterRCNN, int]:
    backbone: Any
    backbone, levels = backbone_for(under(weights, "backbone."))
    anchors, channels = weights["rpn.head.cls_logits.weight"].shape[:2]
    backbone.out_channels = channels
    box_head, side = _box_head(under(weights, "roi_heads.box_head."), channels)
    classes, features = weights[PREDICTOR].shape
    model = FasterRCNN(
        backbone,
        rpn_head=RPNHead(channels, anchors, count_blocks(weights, "rpn.head.conv.")),
        box_roi_pool=MultiScaleRoIAlign(["0", "1", "2", "3"], side, 2),
        box_head=box_head,
        box_predictor=FastRCNNPredictor(features, classes),
    )
    return model, levels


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
    path: Path, checkpoint: Checkpoint, levels: int, given: Settings, missing: list[str]
) -> str:
    anchors = len(checkpoint.weights["rpn.head.cls_logits.weight"])
    v2 = "rpn.head.conv.1.0.weight" in checkpoint.weights
    fitting = [
        name
        for name, stock in STOCK.items()
        if stock.anchor_sizes
        and (levels, anchors) == (len(stock.anchor_sizes), 3 * len(stock.anchor_sizes[0]))
        and name.endswith("v2") == v2
    ]
    start = f"frcnn export {shlex.quote(str(path))} -o model.onnx"
    known = checkpoint.hint | given
    lines = [
        f"{path} does not hold its anchors or input size, and a wrong guess would give wrong "
        "boxes. "
        f"Missing: {', '.join('--' + name.replace('_', '-') for name in missing)}."
    ]
    if fitting:
        lines.append("If it was trained with the settings of a stock model, these fit its layers:")
        lines += [f"  {start} --arch {name} {known.as_options()}".rstrip() for name in fitting]
    lines.append(
        f"Otherwise give the values it was trained with ({levels} feature maps, {anchors} anchors "
        f"a cell), in this form:\n  {start} {(DEFAULTS | known).as_options()}"
    )
    return "\n".join(lines)
