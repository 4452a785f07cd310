"""What a model is made from: its learned `Layers`, and a `Design` that holds all else as data."""

from collections import OrderedDict
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from torch import Tensor, nn

from frcnn.core.settings import Groups, Overrides, Settings
from frcnn.core.spec import Size
from frcnn.models.conventions import Conventions

MapKind = Literal["mask", "keypoint"]
"""The heads that give a map for each detection."""
MAP_KINDS: tuple[MapKind, ...] = ("mask", "keypoint")
USUAL_POOL_SIZE = 14


class Layers(NamedTuple):
    """`backbone` gives one feature map, or a dict of them with the finest first.

    A Cascade R-CNN's last stage is in the usual places. `box_stages` and `mask_stages` are lists of
    its earlier ones, each from `stage`.
    """

    backbone: nn.Module
    rpn_head: nn.Module
    box_head: nn.Module
    box_predictor: nn.Module
    mask_head: nn.Module | None = None
    mask_predictor: nn.Module | None = None
    keypoint_head: nn.Module | None = None
    keypoint_predictor: nn.Module | None = None
    box_stages: nn.ModuleList | None = None
    mask_stages: nn.ModuleList | None = None

    def present(self) -> dict[str, nn.Module]:
        return {name: layer for name, layer in self._asdict().items() if layer is not None}

    @property
    def map_kinds(self) -> tuple[MapKind, ...]:
        return tuple(kind for kind in MAP_KINDS if f"{kind}_head" in self.present())


def stage(head: nn.Module, predictor: nn.Module) -> nn.Module:
    return nn.Sequential(OrderedDict(head=head, predictor=predictor))


@dataclass(frozen=True, kw_only=True)
class PoolRule:
    """The arguments of torchvision's `MultiScaleRoIAlign`."""

    maps: tuple[str, ...]
    size: Size
    sampling_ratio: int
    canonical_scale: float
    canonical_level: int


@dataclass(frozen=True, kw_only=True)
class Design:
    """The settings, and the rules that no option changes. The defaults are torchvision's.

    Nothing is checked until `build_model`, so that an option can mend a value that it would refuse.
    """

    settings: Settings
    class_names: tuple[str, ...] | None = None
    fixed_size: Size | None = None
    conventions: Conventions = field(default=Conventions())
    ratios_by_map: Groups | None = None
    """Takes the place of `settings.aspect_ratios`, which are the same on every map."""
    cell_anchors: tuple[Tensor, ...] | None = None
    """Each map's (A, 4) anchors, where the source has made them already."""
    pooled_maps: tuple[str, ...] = ("0", "1", "2", "3")
    """The names of the backbone's maps that RoIAlign may read."""
    pooled_size: Size = (7, 7)
    canonical_level: int = 4
    own_pool_rules: dict[MapKind, PoolRule] = field(default_factory=dict)
    """For the heads whose pooling differs from the boxes' in more than the side of its square."""
    trained_on: Size | None = None
    original_shapes: dict[str, tuple[int, ...]] | None = None
    """For a slimmed model, those of every tensor that it had. They say what kind its layers are."""

    def pool_rule(self, kind: MapKind | None = None) -> PoolRule:
        """That of a head, or else of the boxes."""
        if kind in self.own_pool_rules:
            return self.own_pool_rules[kind]
        side = kind and (getattr(self.settings, f"{kind}_pool_size") or USUAL_POOL_SIZE)
        return PoolRule(
            maps=self.pooled_maps,
            size=(side, side) if side else self.pooled_size,
            sampling_ratio=self.settings.sampling_ratio,
            canonical_scale=self.settings.canonical_scale,
            canonical_level=self.canonical_level,
        )

    def with_settings(self, overrides: Overrides) -> "Design":
        design = replace(self, settings=replace(self.settings, **overrides))
        if "aspect_ratios" in overrides:
            return replace(design, ratios_by_map=None, cell_anchors=None)
        return replace(design, cell_anchors=None) if "anchor_sizes" in overrides else design
