"""The settings of a model that its weights do not hold. This is the one list of them.

Each is also a command-line option of the same name, and a field of our checkpoints' header.
"""

import shlex
from dataclasses import dataclass, field
from typing import Any, Literal

SETTINGS_KEY = "frcnn.settings"
"""Where an exported model's metadata has them."""
Groups = tuple[tuple[float, ...], ...]
Overrides = dict[str, Any]
"""New values for some of the `Settings`, by name."""
OptionKind = Literal[
    "count",
    "count or zero",
    "fraction",
    "numbers",
    "signed numbers",
    "groups",
    "on unless turned off",
]


def _setting(default: Any, kind: OptionKind, explanation: str) -> Any:
    return field(default=default, metadata={"kind": kind, "help": explanation})


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The defaults are torchvision's.

    `anchor_sizes` has a group for each feature map. One group alone is dealt out, a size to a
    map, if that is what the RPN head predicts, and is otherwise used on every map. With no
    `norm_eps`, each batch norm keeps its own.
    """

    anchor_sizes: Groups = _setting(
        ((32,), (64,), (128,), (256,), (512,)),
        "groups",
        "A size for each map, or groups split by /.",
    )
    aspect_ratios: tuple[float, ...] = _setting(
        (0.5, 1, 2), "numbers", "Anchor heights over widths."
    )
    min_size: int | None = _setting(800, "count", "Resize the short side to this,")
    max_size: int = _setting(1333, "count", "unless the long side would pass this.")
    resize: bool = _setting(True, "on unless turned off", "Keep images' sizes, up to --max-size.")
    image_mean: tuple[float, ...] = _setting(
        (0.485, 0.456, 0.406), "signed numbers", "For each channel, on a scale of 0 to 1."
    )
    image_std: tuple[float, ...] = _setting((0.229, 0.224, 0.225), "numbers", "Likewise.")
    norm_eps: float | None = _setting(None, "fraction", "Batch norm's eps.")
    drop_levels: int | None = _setting(None, "count", "Leave out this many of the finest maps.")
    canonical_scale: float = _setting(224, "count", "The RoI side that pools from stride 16.")
    sampling_ratio: int = _setting(2, "count or zero", "RoIAlign's samples a bin's side. 0 adapts.")
    mask_pool_size: int | None = _setting(None, "count", "The side of the mask head's input.")
    keypoint_pool_size: int | None = _setting(None, "count", "That of the keypoint head's.")
    level_proposals: int = _setting(1000, "count", "Boxes from each map, before NMS.")
    proposals: int = _setting(1000, "count", "Proposals an image, after NMS.")
    rpn_score_threshold: float = _setting(0.0, "fraction", "Drop proposals under this.")
    rpn_nms_threshold: float = _setting(0.7, "fraction", "IoU at which proposals merge.")
    score_threshold: float = _setting(0.05, "fraction", "Keep detections above this.")
    nms_threshold: float = _setting(0.5, "fraction", "IoU at which detections merge.")
    max_detections: int = _setting(100, "count", "Detections an image.")


def option_name(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def as_options(overrides: Overrides) -> str:
    """The command-line options that give these values, quoted for a shell."""
    words = []
    for name in vars(Settings()):
        value = overrides.get(name)
        if value is False:
            words.append(option_name(f"no_{name}"))
        elif value is not None and value is not True:
            words += [option_name(name), _text(value)]
    return shlex.join(words)


def _text(value: Any) -> str:
    if not isinstance(value, tuple):
        return f"{value:.8g}"
    nested = isinstance(value[0], tuple) and any(len(group) > 1 for group in value)
    return ("/" if nested else ",").join(map(_text, value))


def deal_sizes(sizes: Groups, levels: int, *, one_a_map: bool) -> Groups:
    """A group of anchor sizes for each feature map, if `sizes` is only one group."""
    if len(sizes) > 1:
        return sizes
    return tuple((size,) for size in sizes[0]) if one_a_map else sizes * levels


def scaled(sizes: Groups, factor: float) -> Groups:
    return tuple(tuple(size * factor for size in group) for group in sizes)
