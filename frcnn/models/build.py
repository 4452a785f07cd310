"""Builds our model from layers and a design, or says why the two do not fit."""

import copy
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from frcnn.core.boxes import cell_anchors
from frcnn.core.errors import FrcnnError, first_line
from frcnn.core.settings import Groups, Overrides, deal_sizes
from frcnn.core.spec import KeypointMaps, MaskMaps, ModelSpec, Selection, Size, Transform
from frcnn.models.anchors import Anchors
from frcnn.models.batch_norm import batch_norms
from frcnn.models.conventions import Conventions
from frcnn.models.design import MAP_KINDS, Design, Layers, MapKind
from frcnn.models.faster_rcnn import FasterRCNN, named_maps
from frcnn.models.roi_align import Pooling, RoIAlign
from frcnn.models.roi_heads import RoIHeads
from frcnn.models.rpn import RegionProposalNetwork


@torch.no_grad()
def build_model(layers: Layers, design: Design) -> FasterRCNN:
    """A model in evaluation mode. It shares `layers`, unless the design changes their eps."""
    for layer in layers.present().values():
        layer.eval()
    layers = _with_norm_eps(layers, design.settings.norm_eps)
    transform = make_transform(design, layers.backbone)
    size = transform.input_size(transform.photo_size())
    device = next(layers.rpn_head.parameters()).device
    all_maps = _feature_maps(
        layers.backbone, torch.zeros(1, transform.channels, *size, device=device)
    )
    design = _with_anchors(design, layers.rpn_head, list(all_maps.values()))
    settings, dropped = design.settings, design.settings.drop_levels or 0
    if dropped >= len(all_maps):
        raise FrcnnError(f"Cannot drop {dropped} of the model's {len(all_maps)} feature maps.")
    maps = dict(list(all_maps.items())[dropped:])
    pool = RoIAlign(_pooling(None, design, maps, transform))
    feature = list(maps.values())[pool.maps[0]]
    classes = _class_count(layers, feature, design.pooled_size)
    map_pools = {
        kind: RoIAlign(_pooling(kind, design, maps, transform)) for kind in layers.map_kinds
    }

    proposals = min(settings.proposals, settings.level_proposals * len(maps))
    spec = ModelSpec(
        transform=transform,
        class_names=_class_names(design.class_names, classes),
        trained_on=design.trained_on,
        levels=len(maps),
        level_top_n=settings.level_proposals,
        proposals=Selection(
            score_threshold=float(settings.rpn_score_threshold),
            nms_threshold=float(settings.rpn_nms_threshold),
            top_n=proposals,
        ),
        detections=Selection(
            score_threshold=float(settings.score_threshold),
            nms_threshold=float(settings.nms_threshold),
            top_n=min(settings.max_detections, proposals * classes),
            drops_empty=design.conventions.drops_empty_detections,
        ),
        **_map_specs(layers, design, feature, classes),
    )
    assert design.cell_anchors
    conventions = design.conventions
    if len(conventions.box_coders) != 1 + len(layers.box_stages or ()):
        raise FrcnnError("The model needs one box coder for each of its box heads.")
    strides = conventions.anchor_strides and conventions.anchor_strides[dropped:]
    rpn = RegionProposalNetwork(
        layers.rpn_head,
        Anchors(torch.stack(design.cell_anchors[dropped:]), strides),
        conventions.rpn_coder,
        spec.proposals,
        min_side=conventions.rpn_min_side,
    )
    heads = RoIHeads(layers, pool, map_pools, conventions, spec)
    return FasterRCNN(layers.backbone, rpn, heads, design, spec).to(device).eval()


def with_settings(model: FasterRCNN, overrides: Overrides) -> FasterRCNN:
    return build_model(model.layers, model.design.with_settings(overrides))


def without_maps(model: FasterRCNN) -> FasterRCNN:
    """The model with no mask or keypoint head."""
    heads = {f"{kind}_{part}": None for kind in MAP_KINDS for part in ("head", "predictor")}
    heads["mask_stages"] = None
    design, shapes = model.design, model.design.original_shapes
    if shapes:
        kept = {name: x for name, x in shapes.items() if name.split(".")[1] not in heads}
        design = replace(design, original_shapes=kept)
    return build_model(model.layers._replace(**heads), design)  # type: ignore[arg-type]


def make_transform(design: Design, backbone: nn.Module | None = None) -> Transform:
    settings = design.settings
    mean, std = (tuple(map(float, v)) for v in (settings.image_mean, settings.image_std))
    modules = backbone.modules() if backbone else ()
    first = next((m for m in modules if isinstance(m, nn.Conv2d)), None)
    channels = max(len(mean), len(std))
    if channels == 1 and first is not None and first.in_channels <= 4:
        channels = first.in_channels  # One mean and std, broadcast over the channels.
    return Transform(
        min_size=settings.min_size if settings.resize else None,
        max_size=settings.max_size,
        fixed_size=design.fixed_size,
        size_divisible=design.conventions.size_divisible,
        rounding=design.conventions.size_rounding,
        filter=design.conventions.resize_filter,
        mean=mean * channels if len(mean) == 1 else mean,
        std=std * channels if len(std) == 1 else std,
    )


def _with_norm_eps(layers: Layers, eps: float | None) -> Layers:
    if eps is None or all(norm.eps == eps for norm in batch_norms(*layers.present().values())):
        return layers
    layers = copy.deepcopy(layers)
    for norm in batch_norms(*layers.present().values()):
        norm.eps = eps
    return layers


