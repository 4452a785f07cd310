"""What a model is made from: its learned `Layers`, and a `Design` that holds all else as data."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch import Tensor, nn

from frcnn.core.settings import Groups, Overrides, Settings
from frcnn.core.spec import Size
from frcnn.models.boxes import BoxCoder


class Layers(NamedTuple):
    """`backbone` gives one feature map, or a dict of them with the finest first."""

    backbone: nn.Module
    rpn_head: nn.Module
    box_head: nn.Module
    box_predictor: nn.Module


@dataclass(frozen=True, kw_only=True)
class Design:
    """The settings, and the rules that no option changes. The defaults are torchvision's.

    Nothing is checked until `build_model`, so that an option can mend a value that it would refuse.
    """

    settings: Settings
    class_names: tuple[str, ...] | None = None
    fixed_size: Size | None = None
    size_divisible: int = 32
    ratios_by_map: Groups | None = None
    """Takes the place of `settings.aspect_ratios`, which are the same on every map."""
    cell_anchors: tuple[Tensor, ...] | None = None
    """Each map's (A, 4) anchors, where the source has made them already."""
    rpn_min_side: float = 1e-3
    rpn_coder: BoxCoder = field(default=BoxCoder((1.0, 1.0, 1.0, 1.0)))
    box_coder: BoxCoder = field(default=BoxCoder((10.0, 10.0, 5.0, 5.0)))
    pooled_maps: tuple[str, ...] = ("0", "1", "2", "3")
    """The names of the backbone's maps that RoIAlign may read."""
    pooled_size: Size = (7, 7)
    canonical_level: int = 4
    trained_on: Size | None = None
    original_shapes: dict[str, tuple[int, ...]] | None = None
    """For a slimmed model, those of every tensor that it had. They say what kind its layers are."""

    def with_settings(self, overrides: Overrides) -> "Design":
        design = replace(self, settings=replace(self.settings, **overrides))
        if "aspect_ratios" in overrides:
            return replace(design, ratios_by_map=None, cell_anchors=None)
        return replace(design, cell_anchors=None) if "anchor_sizes" in overrides else design
