"""Builds our model from a torchvision one, or says why it cannot be reproduced."""

import copy
import logging
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection import _utils, anchor_utils, roi_heads, rpn, transform
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN
from torchvision.ops import MultiScaleRoIAlign

from frcnn.core.errors import FrcnnError, first_line
from frcnn.core.spec import ModelSpec, Selection, Size, Transform, size_text
from frcnn.models.anchors import Anchors
from frcnn.models.boxes import BoxCoder
from frcnn.models.faster_rcnn import FasterRCNN
from frcnn.models.roi_align import Pooling, RoIAlign
from frcnn.models.roi_heads import RoIHeads
from frcnn.models.rpn import RegionProposalNetwork
from frcnn.models.settings import UnresizedTransform

log = logging.getLogger(__name__)

# The parts that we rewrite, and the methods through which each acts at inference.
_REWRITTEN: dict[str, tuple[type, str]] = {
    "": (GeneralizedRCNN, "__call__ forward eager_outputs"),
    "transform": (
        transform.GeneralizedRCNNTransform,
        "__call__ forward normalize resize batch_images max_by_axis postprocess",
    ),
    "rpn": (
        rpn.RegionProposalNetwork,
        "__call__ forward filter_proposals _get_top_n_idx pre_nms_top_n post_nms_top_n",
    ),
    "rpn.anchor_generator": (
        anchor_utils.AnchorGenerator,
        "__call__ forward grid_anchors set_cell_anchors",
    ),
    "rpn.box_coder": (_utils.BoxCoder, "decode decode_single"),
    "roi_heads": (roi_heads.RoIHeads, "__call__ forward postprocess_detections"),
    "roi_heads.box_roi_pool": (MultiScaleRoIAlign, "__call__ forward"),
    "roi_heads.box_coder": (_utils.BoxCoder, "decode decode_single"),
}


def reference_copy(model: Any) -> GeneralizedRCNN:
    """A private fp32 copy of a torchvision model, on the CPU, in evaluation mode, boxes only."""
    refuse_custom_logic(model)
    try:
        reference = copy.deepcopy(model).cpu().float().eval().requires_grad_(False)
    except Exception as error:
        raise FrcnnError(f"The model cannot be copied: {first_line(error)}.") from error
    heads = reference.roi_heads
    if heads.has_mask() or heads.has_keypoint():
        log.info("Taking the boxes only: the mask or keypoint head is left out.")
    for kind in ("mask", "keypoint"):
        for part in ("roi_pool", "head", "predictor"):
            setattr(heads, f"{kind}_{part}", None)
    # torchvision guesses the maps' scales from its first image, however odd, and keeps them.
    heads.box_roi_pool.scales = heads.box_roi_pool.map_levels = None
    return reference


def from_torchvision(model: Any, class_names: Sequence[str] | None = None) -> FasterRCNN:
    """Our model, on a copy of `model`'s learned layers. `class_names` leave out the background."""
    source = reference_copy(model)
    preprocessing = read_transform(source)
    size = preprocessing.input_size(preprocessing.photo_size())
    maps = _feature_maps(source, preprocessing.channels, size)
    features = list(maps.values())
    anchors = _anchors(source, features)
    pool = RoIAlign(_pooling(source.roi_heads.box_roi_pool, maps, size))
    classes = _class_count(source, features[pool.maps[0]], pool.pooling)

    level_top_n = source.rpn.pre_nms_top_n()
    proposals = min(source.rpn.post_nms_top_n(), level_top_n * len(features))
    heads = source.roi_heads
    spec = ModelSpec(
        transform=preprocessing,
        class_names=_class_names(class_names, classes),
        levels=len(features),
        level_top_n=level_top_n,
        proposals=_selection(source.rpn, proposals),
        detections=_selection(heads, min(heads.detections_per_img, proposals * classes)),
    )
    first = RegionProposalNetwork(
        source.rpn.head, anchors, _coder(source.rpn), spec.proposals, min_side=source.rpn.min_size
    )
    second = RoIHeads(pool, heads.box_head, heads.box_predictor, _coder(heads), spec.detections)
    return FasterRCNN(source.backbone, first, second, spec).eval()


def refuse_custom_logic(model: Any) -> None:
    """Raise unless all that lies between the learned layers is torchvision's own code."""
    for path, (stock, methods) in _REWRITTEN.items():
        part = model
        for name in filter(None, path.split(".")):
            part = getattr(part, name, None)
        what = (f"The model's {path}" if path else "The model") + f" ({type(part).__name__})"
        if not isinstance(part, stock):
            expected = stock.__name__ if path else "FasterRCNN"
            raise FrcnnError(f"{what} is not torchvision's {expected}, so it cannot be exported.")
        stock = UnresizedTransform if type(part) is UnresizedTransform else stock
        for method in methods.split():
            if method in vars(part) or getattr(type(part), method) is not getattr(stock, method):
                raise FrcnnError(
                    f"{what} has its own {method}(), which frcnn cannot reproduce: "
                    f"export a model that uses torchvision's."
                )
        if getattr(part, "_forward_hooks", None) or getattr(part, "_forward_pre_hooks", None):
            raise FrcnnError(f"{what} has a forward hook, which frcnn cannot reproduce: remove it.")


