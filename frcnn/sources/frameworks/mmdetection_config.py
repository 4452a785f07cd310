"""Reads the config of MMDetection 2 or 3. The defaults here are MMDetection's own."""

from typing import Any

from frcnn.core.settings import Settings
from frcnn.models.boxes import BoxCoder
from frcnn.models.conventions import Conventions, more_than
from frcnn.sources.frameworks.mmdetection_input import allow_type, read_input
from frcnn.sources.frameworks.section import (
    Count,
    Four,
    Fraction,
    Number,
    PoolSide,
    Positive,
    Positives,
    SamplingRatio,
    Section,
)
from frcnn.sources.frameworks.tensors import Described

_STRIDES = (4, 8, 16, 32, 64)
_BOX_HEADS = ("Shared2FCBBoxHead", "Shared4Conv1FCBBoxHead", "ConvFCBBoxHead")
_SIGMOID_LOSSES = ("CrossEntropyLoss", "FocalLoss")


def describe(config: Section, origin: str, *, boxes_only: bool) -> Described:
    if config.has("_base_"):
        config.refuse("_base_", "give --config the whole copy that training wrote in its work_dir")
    model = config.section("model")
    allow_type(model, "FasterRCNN", "MaskRCNN", "CascadeRCNN")
    model.ignore("train_cfg init_cfg pretrained")
    backbone = model.section("backbone")
    depth, strides_first = _backbone(backbone)
    eps = _neck(model.section("neck"), _norm_eps(backbone))
    picture, resize_filter, is_bgr = read_input(config, model)
    anchors, rpn_rules, sizes_outermost = _rpn(model.section("rpn_head"))

    heads = model.section("roi_head")
    has_masks = heads.has("mask_head") and not boxes_only
    pooling, head_rules, classes = _heads(heads, has_masks, eps)
    test = (model if model.has("test_cfg") else config).section("test_cfg")
    selection, rpn_min_side = _selection(test, has_masks)
    model.refuse_the_rest()
    return Described(
        origin=origin,
        settings=Settings(**picture, **anchors, **pooling, **selection, norm_eps=eps),
        conventions=Conventions(
            size_rounding="nearest",
            resize_filter=resize_filter,
            strides_first=strides_first,
            rpn_min_side=rpn_min_side,
            detection_min_side=0.0,
            mask_pasting="sampled",
            **rpn_rules | head_rules,
        ),
        classes=classes,
        depth=depth,
        has_masks=has_masks,
        is_bgr=is_bgr,
        sizes_outermost=sizes_outermost,
    )


def _backbone(backbone: Section) -> tuple[int, bool]:
    allow_type(backbone, "ResNet", "ResNeXt")
    for key in ("dcn", "plugins", "conv_cfg"):
        backbone.allow(key, None)
    for key in ("deep_stem", "avg_down"):
        backbone.allow(key, False)
    backbone.allow("num_stages", 4)
    backbone.allow("out_indices", (0, 1, 2, 3))
    backbone.allow("strides", (1, 2, 2, 2))
    backbone.allow("dilations", (1, 1, 1, 1))
    backbone.allow("base_channels", 64)
    backbone.allow("stem_channels", None, 64)
    backbone.ignore("groups base_width in_channels stage_with_dcn frozen_stages norm_eval with_cp")
    backbone.ignore("zero_init_residual init_cfg pretrained")
    depth = backbone.allow("depth", 18, 34, 50, 101, 152, default=None)
    return depth, backbone.allow("style", "pytorch", "caffe") == "caffe"


def _norm_eps(part: Section, others: float | None = None) -> float:
    """All the batch norms of a model must share one."""
    if others and not part.has("norm_cfg"):
        part.ignore("norm_cfg")
        return others
    norm = part.section("norm_cfg")
    allow_type(norm, "BN", "BN2d", "SyncBN", "MMSyncBN", default="BN")
    norm.ignore("requires_grad momentum")
    return float(
        norm.allow("eps", others, default=1e-5) if others else norm.get("eps", Fraction, 1e-5)
    )


