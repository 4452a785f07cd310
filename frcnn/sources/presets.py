"""The stock models and the pretrained backbones, by name. This needs no torch."""

from typing import NamedTuple

from frcnn.core.errors import FrcnnError
from frcnn.core.settings import Overrides, Settings

DEFAULTS: Overrides = {
    name: getattr(Settings(), name)
    for name in ("anchor_sizes", "aspect_ratios", "min_size", "max_size")
}
"""torchvision's values for the settings that people change most, and so are never assumed."""
_MOBILE = DEFAULTS | {"anchor_sizes": ((32, 64, 128, 256, 512),) * 3, "rpn_score_threshold": 0.05}
_SMALL = {"min_size": 320, "max_size": 640, "level_proposals": 150, "proposals": 150}
STOCK: dict[str, Overrides] = {
    "fasterrcnn_resnet50_fpn": DEFAULTS,
    "fasterrcnn_resnet50_fpn_v2": DEFAULTS,
    "fasterrcnn_mobilenet_v3_large_fpn": _MOBILE,
    "fasterrcnn_mobilenet_v3_large_320_fpn": _MOBILE | _SMALL,
    "maskrcnn_resnet50_fpn": DEFAULTS,
    "maskrcnn_resnet50_fpn_v2": DEFAULTS,
    "keypointrcnn_resnet50_fpn": DEFAULTS,
}


def stock_settings(arch: str | None) -> Overrides:
    if arch is not None and arch not in STOCK:
        raise FrcnnError(f"--arch must be one of {', '.join(STOCK)}, got {arch!r}.")
    return STOCK[arch] if arch else {}


class Backbone(NamedTuple):
    """A Hugging Face repository, the channels of the stages that the FPN reads, and its width.

    The light backbones get a narrow FPN and box head, which would otherwise cost the most.
    """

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
DEFAULT_BACKBONE = "resnet18"
