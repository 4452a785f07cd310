"""Gives another framework's tensors torchvision's names and layout."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from frcnn.core.errors import FrcnnError
from frcnn.core.settings import Settings
from frcnn.models.conventions import Conventions
from frcnn.sources.backbones import count_blocks, under
from frcnn.sources.checkpoints import Checkpoint, Weights

Renames = Sequence[tuple[str, Any]]
"""Patterns and their replacements, applied in turn. A stage's tensors go under `box.N.` or
`mask.N.`, then `conv.N.`, `fc.N.` or the name of a predictor's layer. Those left under `unused.`
are dropped."""
_BLOCKS = {18: 2, 34: 6, 50: 6, 101: 23, 152: 36}
"""How many a ResNet of each depth has in its third stage."""


@dataclass(frozen=True, kw_only=True)
class Described:
    """What a config says of its model. `origin` names that config.

    The means are in the model's own order of channels, and from 0 to 1.
    """

    origin: str
    settings: Settings
    conventions: Conventions
    classes: int
    depth: int
    has_masks: bool
    is_bgr: bool
    sizes_outermost: bool
    """Whether a cell's anchors go size by size. Ours go ratio by ratio."""


def convert(
    path: Path,
    framework: str,
    weights: Weights,
    renames: Renames,
    described: Described,
    class_names: tuple[str, ...] | None,
) -> Checkpoint:
    weights = _renamed(weights, renames)
    try:
        _refuse_another_models_config(path, weights, described)
        if not described.has_masks:
            weights = {name: x for name, x in weights.items() if not name.startswith("mask.")}
        weights = _with_stages_placed(weights, described.classes)
        _reorder_anchors(weights, described)
        settings = vars(described.settings).copy()
        if described.is_bgr:
            weights["backbone.body.conv1.weight"] = weights["backbone.body.conv1.weight"].flip(1)
            settings |= {name: settings[name][::-1] for name in ("image_mean", "image_std")}
    except (LookupError, RuntimeError, ValueError, ZeroDivisionError) as error:
        raise FrcnnError(
            f"{path} does not have the layers that {described.origin} describes ({error!s:.80})."
        ) from error
    names = class_names if class_names and len(class_names) == described.classes else None
    return Checkpoint(
        weights, names, settings, conventions=described.conventions, framework=framework
    )


def _renamed(weights: Weights, renames: Renames) -> Weights:
    result = {}
    for name, tensor in weights.items():
        for pattern, replacement in renames:
            name = re.sub(pattern, replacement, name)
        if not (name.startswith("unused.") or name.endswith("num_batches_tracked")):
            result[name] = tensor.float()
    return result


def _refuse_another_models_config(path: Path, weights: Weights, described: Described) -> None:
    """A config that lies beside a checkpoint may be from a later run."""
    settings = described.settings
    facts = {
        "classes": (len(weights["box.0.cls_score.weight"]) - 1, described.classes),
        "box stages": (count_blocks(weights, "box."), len(described.conventions.box_coders)),
        "blocks in the third stage": (
            count_blocks(weights, "backbone.body.layer3."),
            _BLOCKS[described.depth],
        ),
        "anchors a cell": (
            len(weights["rpn.head.cls_logits.weight"]),
            len(settings.anchor_sizes[0]) * len(settings.aspect_ratios),
        ),
        "mask heads": (described.has_masks and bool(under(weights, "mask.")), described.has_masks),
    }
    for what, (found, stated) in facts.items():
        if found != stated:
            raise FrcnnError(
                f"{path} has {found:d} {what}, and {described.origin} gives {stated:d}: name the "
                f"config that it was trained with, with --config."
            )


def _with_stages_placed(weights: Weights, classes: int) -> Weights:
    """The last stage goes where torchvision has its only one."""
    result = {name: x for name, x in weights.items() if not name.startswith(("box.", "mask."))}
    for kind, lay_out in (("box", _box_stage), ("mask", _mask_stage)):
        count = count_blocks(weights, f"{kind}.")
        for i in range(count):
            prefix = f"roi_heads.{kind}_" + ("" if i == count - 1 else f"stages.{i}.")
            own = lay_out(under(weights, f"{kind}.{i}."), classes)
            result |= {prefix + name: tensor for name, tensor in own.items()}
    return result


def _box_stage(weights: Weights, classes: int) -> Weights:
    convolutions, linears = count_blocks(weights, "conv."), count_blocks(weights, "fc.")
    result = {}
    for name, tensor in weights.items():
        layer, _, rest = name.partition(".")
        if layer == "cls_score":
            result[f"predictor.{name}"] = tensor.roll(1, 0)  # The background was last.
        elif layer == "bbox_pred":
            result[f"predictor.{name}"] = _for_every_label(tensor, classes, 4)
        elif layer == "fc":
            number, _, part = rest.partition(".")
            is_usual = (convolutions, linears) == (0, 2)
            place = f"fc{6 + int(number)}" if is_usual else convolutions + 1 + 2 * int(number)
            result[f"head.{place}.{part}"] = tensor
        else:
            result[f"head.{name.removeprefix('conv.')}"] = tensor
    return result


def _mask_stage(weights: Weights, classes: int) -> Weights:
    result = {}
    for name, tensor in weights.items():
        if name.startswith("conv."):
            result[f"head.{name.removeprefix('conv.')}"] = tensor
        else:
            is_last = name.startswith("mask_fcn_logits.")
            result[f"predictor.{name}"] = (
                _for_every_label(tensor, classes, 1) if is_last else tensor
            )
    return result


def _for_every_label(tensor: Tensor, classes: int, outputs: int) -> Tensor:
    """From `outputs` rows for each class, or for all alike. The background's are never read."""
    rows = tensor.unflatten(0, (-1, outputs)).expand(classes, outputs, *tensor.shape[1:])
    return torch.cat([rows[:1], rows]).flatten(0, 1)


def _reorder_anchors(weights: Weights, described: Described) -> None:
    if not described.sizes_outermost:
        return
    ratios = len(described.settings.aspect_ratios)
    for layer, outputs in (("cls_logits", 1), ("bbox_pred", 4)):
        for name in (f"rpn.head.{layer}.weight", f"rpn.head.{layer}.bias"):
            by_size = weights[name].unflatten(0, (-1, ratios, outputs))
            weights[name] = by_size.transpose(0, 1).flatten(0, 2)
