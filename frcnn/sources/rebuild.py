"""Builds our model from a checkpoint, whose tensors' shapes give the layers."""

import logging
import re
from dataclasses import replace
from pathlib import Path

from frcnn.core.errors import FrcnnError, NeedsOptions, first_line
from frcnn.core.settings import Overrides, Settings, as_options, deal_sizes, option_name
from frcnn.datasets.scenes import made_up_image
from frcnn.evaluation.agreement import RULES, compare
from frcnn.models.build import build_model, with_settings, without_maps
from frcnn.models.design import USUAL_POOL_SIZE, Design
from frcnn.models.faster_rcnn import FasterRCNN
from frcnn.sources.backbones import count_blocks, under
from frcnn.sources.checkpoints import PREDICTOR, Checkpoint, Weights
from frcnn.sources.layers import load_layers
from frcnn.sources.presets import DEFAULTS, STOCK
from frcnn.sources.torch_detector import torch_detector

log = logging.getLogger(__name__)


_ASSUMED_POOLED_MAP = "That count assumes that the FPN adds a pooled map, as torchvision's does."
_WHEN_EPS: dict[float | None, str] = {
    0: 'If training began from the COCO weights, with weights="DEFAULT" or pretrained=True:',
    1e-3: "If the backbone was made from mobilenet_v3_large().features, or the small one's:",
}


def rebuild(path: Path, checkpoint: Checkpoint, overrides: Overrides) -> FasterRCNN:
    """`overrides` must supply the anchors and the input size, if the file lacks them."""
    weights = checkpoint.weights
    try:
        layers, levels, side = load_layers(checkpoint)
    except (FrcnnError, LookupError, RuntimeError, ValueError) as error:
        reason = " ".join(str(error).split()[:30]) or first_line(error)
        cure = ": write a function that returns the model, and export file.py:function"
        raise FrcnnError(
            f"{path} has layers that frcnn cannot rebuild ({reason.rstrip('.')})"
            f"{'' if checkpoint.framework else cure}."
        ) from error
    known = checkpoint.settings | overrides
    needed = DEFAULTS.keys() - ({"min_size"} if known.get("resize") is False else set())
    if missing := [name for name in DEFAULTS if name in needed and name not in known]:
        raise _missing_settings(path, checkpoint, levels, known, missing)
    if _has_only_a_pooled_map_too_many(weights, known, levels):
        log.info(
            "The anchor sizes are for %d maps, so the FPN gets no extra pooled one.", levels - 1
        )
        layers.backbone.get_submodule("fpn").extra_blocks = None  # type: ignore[assignment]
    usual, *rivals = (
        [known["norm_eps"]] if known.get("norm_eps") is not None else _plausible_eps(checkpoint)
    )
    pool_sizes: Overrides = {f"{kind}_pool_size": USUAL_POOL_SIZE for kind in layers.map_kinds}
    settings = replace(Settings(**pool_sizes | known), norm_eps=usual)
    design = Design(
        settings=settings,
        class_names=checkpoint.class_names,
        conventions=checkpoint.conventions,
        pooled_size=(side, side),
        trained_on=checkpoint.trained_on,
        original_shapes=checkpoint.original_shapes,
    )
    try:
        model = build_model(layers, design).requires_grad_(False)
    except FrcnnError as error:
        if checkpoint.is_ours or "feature maps" not in str(error) or not _has_pooled_map(weights):
            raise
        raise FrcnnError(f"{error} {_ASSUMED_POOLED_MAP}") from error
    for eps in rivals:
        if _eps_matters(model, eps):
            raise NeedsOptions(
                f"{path} does not hold its batch norm's eps, and the likely values give different "
                f"detections.",
                {_WHEN_EPS[eps]: [f"--norm-eps {eps:g}"], "Otherwise:": [f"--norm-eps {usual:g}"]},
            )
    return model


def _has_pooled_map(weights: Weights) -> bool:
    """torchvision's FPN adds a map by pooling, which leaves no trace among the tensors."""
    return bool(under(weights, "backbone.fpn.")) and not under(
        weights, "backbone.fpn.extra_blocks."
    )


