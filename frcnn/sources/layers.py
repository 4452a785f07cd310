"""Makes the layers that a checkpoint's tensors belong to, from their names and shapes."""

import math
from typing import Any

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
from torchvision.models.resnet import Bottleneck
from torchvision.ops import FrozenBatchNorm2d

from frcnn.core.errors import FrcnnError
from frcnn.models.design import Layers, stage
from frcnn.models.resizing import fit_to_tensors
from frcnn.sources.backbones import backbone_for, count_blocks, under
from frcnn.sources.checkpoints import Checkpoint, Weights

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
    if checkpoint.conventions.strides_first:
        _move_strides_forward(layers.backbone)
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
    heads = under(weights, "roi_heads.")
    box_head, box_predictor, side = _box_stage(under(heads, "box_"), channels)
    others: dict[str, Any] = {}
    for kind, make in (("mask", _mask_stage), ("keypoint", _keypoint_stage)):
        if own := under(heads, f"{kind}_"):
            others[f"{kind}_head"], others[f"{kind}_predictor"] = make(own, channels)
    for name, maker in (("box_stages", _box_stage), ("mask_stages", _mask_stage)):
        earlier = (under(heads, f"{name}.{i}.") for i in range(count_blocks(heads, f"{name}.")))
        others[name] = nn.ModuleList(stage(*maker(x, channels)[:2]) for x in earlier) or None
    return Layers(backbone, rpn_head, box_head, box_predictor, **others), levels, side


def _move_strides_forward(backbone: nn.Module) -> None:
    for block in backbone.modules():
        if isinstance(block, Bottleneck):
            block.conv1.stride, block.conv2.stride = block.conv2.stride, block.conv1.stride


def _box_stage(weights: Weights, channels: int) -> tuple[nn.Module, nn.Module, int]:
    head, side = _box_head(under(weights, "head."), channels)
    classes, features = weights["predictor.cls_score.weight"].shape
    return head, FastRCNNPredictor(features, classes), side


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


def _mask_stage(weights: Weights, channels: int) -> tuple[nn.Module, nn.Module]:
    widths = [len(weights[f"head.{i}.0.weight"]) for i in range(count_blocks(weights, "head."))]
    norm = FrozenBatchNorm2d if "head.0.1.running_var" in weights else None
    inputs, hidden = weights["predictor.conv5_mask.weight"].shape[:2]
    classes = len(weights["predictor.mask_fcn_logits.weight"])
    return MaskRCNNHeads(channels, widths, 1, norm), MaskRCNNPredictor(inputs, hidden, classes)


def _keypoint_stage(weights: Weights, channels: int) -> tuple[nn.Module, nn.Module]:
    widths = [len(weights[f"head.{i}.weight"]) for i in range(0, count_blocks(weights, "head."), 2)]
    inputs, points = weights["predictor.kps_score_lowres.weight"].shape[:2]
    return KeypointRCNNHeads(channels, widths), KeypointRCNNPredictor(inputs, points)
