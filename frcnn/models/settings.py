"""The settings of a torchvision Faster R-CNN that its state dict does not hold."""

import dataclasses
import shlex
from dataclasses import dataclass
from typing import Any

from torch import nn
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.transform import GeneralizedRCNNTransform
from torchvision.ops import FrozenBatchNorm2d

from frcnn.core.errors import FrcnnError

Groups = tuple[tuple[float, ...], ...]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Each field is the command-line option of the same name. None leaves a model as it is.

    `anchor_sizes` has a group for each feature map. One group alone is dealt out, a size to a
    map, if that is what the RPN head predicts, and is otherwise used on every map.
    """

    anchor_sizes: Groups | None = None
    aspect_ratios: tuple[float, ...] | None = None
    min_size: int | None = None
    max_size: int | None = None
    resize: bool | None = None
    image_mean: tuple[float, ...] | None = None
    image_std: tuple[float, ...] | None = None
    norm_eps: float | None = None
    drop_levels: int | None = None
    canonical_scale: float | None = None
    sampling_ratio: int | None = None
    level_proposals: int | None = None
    proposals: int | None = None
    rpn_score_threshold: float | None = None
    rpn_nms_threshold: float | None = None
    score_threshold: float | None = None
    nms_threshold: float | None = None
    max_detections: int | None = None

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def __or__(self, other: "Settings") -> "Settings":
        return dataclasses.replace(self, **other.given())

    def as_options(self) -> str:
        words = []
        for name, value in self.given().items():
            if name == "resize":
                words += [] if value else ["--no-resize"]
            else:
                words += [f"--{name.replace('_', '-')}", _text(value)]
        return shlex.join(words)


def _text(value: Any) -> str:
    if not isinstance(value, tuple):
        return f"{value:.8g}"
    nested = isinstance(value[0], tuple) and any(len(group) > 1 for group in value)
    return ("/" if nested else ",").join(map(_text, value))


DEFAULTS = Settings(
    anchor_sizes=((32,), (64,), (128,), (256,), (512,)),
    aspect_ratios=(0.5, 1, 2),
    min_size=800,
    max_size=1333,
)
_MOBILE = DEFAULTS | Settings(anchor_sizes=((32, 64, 128, 256, 512),) * 3, rpn_score_threshold=0.05)
STOCK = {
    "fasterrcnn_resnet50_fpn": DEFAULTS,
    "fasterrcnn_resnet50_fpn_v2": DEFAULTS,
    "fasterrcnn_mobilenet_v3_large_fpn": _MOBILE,
    "fasterrcnn_mobilenet_v3_large_320_fpn": _MOBILE
    | Settings(min_size=320, max_size=640, level_proposals=150, proposals=150),
}


def stock_settings(arch: str | None) -> Settings:
    if arch is not None and arch not in STOCK:
        raise FrcnnError(f"--arch must be one of {', '.join(STOCK)}, got {arch!r}.")
    return STOCK[arch] if arch else Settings()


class UnresizedTransform(GeneralizedRCNNTransform):  # type: ignore[misc]
    """Normalises and pads, but leaves images their size."""

    def resize(self, image: Any, target: Any = None) -> tuple[Any, Any]:
        return image, target


# Where torchvision keeps each plain setting: the part of the model, and the attribute.
_PLACES = {
    "max_size": ("transform", "max_size"),
    "image_mean": ("transform", "image_mean"),
    "image_std": ("transform", "image_std"),
    "canonical_scale": ("roi_heads.box_roi_pool", "canonical_scale"),
    "sampling_ratio": ("roi_heads.box_roi_pool", "sampling_ratio"),
    "rpn_score_threshold": ("rpn", "score_thresh"),
    "rpn_nms_threshold": ("rpn", "nms_thresh"),
    "score_threshold": ("roi_heads", "score_thresh"),
    "nms_threshold": ("roi_heads", "nms_thresh"),
    "max_detections": ("roi_heads", "detections_per_img"),
}


def read_settings(model: Any) -> Settings:
    anchors, norms = model.rpn.anchor_generator, _norms(model)
    resize = type(model.transform) is not UnresizedTransform
    plain: dict[str, Any] = {}
    for name, (part, attribute) in _PLACES.items():
        value = getattr(model.get_submodule(part), attribute)
        plain[name] = tuple(map(float, value)) if name.startswith("image_") else value
    return Settings(
        anchor_sizes=tuple(tuple(map(float, group)) for group in anchors.sizes),
        aspect_ratios=tuple(map(float, anchors.aspect_ratios[0])),
        min_size=model.transform.min_size[-1] if resize else None,
        resize=resize,
        norm_eps=norms[0].eps if norms else None,
        level_proposals=model.rpn._pre_nms_top_n["testing"],
        proposals=model.rpn._post_nms_top_n["testing"],
        **plain,
    )


def apply_settings(model: Any, settings: Settings, levels: int | None = None) -> None:
    """Change a torchvision model in place. `levels` is its number of feature maps."""
    for name, value in settings.given().items():
        if name in _PLACES:
            setattr(model.get_submodule(_PLACES[name][0]), _PLACES[name][1], value)
    if settings.resize is not None:
        model.transform.__class__ = (
            GeneralizedRCNNTransform if settings.resize else UnresizedTransform
        )
    if settings.min_size is not None:
        model.transform.min_size = (settings.min_size,)
    if settings.level_proposals is not None:
        model.rpn._pre_nms_top_n["testing"] = settings.level_proposals
    if settings.proposals is not None:
        model.rpn._post_nms_top_n["testing"] = settings.proposals
    if settings.norm_eps is not None:
        for norm in _norms(model):
            norm.eps = settings.norm_eps
    if settings.anchor_sizes or settings.aspect_ratios:
        old = model.rpn.anchor_generator
        levels = levels or len(old.sizes)
        ratios = (settings.aspect_ratios,) * levels if settings.aspect_ratios else old.aspect_ratios
        per_cell = getattr(getattr(model.rpn.head, "cls_logits", None), "out_channels", None)
        one_a_map = per_cell in (None, len(ratios[0]))
        sizes = deal_sizes(settings.anchor_sizes or old.sizes, levels, one_a_map=one_a_map)
        if len(sizes) != levels:
            raise FrcnnError(
                f"--anchor-sizes gives {len(sizes)} groups, and the model has {levels} feature "
                "maps."
            )
        model.rpn.anchor_generator = AnchorGenerator(sizes, ratios)
    if settings.drop_levels:
        _drop_finest(model, settings.drop_levels)


class _WithoutFinest(nn.Module):
    def __init__(self, backbone: nn.Module, count: int) -> None:
        super().__init__()
        self.backbone = backbone
        self.count = count

    def forward(self, images: Any) -> Any:
        return dict(list(self.backbone(images).items())[self.count :])


def _drop_finest(model: Any, count: int) -> None:
    anchors = model.rpn.anchor_generator
    if count >= len(anchors.sizes):
        raise FrcnnError(f"Cannot drop {count} of the model's {len(anchors.sizes)} feature maps.")
    model.backbone = _WithoutFinest(model.backbone, count)
    for name in ("sizes", "aspect_ratios", "cell_anchors"):
        setattr(anchors, name, getattr(anchors, name)[count:])


def deal_sizes(sizes: Groups, levels: int, *, one_a_map: bool) -> Groups:
    if len(sizes) > 1:
        return sizes
    return tuple((size,) for size in sizes[0]) if one_a_map else sizes * levels


def _norms(model: nn.Module) -> list[Any]:
    return [m for m in model.modules() if isinstance(m, nn.BatchNorm2d | FrozenBatchNorm2d)]