def _neck(neck: Section, eps: float) -> float:
    allow_type(neck, "FPN")
    neck.allow("num_outs", 5, default=None)
    neck.allow("start_level", 0)
    neck.allow("end_level", -1, 3)
    for key in ("add_extra_convs", "no_norm_on_lateral"):
        neck.allow(key, False)
    for key in ("conv_cfg", "act_cfg"):
        neck.allow(key, None)
    neck.allow("upsample_cfg", {"mode": "nearest"})
    neck.ignore("in_channels out_channels relu_before_extra_convs extra_convs_on_inputs init_cfg")
    return _norm_eps(neck, eps)


def _rpn(rpn: Section) -> tuple[dict[str, Any], dict[str, Any], bool]:
    """The settings, the conventions, and whether the anchors go size by size."""
    allow_type(rpn, "RPNHead")
    rpn.allow("num_classes", 1)
    rpn.ignore("in_channels feat_channels num_convs loss_bbox reg_decoded_bbox init_cfg")
    _scores_by(rpn, sigmoid=True)
    anchors = rpn.section("anchor_generator")
    allow_type(anchors, "AnchorGenerator")
    anchors.allow("strides", _STRIDES, default=None)
    for key in ("centers", "octave_base_scale", "scales_per_octave"):
        anchors.allow(key, None)
    anchors.ignore("use_box_type")
    bases = anchors.get("base_sizes", Positives | None, None) or _STRIDES
    offset = anchors.get("center_offset", Fraction, 0.0)
    if offset and bases != _STRIDES:
        anchors.refuse("center_offset", "with base_sizes it must be 0")
    scales = anchors.get("scales", Positives)
    settings = {
        "anchor_sizes": tuple(tuple(base * scale for scale in scales) for base in bases),
        "aspect_ratios": anchors.get("ratios", Positives),
    }
    rules = {
        "rounds_anchors": False,
        "anchor_strides": _STRIDES,
        "anchor_offset": offset,
        "rpn_coder": _coder(rpn, (1.0, 1.0, 1.0, 1.0)),
    }
    return settings, rules, not anchors.get("scale_major", bool, True)


def _scores_by(head: Section, *, sigmoid: bool) -> None:
    """A loss chooses the activation too, and some, such as Seesaw, bring their own."""
    loss = head.section("loss_cls")
    allow_type(
        loss, *(_SIGMOID_LOSSES if sigmoid else _SIGMOID_LOSSES[:1]), default="CrossEntropyLoss"
    )
    loss.allow("use_sigmoid", sigmoid)
    loss.ignore(
        "loss_weight class_weight reduction ignore_index avg_non_ignore use_mask gamma alpha"
    )


def _coder(head: Section, usual_stds: tuple[float, ...]) -> BoxCoder:
    coder = head.section("bbox_coder")
    allow_type(coder, "DeltaXYWHBBoxCoder", default="DeltaXYWHBBoxCoder")
    coder.allow("target_means", (0, 0, 0, 0))
    coder.allow("clip_border", True)
    coder.allow("add_ctr_clamp", False)
    coder.ignore("ctr_clamp use_box_type")
    stds = coder.get("target_stds", Four, (1.0,) * 4 if head.has("bbox_coder") else usual_stds)
    x, y, width, height = (1 / std for std in stds)
    return BoxCoder((x, y, width, height), limits_shrinking=True)


def _heads(
    heads: Section, has_masks: bool, eps: float
) -> tuple[dict[str, Any], dict[str, Any], int]:
    """The settings, the conventions and the number of classes."""
    allow_type(heads, "StandardRoIHead", "CascadeRoIHead")
    heads.allow("shared_head", None)
    heads.ignore("num_stages stage_loss_weights init_cfg pretrained")
    heads.ignore("train_cfg test_cfg")  # The model's own replace these.
    heads.ignore("mask_head mask_roi_extractor")
    stages = heads.sections("bbox_head")
    coders = [_box_head(stage, eps) for stage in stages]
    if len(coders) == 1:  # One config serves every stage.
        coders *= heads.allow("num_stages", *range(1, 9))
    settings, is_aligned, side = _extractor(heads, "bbox_roi_extractor")
    if has_masks:
        if heads.has("mask_roi_extractor"):  # Otherwise it shares the boxes'.
            *rule, side = _extractor(heads, "mask_roi_extractor")
            if rule != [settings, is_aligned]:
                heads.refuse(
                    "mask_roi_extractor", "only its output_size may differ from the boxes'"
                )
        for stage in heads.sections("mask_head"):
            _mask_head(stage, eps)
        settings = settings | {"mask_pool_size": side}
    rules = {"aligned_pooling": is_aligned, "box_coders": tuple(coders)}
    return settings, rules, stages[-1].get("num_classes", Count, 80)


