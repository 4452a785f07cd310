"""The rules in which frameworks differ, as data. No option changes them."""

from dataclasses import dataclass, field, replace
from typing import Literal

from frcnn.core.spec import Pasting, ResizeFilter, SizeRounding
from frcnn.models.boxes import BoxCoder


def more_than(side: float) -> float:
    """The least side to keep, where a framework keeps only those above `side`."""
    return max(side * (1 + 2**-23), 1e-30)


@dataclass(frozen=True, kw_only=True)
class Conventions:
    """The defaults are torchvision's. Our checkpoints store these.

    What can be folded into the weights is not here: the order of the channels, of the anchors and
    of the classes, and heads that share one output among all classes.
    """

    size_rounding: SizeRounding = "down"
    resize_filter: ResizeFilter = "float"
    size_divisible: int = 32
    strides_first: bool = False
    """Whether a bottleneck's stride is on its first 1x1 convolution, as in Caffe, or on its 3x3."""
    rounds_anchors: bool = True
    anchor_strides: tuple[int, ...] | None = None
    anchor_offset: float = 0.0
    """Where in its cell an anchor is centred, as a share of its `anchor_strides`."""
    rpn_min_side: float = 1e-3
    rpn_coder: BoxCoder = field(default=BoxCoder((1.0, 1.0, 1.0, 1.0)))
    aligned_pooling: bool = False
    box_coders: tuple[BoxCoder, ...] = (BoxCoder((10.0, 10.0, 5.0, 5.0)),)
    """One for each stage: a Cascade R-CNN has several."""
    cascade_averages: Literal["logits", "probabilities"] = "logits"
    detection_min_side: float = 1e-2
    drops_empty_detections: bool = False
    mask_pasting: Pasting = "resized"

    @property
    def torchvision_can_follow(self) -> bool:
        free = ("size_divisible", "rpn_min_side", "rpn_coder", "box_coders")
        return self == replace(Conventions(), **{name: getattr(self, name) for name in free})