def _has_only_a_pooled_map_too_many(weights: Weights, known: Overrides, levels: int) -> bool:
    one_a_map = len(weights["rpn.head.cls_logits.weight"]) == len(known["aspect_ratios"])
    groups = deal_sizes(known["anchor_sizes"], levels, one_a_map=one_a_map)
    return _has_pooled_map(weights) and len(groups) == levels - 1


def _plausible_eps(checkpoint: Checkpoint) -> list[float | None]:
    """The values that torchvision gives such layers, the usual one first."""
    weights, stock = checkpoint.weights, _stock_models_like(checkpoint.weights)
    if not any(name.endswith("running_var") for name in weights):
        return [None]
    if checkpoint.is_ours:
        return [1e-5]
    if checkpoint.norms_were_frozen:
        return [1e-5, 0] if any(name.endswith("resnet50_fpn") for name in stock) else [1e-5]
    is_mobilenet_v3 = any(".block." in name for name in weights)
    if not is_mobilenet_v3 or stock:
        return [1e-5]
    return [1e-5, 1e-3] if under(weights, "backbone.fpn.") else [1e-3]


def _eps_matters(model: FasterRCNN, eps: float | None) -> bool:
    """Judged on a generated image, with every score kept, since it has none of the user's
    objects."""
    small = {
        "min_size": 224,
        "max_size": 320,
        "resize": True,
        "score_threshold": 0,
        "proposals": 100,
    }
    model = without_maps(model)
    image = made_up_image(0, (224, 320), model.spec.transform.channels)
    try:
        usual, other = (
            torch_detector(with_settings(model, small | change), device="cpu").predict(image)
            for change in ({}, {"norm_eps": eps})
        )
    except FrcnnError:  # It divides by zero, so that cannot have been its eps.
        return False
    result = compare(usual, other, RULES["fp32"])
    return result.pairs < RULES["fp32"].min_share * result.counted


def _stock_models_like(weights: Weights) -> list[str]:
    """The stock models that have just these layers, whatever their number of classes."""
    laterals = [
        x.shape[:2] for name, x in weights.items() if re.search(r"inner_blocks.\d.0.weight", name)
    ]
    inputs, anchors = sorted(x[1] for x in laterals), len(weights["rpn.head.cls_logits.weight"])
    if {x[0] for x in laterals} != {256} or weights[PREDICTOR].shape[1] != 1024:
        return []
    if (inputs, anchors) == ([160, 960], 15):
        return [name for name in STOCK if "mobilenet" in name]
    last_block = weights.get("backbone.body.layer3.5.conv2.weight")
    is_resnet_50 = last_block is not None and last_block.shape[:2] == (256, 256)
    if (inputs, anchors) != ([256, 512, 1024, 2048], 3) or not is_resnet_50:
        return []
    if count_blocks(weights, "backbone.body.layer3.") != 6:
        return []
    kinds = [kind for kind in ("mask", "keypoint") if under(weights, f"roi_heads.{kind}_")]
    version = "_v2" * ("rpn.head.conv.1.0.weight" in weights)
    names = [f"{kind}rcnn_resnet50_fpn{version}" for kind in (*kinds, "faster")]
    return [next(name for name in names if name in STOCK)]


def _missing_settings(
    path: Path, checkpoint: Checkpoint, levels: int, known: Overrides, missing: list[str]
) -> NeedsOptions:
    weights = checkpoint.weights
    hint = {name: value for name, value in checkpoint.hint.items() if name not in known}
    choices = {}
    if fitting := _stock_models_like(weights):
        heading = "If it was trained with the settings of a stock model, these fit its layers:"
        choices[heading] = [f"--arch {name} {as_options(hint)}" for name in fitting]
    maps = f"{levels} feature maps"
    maps += ", assuming that the FPN adds a pooled one" * _has_pooled_map(weights)
    heading = (
        f"Give the values that it was trained with, in this form. It has "
        f"{len(weights['rpn.head.cls_logits.weight'])} anchors a cell, and {maps}:"
    )
    choices[heading] = [as_options({name: DEFAULTS[name] for name in missing} | hint)]
    return NeedsOptions(
        f"{path} does not hold its anchors or input size, and a wrong guess would give wrong "
        f"boxes. Missing: {', '.join(map(option_name, missing))}.",
        choices,
    )
