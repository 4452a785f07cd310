"""Makes the layers that a checkpoint's tensors belong to, from their names and shapes."""

import math

import torch
from torch import nn
from torchvision.models.detection.faster_rcnn import (
    FastRCNNConvFCHead,
    FastRCNNPredictor,
    TwoMLPHead,
)
from torchvision.models.detection.keypoint_rcnn import KeypointRCNNHeads, KeypointRCNNPredictor
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.models.detection.rpn import RPNHead
from torchvision.ops import FrozenBatchNorm2d

from frcnn.core.errors import FrcnnError
from frcnn.models.design import Layers
from frcnn.models.resizing import fit_to_tensors
from frcnn.sources.backbones import backbone_for, count_blocks, under
from frcnn.sources.checkpoints import PREDICTOR, Checkpoint, Weights

_PREFIXES = {"backbone": "backbone.", "rpn_head": "rpn.head."} | {
    name: f"roi_heads.{name}." for name in Layers._fields[2:]
}


def load_layers(checkpoint: Checkpoint) -> tuple[Layers, int, int]:
    """The layers, their number of feature maps, and the side of the boxes' pooled square.

    A slimmed model's layers are first made as they were, and then resized.
    """
    weights, shapes = checkpoint.weights, checkpoint.original_shapes
    if shapes and max(map(math.prod, shapes.values())) > 2**29:
        raise FrcnnError("Its header gives a layer more weights than an ONNX file can hold.")
    originals = {name: torch.empty(shape, device="meta") for name, shape in (shapes or {}).items()}
    layers, levels, side = _untrained(originals or weights)
    prefixes = {_PREFIXES[name]: layer for name, layer in layers.present().items()}
    if unknown := [name for name in weights if not name.startswith(tuple(prefixes))]:
        raise FrcnnError(f"No layer has the tensor {unknown[0]}.")
    for prefix, layer in prefixes.items():
        if shapes:
            fit_to_tensors(layer, under(weights, prefix))
        layer.load_state_dict(under(weights, prefix))
    return layers, levels, side


def _untrained(weights: Weights) -> tuple[Layers, int, int]:
    backbone, levels = backbone_for(under(weights, "backbone."))
    anchors, channels = weights["rpn.head.cls_logits.weight"].shape[:2]
    rpn_head = RPNHead(channels, anchors, count_blocks(weights, "rpn.head.conv."))
    box_head, side = _box_head(under(weights, "roi_heads.box_head."), channels)
    classes, features = weights[PREDICTOR].shape
    layers = Layers(
        backbone,
        rpn_head,
        box_head,
        FastRCNNPredictor(features, classes),
        **_mask_layers(under(weights, "roi_heads.mask_"), channels),
        **_keypoint_layers(under(weights, "roi_heads.keypoint_"), channels),
    )
    return layers, levels, side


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


def _mask_layers(weights: Weights, channels: int) -> dict[str, nn.Module]:
    if not weights:
        return {}
    widths = [len(weights[f"head.{i}.0.weight"]) for i in range(count_blocks(weights, "head."))]
    norm = FrozenBatchNorm2d if "head.0.1.running_var" in weights else None
    inputs, hidden = weights["predictor.conv5_mask.weight"].shape[:2]
    classes = len(weights["predictor.mask_fcn_logits.weight"])
    return {
        "mask_head": MaskRCNNHeads(channels, widths, 1, norm),
        "mask_predictor": MaskRCNNPredictor(inputs, hidden, classes),
    }


def _keypoint_layers(weights: Weights, channels: int) -> dict[str, nn.Module]:
    if not weights:
        return {}
    widths = [len(weights[f"head.{i}.weight"]) for i in range(0, count_blocks(weights, "head."), 2)]
    inputs, points = weights["predictor.kps_score_lowres.weight"].shape[:2]
    return {
        "keypoint_head": KeypointRCNNHeads(channels, widths),
        "keypoint_predictor": KeypointRCNNPredictor(inputs, points),
    }