def read_transform(source: GeneralizedRCNN) -> Transform:
    settings = source.transform
    mean, std = ([float(x) for x in v] for v in (settings.image_mean, settings.image_std))
    first = next((m for m in source.backbone.modules() if isinstance(m, nn.Conv2d)), None)
    channels = max(len(mean), len(std))
    if channels == 1 and first is not None and first.in_channels <= 4:
        channels = first.in_channels  # One mean and std, broadcast over the channels.
    fixed = settings.fixed_size
    return Transform(
        min_size=None if type(settings) is UnresizedTransform else int(settings.min_size[-1]),
        max_size=int(settings.max_size),
        fixed_size=(int(fixed[1]), int(fixed[0])) if fixed else None,
        size_divisible=int(settings.size_divisible),
        mean=tuple(mean * channels if len(mean) == 1 else mean),
        std=tuple(std * channels if len(std) == 1 else std),
    )


def _feature_maps(source: GeneralizedRCNN, channels: int, size: Size) -> dict[str, Tensor]:
    try:
        maps = source.backbone(torch.zeros(1, channels, *size))
    except Exception as error:
        raise FrcnnError(
            f"The backbone fails on a {size_text(size)} input with {channels} channels "
            f"(the length of image_mean): {first_line(error)}."
        ) from error
    return {"0": maps} if isinstance(maps, Tensor) else dict(maps)


def _anchors(source: GeneralizedRCNN, features: list[Tensor]) -> Anchors:
    cell_anchors = source.rpn.anchor_generator.cell_anchors
    if len(cell_anchors) != len(features):
        raise FrcnnError(
            f"The anchor generator has {len(cell_anchors)} groups of sizes and ratios, and the "
            f"backbone gives {len(features)} feature maps: give it one group for each map."
        )
    predicted = source.rpn.head([features[-1]] * len(features))[0][0].shape[1]
    for cell in cell_anchors:
        if len(cell) != predicted:
            raise FrcnnError(
                f"The anchor generator makes {len(cell)} anchors a cell (sizes x ratios), "
                f"and the RPN head predicts {predicted}: they must be equal."
            )
    return Anchors(torch.stack([cell.cpu().float() for cell in cell_anchors]))


def _pooling(pool: MultiScaleRoIAlign, maps: dict[str, Tensor], size: Size) -> Pooling:
    if pool.sampling_ratio < 1:
        raise FrcnnError(
            f"box_roi_pool has sampling_ratio={pool.sampling_ratio}, which makes the work depend "
            f"on each box's size: frcnn needs a fixed one, such as torchvision's default of 2."
        )
    used = {i: x for i, (name, x) in enumerate(maps.items()) if name in pool.featmap_names}
    scales = tuple(2.0 ** round(math.log2(x.shape[-2] / size[0])) for x in used.values())
    if not used or scales[0] < scales[-1]:
        raise FrcnnError(
            f"box_roi_pool's featmap_names {pool.featmap_names} must name some of the backbone's "
            f"maps {list(maps)}, and those must come finest first."
        )
    return Pooling(
        maps=tuple(used),
        scales=scales,
        output_size=(pool.output_size[0], pool.output_size[1]),
        sampling_ratio=pool.sampling_ratio,
        canonical_scale=pool.canonical_scale,
        canonical_level=pool.canonical_level,
    )


def _class_count(source: GeneralizedRCNN, feature: Tensor, pooling: Pooling) -> int:
    pooled = torch.zeros(2, feature.shape[1], *pooling.output_size)
    try:
        logits, deltas = source.roi_heads.box_predictor(source.roi_heads.box_head(pooled))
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


def _class_names(names: Sequence[str] | None, classes: int) -> tuple[str, ...]:
    if names is None:
        return tuple(str(label) for label in range(1, classes + 1))
    if isinstance(names, str) or len(names) != classes:
        given = "one string" if isinstance(names, str) else len(names)
        raise FrcnnError(
            f"The model has {classes} classes besides the background, so it needs {classes} "
            f"class names, and got {given}."
        )
    return tuple(map(str, names))


def _selection(stage: Any, top_n: int) -> Selection:
    return Selection(
        score_threshold=float(stage.score_thresh),
        nms_threshold=float(stage.nms_thresh),
        top_n=int(top_n),
    )


def _coder(stage: Any) -> BoxCoder:
    wx, wy, ww, wh = map(float, stage.box_coder.weights)
    return BoxCoder((wx, wy, ww, wh), float(stage.box_coder.bbox_xform_clip))
