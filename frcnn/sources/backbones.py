"""Builds the torchvision backbone that fits a checkpoint's tensors."""

import re
from collections import OrderedDict
from typing import Any

from torch import nn
from torchvision.models import mobilenet_v2, mobilenet_v3_large, mobilenet_v3_small, resnet
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.ops import FrozenBatchNorm2d
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

from frcnn.core.errors import FrcnnError
from frcnn.sources.checkpoints import Weights
from frcnn.sources.demo import demo_body

_MOBILENETS = {13: mobilenet_v3_small, 17: mobilenet_v3_large, 19: mobilenet_v2}
"""By their number of blocks."""
_RESNET_PARTS = ("conv1", "bn1", "relu", "maxpool", "layer1", "layer2", "layer3", "layer4")


def under(weights: Weights, prefix: str) -> Weights:
    return {k.removeprefix(prefix): v for k, v in weights.items() if k.startswith(prefix)}


def count_blocks(weights: Weights, prefix: str) -> int:
    numbers = (re.match(r"\d+", name) for name in under(weights, prefix))
    return max((int(number[0]) + 1 for number in numbers if number), default=0)


def backbone_for(weights: Weights) -> tuple[nn.Module, int]:
    """A backbone with the layers of `weights`, and its number of feature maps."""
    if not under(weights, "fpn."):
        # One map: a classifier's `features`, or a ResNet's children in a Sequential.
        numbered = {_with_resnet_name(name): tensor for name, tensor in weights.items()}
        body = body_for(numbered if "0.weight" in weights else weights)
        return nn.Sequential(*body.children()), 1
    fpn = under(weights, "fpn.")
    laterals = [
        fpn[f"inner_blocks.{i}.0.weight"] for i in range(count_blocks(fpn, "inner_blocks."))
    ]
    p6 = fpn.get("extra_blocks.p6.weight")
    backbone = with_fpn(
        body_for(under(weights, "body.")),
        [lateral.shape[1] for lateral in laterals],
        len(laterals[0]),
        extra_blocks=None if p6 is None else LastLevelP6P7(p6.shape[1], p6.shape[0]),
        norm_layer=FrozenBatchNorm2d if "inner_blocks.0.1.running_var" in fpn else None,
    )
    return backbone, len(laterals) + (1 if p6 is None else 2)


def with_fpn(body: nn.Module, channels: list[int], width: int, **options: Any) -> nn.Module:
    """An FPN of `width` on the stages of `body` that have these numbers of `channels`."""
    stages: dict[int, str] = {}
    children = list(body.named_children())
    for name, child in children:
        if name.startswith(("layer", "stride")):
            last = [m for m in child.modules() if isinstance(m, nn.Conv2d)][-1]
            stages[last.out_channels] = name
        elif getattr(child, "_is_cn", False) or name == children[-1][0]:
            # Where torchvision taps a MobileNet: each block that halves the map, and the last.
            stages[getattr(child, "out_channels", 0)] = name
    if not set(channels) <= set(stages):
        raise FrcnnError(f"The FPN reads {channels} channels, and the stages have {list(stages)}.")
    layers = {stages[count]: str(i) for i, count in enumerate(channels)}
    backbone: nn.Module = BackboneWithFPN(body, layers, channels, width, **options)
    return backbone


def _with_resnet_name(name: str) -> str:
    first, _, rest = name.partition(".")
    return f"{_RESNET_PARTS[int(first)]}.{rest}" if first in set("01234567") else name


def body_for(weights: Weights) -> nn.Module:
    if "layer1.0.conv1.weight" in weights:
        return _resnet(weights)
    if "stride4.0.weight" in weights:
        return demo_body()
    build = _MOBILENETS.get(count_blocks(weights, ""))
    if build is None or "0.0.weight" not in weights:
        raise FrcnnError(
            "Its backbone's tensors are not named as a torchvision ResNet's or MobileNet's."
        )
    body = build(norm_layer=FrozenBatchNorm2d).features
    body[0][0] = _first_convolution(body[0][0], weights["0.0.weight"].shape[1])
    return nn.Sequential(*body)


def _resnet(weights: Weights) -> nn.Module:
    depths = [count_blocks(weights, f"layer{i}.") for i in range(1, 5)]
    block, options = resnet.BasicBlock, {}
    if "layer1.0.conv3.weight" in weights:
        width, per_group = weights["layer1.0.conv2.weight"].shape[:2]
        block = resnet.Bottleneck
        options = {"groups": width // per_group, "width_per_group": per_group}
    full = resnet.ResNet(block, depths, norm_layer=FrozenBatchNorm2d, **options)
    full.conv1 = _first_convolution(full.conv1, weights["conv1.weight"].shape[1])
    parts = _RESNET_PARTS[: 4 + sum(depth > 0 for depth in depths)]
    return nn.Sequential(OrderedDict((name, getattr(full, name)) for name in parts))


def _first_convolution(stock: nn.Conv2d, channels: int) -> nn.Conv2d:
    shape: Any = (stock.out_channels, stock.kernel_size, stock.stride, stock.padding)
    return nn.Conv2d(channels, *shape, bias=False)  # type: ignore[misc]