def _extractor(heads: Section, key: str) -> tuple[dict[str, Any], bool, int]:
    """The settings, whether it is aligned, and the side of its square."""
    extractor = heads.section(key)
    allow_type(extractor, "SingleRoIExtractor")
    extractor.allow("featmap_strides", _STRIDES[:-1], default=None)
    extractor.ignore("out_channels init_cfg")
    layer = extractor.section("roi_layer")
    allow_type(layer, "RoIAlign")
    layer.allow("pool_mode", "avg")
    layer.ignore("use_torchvision")
    settings = {
        # Level 4 is two above the finest.
        "canonical_scale": 4 * extractor.get("finest_scale", Positive, 56),
        "sampling_ratio": layer.get(
            _or_older(layer, "sampling_ratio", "sample_num"), SamplingRatio, 0
        ),
    }
    side = layer.get(_or_older(layer, "output_size", "out_size"), PoolSide)
    return settings, layer.get("aligned", bool, True), side


def _box_head(head: Section, eps: float) -> BoxCoder:
    allow_type(head, *_BOX_HEADS)
    for key in ("num_cls_convs", "num_cls_fcs", "num_reg_convs", "num_reg_fcs", "with_avg_pool"):
        head.allow(key, 0)
    for key in ("with_cls", "with_reg"):
        head.allow(key, True)
    for key in ("cls_predictor_cfg", "reg_predictor_cfg"):
        head.allow(key, {"type": "Linear"})
    head.allow("conv_cfg", None)
    head.allow("predict_box_type", "hbox")
    head.ignore("in_channels conv_out_channels fc_out_channels roi_feat_size num_classes init_cfg")
    head.ignore("num_shared_convs num_shared_fcs reg_class_agnostic reg_decoded_bbox loss_bbox")
    _norm_eps(head, eps)
    _scores_by(head, sigmoid=False)
    return _coder(head, (0.1, 0.1, 0.2, 0.2))


def _mask_head(head: Section, eps: float) -> None:
    allow_type(head, "FCNMaskHead")
    head.allow("conv_kernel_size", 3)
    head.allow("conv_cfg", None)
    head.allow("upsample_cfg", {"type": "deconv", "scale_factor": 2})
    head.allow("predictor_cfg", {"type": "Conv"})
    head.ignore("num_convs roi_feat_size in_channels conv_out_channels num_classes class_agnostic")
    head.ignore("loss_mask init_cfg")
    _norm_eps(head, eps)


def _selection(test: Section, has_masks: bool) -> tuple[dict[str, Any], float]:
    """The settings, and the least side of a proposal."""
    rpn, final = test.section("rpn"), test.section("rcnn")
    rpn.allow("nms_across_levels", False)
    rpn.ignore("nms_post max_num nms_thr")
    if has_masks:
        final.allow("mask_thr_binary", 0.5)
    final.ignore("mask_thr_binary")
    settings = {
        "level_proposals": rpn.get("nms_pre", Count),
        "proposals": rpn.get(_or_older(rpn, "max_per_img", "max_num"), Count),
        "rpn_nms_threshold": _nms(rpn) if rpn.has("nms") else rpn.get("nms_thr", Fraction),
        "score_threshold": final.get("score_thr", Fraction),
        "nms_threshold": _nms(final),
        "max_detections": final.get("max_per_img", Count),
    }
    least = rpn.get("min_bbox_size", Number, -1)
    test.refuse_the_rest()
    return settings, more_than(least) if least >= 0 else 0.0


def _nms(stage: Section) -> float:
    nms = stage.section("nms")
    allow_type(nms, "nms", default="nms")
    nms.allow("class_agnostic", False)
    nms.ignore("split_thr")
    return float(nms.get(_or_older(nms, "iou_threshold", "iou_thr"), Fraction))


def _or_older(section: Section, key: str, older: str) -> str:
    return older if section.has(older) and not section.has(key) else key
