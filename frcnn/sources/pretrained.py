"""Starts a new Faster R-CNN from an ImageNet backbone on Hugging Face."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.rpn import RPNHead

from frcnn.core.errors import FrcnnError, first_line, require
from frcnn.core.settings import Groups, Settings, deal_sizes
from frcnn.models.build import build_model
from frcnn.models.design import Design, Layers
from frcnn.models.faster_rcnn import FasterRCNN
from frcnn.sources.backbones import body_for, with_fpn
from frcnn.sources.checkpoints import PREDICTOR, Weights, read_safetensors
from frcnn.sources.presets import BACKBONES

_LEVELS = 5


def new_model(
    name: str, class_names: Sequence[str], settings: Settings, weights: str | None = None
) -> FasterRCNN:
    """`weights` is another Hugging Face repository, or a safetensors file, with those layers."""
    if name not in BACKBONES:
        raise FrcnnError(f"--backbone must be one of {', '.join(BACKBONES)}, got {name!r}.")
    repository, stages, width = BACKBONES[name]
    tensors = _download(weights or repository)
    try:
        tensors = _from_timm_mobilenet(tensors) if "conv_stem.weight" in tensors else tensors
        body = body_for(tensors)
        body.load_state_dict({key: tensors[key] for key in body.state_dict()})
        backbone = with_fpn(body, stages, width)
    except (FrcnnError, KeyError, RuntimeError) as error:
        raise FrcnnError(f"{weights} does not hold a {name}: {first_line(error)}.") from error

    sizes = deal_new_sizes(settings)
    layers = Layers(
        backbone,
        RPNHead(width, len(sizes[0]) * len(settings.aspect_ratios)),
        TwoMLPHead(width * 7 * 7, 4 * width),
        FastRCNNPredictor(4 * width, len(class_names) + 1),
    )
    settings = replace(settings, anchor_sizes=sizes)
    return build_model(layers, Design(settings=settings, class_names=tuple(class_names)))


def with_new_predictor(model: FasterRCNN, class_names: Sequence[str]) -> FasterRCNN:
    """`model`'s other layers are shared."""
    features = model.state_dict()[PREDICTOR].shape[1]
    layers = model.layers._replace(box_predictor=FastRCNNPredictor(features, len(class_names) + 1))
    return build_model(layers, replace(model.design, class_names=tuple(class_names)))


def deal_new_sizes(settings: Settings) -> Groups:
    """With no head to go by yet, five sizes are one for each map. Any other number go on all."""
    sizes = settings.anchor_sizes
    return deal_sizes(sizes, _LEVELS, one_a_map=len(sizes[0]) == _LEVELS)


def _download(source: str) -> Weights:
    if Path(source).is_file():
        return read_safetensors(source)[0]
    hub = require("huggingface_hub", "train")
    try:
        return read_safetensors(hub.hf_hub_download(source, "model.safetensors"))[0]
    except Exception as error:  # It raises its HTTP library's errors as well as its own.
        raise FrcnnError(
            f"Cannot download {source} from Hugging Face ({first_line(error)}): fetch its "
            f"model.safetensors another way, and give it as --backbone-weights."
        ) from error


def _from_timm_mobilenet(tensors: Weights) -> Weights:
    """timm's names for MobileNetV3's layers, as torchvision's."""
    names = {"conv_stem": "0.0", "bn1": "0.1"}
    blocks = sorted({".".join(key.split(".")[:3]) for key in tensors if key.startswith("blocks.")})
    for i, block in enumerate(blocks[:-1], 1):
        convs = ("conv_pw", "conv_dw", "conv_pwl") if i > 1 else ("conv_dw", "conv_pw")
        steps = [{conv: "0", f"bn{n}": "1"} for n, conv in enumerate(convs, 1)]
        if f"{block}.se.conv_reduce.weight" in tensors:
            steps.insert(-1, {"se.conv_reduce": "fc1", "se.conv_expand": "fc2"})
        for j, step in enumerate(steps):
            names |= {f"{block}.{old}": f"{i}.block.{j}.{new}" for old, new in step.items()}
    names |= {f"{blocks[-1]}.conv": f"{len(blocks)}.0", f"{blocks[-1]}.bn1": f"{len(blocks)}.1"}
    split = {key: key.rsplit(".", 1) for key in tensors}
    return {f"{names[a]}.{b}": tensors[key] for key, (a, b) in split.items() if a in names}
