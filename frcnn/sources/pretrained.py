"""Starts a new Faster R-CNN from an ImageNet backbone on Hugging Face."""

from pathlib import Path
from typing import NamedTuple

from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.rpn import RPNHead

from frcnn.core.errors import FrcnnError, first_line, require
from frcnn.models.settings import DEFAULTS, Groups, Settings, apply_settings, deal_sizes
from frcnn.sources.backbones import body_for, with_fpn
from frcnn.sources.checkpoints import Weights, read_safetensors

_LEVELS = 5


class Backbone(NamedTuple):
    """The light backbones get a narrow FPN and box head, which would otherwise cost the most."""

    repository: str
    stages: list[int]
    width: int


_BASIC, _BOTTLENECK = [64, 128, 256, 512], [256, 512, 1024, 2048]
BACKBONES = {
    "resnet18": Backbone("timm/resnet18.a1_in1k", _BASIC, 128),
    "resnet34": Backbone("timm/resnet34.a1_in1k", _BASIC, 128),
    "resnet50": Backbone("timm/resnet50.a1_in1k", _BOTTLENECK, 256),
    "resnet101": Backbone("timm/resnet101.a1_in1k", _BOTTLENECK, 256),
    "mobilenet_v3_large": Backbone("timm/mobilenetv3_large_100.ra_in1k", [24, 40, 80, 960], 128),
}


def new_model(
    name: str, classes: int, settings: Settings, weights: str | None = None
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

    settings = DEFAULTS | settings
    sizes = deal_new_sizes(settings)
    model = FasterRCNN(
        backbone,
        rpn_head=RPNHead(width, len(sizes[0]) * len(settings.aspect_ratios or ())),
        box_head=TwoMLPHead(width * 7 * 7, 4 * width),
        box_predictor=FastRCNNPredictor(4 * width, classes + 1),
    )
    apply_settings(model, settings | Settings(anchor_sizes=sizes))
    return model


def deal_new_sizes(settings: Settings) -> Groups:
    """With no head to go by yet, five sizes are one for each map. Any other number go on all."""
    sizes = settings.anchor_sizes or ((),)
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
