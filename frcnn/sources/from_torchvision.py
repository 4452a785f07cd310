"""Reads the layers and the design of a torchvision model, or says why it cannot be reproduced."""

import copy
from collections.abc import Iterable
from dataclasses import replace

from torchvision.models.detection import _utils, anchor_utils, roi_heads, rpn, transform
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN
from torchvision.ops import MultiScaleRoIAlign

from frcnn.core.errors import FrcnnError, first_line
from frcnn.core.settings import Settings
from frcnn.models.batch_norm import batch_norms
from frcnn.models.boxes import BoxCoder
from frcnn.models.conventions import Conventions
from frcnn.models.design import MAP_KINDS, Design, Layers, PoolRule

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


def private_copy(model: object, *, boxes_only: bool = False) -> GeneralizedRCNN:
    """An fp32 copy of a torchvision model, on the CPU, in evaluation mode."""
    _refuse_custom_logic(model, _REWRITTEN)
    assert isinstance(model, GeneralizedRCNN)
    try:
        copied = copy.deepcopy(model).cpu().float().eval().requires_grad_(False)
    except Exception as error:
        raise FrcnnError(f"The model cannot be copied: {first_line(error)}.") from error
    for name, part in reversed(list(copied.named_modules())):
        if name.endswith("._orig_mod"):  # torch.compile wraps a part, and keeps it there.
            copied.set_submodule(name.removesuffix("._orig_mod"), part)
    if broken := [
        name for name, tensor in copied.named_parameters() if not tensor.isfinite().all()
    ]:
        raise FrcnnError(f"The model has NaN or infinity in {broken[0]}: its training diverged.")
    heads = copied.roi_heads
    for kind in MAP_KINDS:
        if boxes_only or not getattr(heads, f"has_{kind}")():
            for part in ("roi_pool", "head", "predictor"):
                setattr(heads, f"{kind}_{part}", None)
        else:
            rule = _REWRITTEN["roi_heads.box_roi_pool"]
            _refuse_custom_logic(copied, {f"roi_heads.{kind}_roi_pool": rule})
    # torchvision guesses the maps' scales from its first image, however odd, and keeps them.
    for pool in heads.modules():
        if isinstance(pool, MultiScaleRoIAlign):
            pool.scales = pool.map_levels = None
    return copied


def read_layers(model: GeneralizedRCNN) -> Layers:
    heads = (getattr(model.roi_heads, name, None) for name in Layers._fields[2:])
    return Layers(model.backbone, model.rpn.head, *heads)  # type: ignore[arg-type]


def read_design(model: GeneralizedRCNN) -> Design:
    """`model` must be in evaluation mode."""
    resizer, proposer, heads = model.transform, model.rpn, model.roi_heads
    anchors, pool, norms = proposer.anchor_generator, heads.box_roi_pool, batch_norms(model)
    ratios = tuple(map(_floats, anchors.aspect_ratios))
    settings = Settings(
        anchor_sizes=tuple(map(_floats, anchors.sizes)),
        aspect_ratios=ratios[0],
        min_size=int(resizer.min_size[-1]),
        max_size=int(resizer.max_size),
        image_mean=_floats(resizer.image_mean),
        image_std=_floats(resizer.image_std),
        norm_eps=norms[0].eps if len({norm.eps for norm in norms}) == 1 else None,
        canonical_scale=pool.canonical_scale,
        sampling_ratio=max(pool.sampling_ratio, 0),
        level_proposals=int(proposer.pre_nms_top_n()),
        proposals=int(proposer.post_nms_top_n()),
        rpn_score_threshold=float(proposer.score_thresh),
        rpn_nms_threshold=float(proposer.nms_thresh),
        score_threshold=float(heads.score_thresh),
        nms_threshold=float(heads.nms_thresh),
        max_detections=int(heads.detections_per_img),
    )
    fixed = resizer.fixed_size
    design = Design(
        settings=settings,
        fixed_size=(int(fixed[1]), int(fixed[0])) if fixed else None,
        conventions=Conventions(
            size_divisible=int(resizer.size_divisible),
            rpn_min_side=proposer.min_size,
            rpn_coder=_coder(proposer.box_coder),
            box_coders=(_coder(heads.box_coder),),
        ),
        ratios_by_map=ratios,
        cell_anchors=tuple(cell.cpu().float() for cell in anchors.cell_anchors),
        pooled_maps=tuple(pool.featmap_names),
        pooled_size=(pool.output_size[0], pool.output_size[1]),
        canonical_level=pool.canonical_level,
    )
    for kind in read_layers(model).map_kinds:
        rule = _pool_rule(getattr(heads, f"{kind}_roi_pool"))
        design = design.with_settings({f"{kind}_pool_size": rule.size[0]})
        if design.pool_rule(kind) != rule:
            design = replace(design, own_pool_rules=design.own_pool_rules | {kind: rule})
    return design


def _pool_rule(pool: MultiScaleRoIAlign) -> PoolRule:
    return PoolRule(
        maps=tuple(pool.featmap_names),
        size=(pool.output_size[0], pool.output_size[1]),
        sampling_ratio=max(pool.sampling_ratio, 0),
        canonical_scale=pool.canonical_scale,
        canonical_level=pool.canonical_level,
    )


def _refuse_custom_logic(model: object, parts: dict[str, tuple[type, str]]) -> None:
    """Raise unless all that lies between the learned layers is torchvision's own code."""
    for path, (stock, methods) in parts.items():
        part = model
        for name in filter(None, path.split(".")):
            part = getattr(part, name, None)
        what = (f"The model's {path}" if path else "The model") + f" ({type(part).__name__})"
        if not isinstance(part, stock):
            expected = stock.__name__ if path else "FasterRCNN"
            raise FrcnnError(f"{what} is not torchvision's {expected}, so it cannot be exported.")
        for method in methods.split():
            if method in vars(part) or getattr(type(part), method) is not getattr(stock, method):
                raise FrcnnError(
                    f"{what} has its own {method}(), which frcnn cannot reproduce: "
                    f"export a model that uses torchvision's."
                )
        if getattr(part, "_forward_hooks", None) or getattr(part, "_forward_pre_hooks", None):
            raise FrcnnError(f"{what} has a forward hook, which frcnn cannot reproduce: remove it.")


def _floats(values: Iterable[float]) -> tuple[float, ...]:
    return tuple(map(float, values))


def _coder(theirs: _utils.BoxCoder) -> BoxCoder:
    wx, wy, ww, wh = _floats(theirs.weights)
    return BoxCoder((wx, wy, ww, wh), float(theirs.bbox_xform_clip))