def _feature_maps(backbone: nn.Module, images: Tensor) -> dict[str, Tensor]:
    _, channels, height, width = images.shape
    try:
        return named_maps(backbone, images)
    except Exception as error:
        raise FrcnnError(
            f"The backbone fails on a {height}x{width} input with {channels} channels "
            f"(the length of image_mean): {first_line(error)}."
        ) from error


def _with_anchors(design: Design, rpn_head: nn.Module, maps: Sequence[Tensor]) -> Design:
    """The design, with a group of sizes and the anchors themselves for each map."""
    settings, levels = design.settings, len(maps)
    predicted = rpn_head([maps[-1]] * levels)[0][0].shape[1]
    ratios = design.ratios_by_map or (settings.aspect_ratios,) * levels
    sizes = deal_sizes(settings.anchor_sizes, levels, one_a_map=predicted == len(ratios[0]))
    groups = len(design.cell_anchors or sizes)
    if groups != levels:
        raise FrcnnError(
            f"The anchor sizes make {groups} groups, and the model has {levels} feature maps: "
            f"give one group for each map."
        )
    cells = design.cell_anchors or _cells(design.conventions, sizes, ratios)
    for cell in cells:
        if len(cell) != predicted:
            raise FrcnnError(
                f"The anchor generator makes {len(cell)} anchors a cell (sizes x ratios), "
                f"and the RPN head predicts {predicted}: they must be equal."
            )
    return replace(design, settings=replace(settings, anchor_sizes=sizes), cell_anchors=cells)


def _cells(conventions: Conventions, sizes: Groups, ratios: Groups) -> tuple[Tensor, ...]:
    strides = conventions.anchor_strides or (0,) * len(sizes)
    if len(strides) != len(sizes):
        raise FrcnnError(f"There are {len(strides)} anchor strides for {len(sizes)} feature maps.")
    centred = map(partial(cell_anchors, rounded=conventions.rounds_anchors), sizes, ratios)
    shifts = (conventions.anchor_offset * stride for stride in strides)
    return tuple(torch.from_numpy(x) + shift for x, shift in zip(centred, shifts, strict=True))


def _pooling(
    kind: MapKind | None, design: Design, maps: dict[str, Tensor], transform: Transform
) -> Pooling:
    rule, size = design.pool_rule(kind), transform.input_size(transform.photo_size())
    long = max(transform.fixed_size or [transform.max_size])
    short = min(transform.fixed_size or [transform.min_size or long, long])
    used = {i: x for i, (name, x) in enumerate(maps.items()) if name in rule.maps}
    scales = tuple(2.0 ** round(math.log2(x.shape[-2] / size[0])) for x in used.values())
    if not used or scales[0] < scales[-1]:
        raise FrcnnError(
            f"{kind or 'box'}_roi_pool's featmap_names {list(rule.maps)} must name some of the "
            f"backbone's maps {list(maps)}, and those must come finest first."
        )
    return Pooling(
        maps=tuple(used),
        scales=scales,
        output_size=rule.size,
        sampling_ratio=rule.sampling_ratio,
        canonical_scale=rule.canonical_scale,
        canonical_level=rule.canonical_level,
        aligned=design.conventions.aligned_pooling,
        largest=(short, long),
    )


def _class_count(layers: Layers, feature: Tensor, pooled_size: Size) -> int:
    pooled = feature.new_zeros(2, feature.shape[1], *pooled_size)
    try:
        logits, deltas = layers.box_predictor(layers.box_head(pooled))
    except Exception as error:
        raise FrcnnError(
            f"The box head fails on pooled features of shape {tuple(pooled.shape[1:])}: "
            f"{first_line(error)}."
        ) from error
    if logits.shape[1] < 2 or deltas[0].numel() != 4 * logits.shape[1]:
        raise FrcnnError(
            f"The box predictor gives {logits.shape[1]} scores and {deltas[0].numel()} deltas: "
            f"expected the background and at least one class, with four deltas for each."
        )
    return int(logits.shape[1]) - 1


def _map_specs(layers: Layers, design: Design, feature: Tensor, classes: int) -> dict[str, Any]:
    """The spec's fields for the heads, from what they give."""
    specs: dict[str, Any] = {}
    for kind in layers.map_kinds:
        head, predictor = (layers.present()[f"{kind}_{part}"] for part in ("head", "predictor"))
        pooled = feature.new_zeros(2, feature.shape[1], *design.pool_rule(kind).size)
        try:
            _, channels, height, width = predictor(head(pooled)).shape
        except Exception as error:
            raise FrcnnError(
                f"The {kind} head fails on pooled features of shape {tuple(pooled.shape[1:])}: "
                f"{first_line(error)}. --boxes-only leaves it out."
            ) from error
        if kind == "keypoint":
            specs["keypoints"] = KeypointMaps(size=(height, width), count=channels)
        elif channels <= classes:
            raise FrcnnError(
                f"The mask predictor has {channels} channels, and needs {classes + 1}, for the "
                f"classes and the background. --boxes-only leaves it out."
            )
        else:
            specs["masks"] = MaskMaps(size=(height, width), pasting=design.conventions.mask_pasting)
    return specs


def _class_names(names: Sequence[str] | None, classes: int) -> tuple[str, ...]:
    if names is None:
        return tuple(str(label) for label in range(1, classes + 1))
    if len(names) != classes:
        raise FrcnnError(
            f"The model has {classes} classes besides the background, so it needs {classes} "
            f"class names, and got {len(names)}."
        )
    return tuple(map(str, names))
