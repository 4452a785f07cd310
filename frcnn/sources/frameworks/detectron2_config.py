"""Reads a detectron2 `config.yaml`. The defaults here are detectron2's own."""

import ast
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import msgspec
import yaml

from frcnn.core.errors import FrcnnError
from frcnn.core.settings import Settings
from frcnn.models.boxes import BoxCoder
from frcnn.models.conventions import Conventions, more_than
from frcnn.sources.frameworks.section import (
    Code,
    Count,
    CountOrZero,
    Four,
    Fraction,
    Length,
    Numbers,
    PoolSide,
    Positives,
    SamplingRatio,
    Section,
    read_config_text,
)
from frcnn.sources.frameworks.tensors import Described

_STAGES, _LEVELS = ("res2", "res3", "res4", "res5"), ("p2", "p3", "p4", "p5", "p6")
_BATCH_NORMS = ("FrozenBN", "BN", "SyncBN", "nnSyncBN", "naiveSyncBN", "naiveSyncBN_N")
_HEAD_WEIGHTS = (10.0, 10.0, 5.0, 5.0)
_CASCADE_WEIGHTS = (_HEAD_WEIGHTS, (20.0, 20.0, 10.0, 10.0), (30.0, 30.0, 15.0, 15.0))
_MOST_BASES = 16
_Groups = Annotated[tuple[Positives, ...], msgspec.Meta(min_length=1, max_length=5)]
_Stages = Annotated[tuple[Four, ...], msgspec.Meta(min_length=1, max_length=8)]


class _Loader(yaml.SafeLoader):
    """Takes tuples, in either way that detectron2 writes them. Other Python tags are `Code`."""

    def text(self, node: Any) -> Any:
        text = self.construct_scalar(node)
        if text.startswith(("(", "[")) or text[:1].isdigit():
            with suppress(Exception), warnings.catch_warnings():  # Then it is just text.
                warnings.simplefilter("ignore")
                return ast.literal_eval(text)
        return text

    def items(self, node: Any) -> Any:
        return self.construct_sequence(node)


_Loader.add_constructor("tag:yaml.org,2002:str", _Loader.text)
_Loader.add_constructor("tag:yaml.org,2002:python/tuple", _Loader.items)
_Loader.add_multi_constructor("tag:yaml.org,2002:python/", lambda *_: Code())


def read_config(path: Path) -> Section:
    """With the files that it builds on, by `_BASE_`."""
    layers, file = [], path
    for _ in range(_MOST_BASES):
        try:
            layers.append(yaml.load(read_config_text(file), _Loader))
        except (
            yaml.YAMLError,
            ValueError,
            TypeError,
            LookupError,
            AttributeError,
            RecursionError,
        ) as error:
            reason = " ".join(str(error).split())
            cure = " A LazyConfig is code, which frcnn never runs." * (file.suffix == ".py")
            raise FrcnnError(f"{file} is not valid YAML: {reason:.200}.{cure}") from error
        base = Section(layers[-1:], str(file)).get("_BASE_", str, None)
        if base is None:
            return Section(layers, str(path))
        if "://" in base or "\0" in base:
            raise FrcnnError(
                f"{file} builds on {base!r:.100}: make _BASE_ the path of a local copy."
            )
        file = file.parent / base
    raise FrcnnError(f"The _BASE_ files of {path} go round in a circle.")


def describe(config: Section, origin: str, *, boxes_only: bool) -> Described:
    if not config.has("MODEL"):
        raise FrcnnError(
            f"{origin} has no MODEL, so it is not what cfg.dump() writes. frcnn cannot take a "
            f"LazyConfig."
        )
    config.allow("VERSION", 2, None)
    model = config.section("MODEL")
    model.allow("META_ARCHITECTURE", "GeneralizedRCNN")
    model.allow("LOAD_PROPOSALS", False)
    model.ignore("DEVICE WEIGHTS PANOPTIC_FPN RETINANET SEM_SEG_HEAD ROI_KEYPOINT_HEAD")
    model.ignore("MASK_ON KEYPOINT_ON ROI_MASK_HEAD")
    if model.get("KEYPOINT_ON", bool, False) and not boxes_only:
        model.refuse(
            "KEYPOINT_ON", "it takes only torchvision's keypoints. --boxes-only leaves them out"
        )
    has_masks = model.get("MASK_ON", bool, False) and not boxes_only

    depth, strides_first = _backbone(model)
    picture, is_bgr = _input(config.section("INPUT"), model)
    anchors, anchor_rules = _anchors(model.section("ANCHOR_GENERATOR"))
    proposals, rpn_rules = _rpn(model)
    heads, head_rules, classes = _heads(model, has_masks)
    test = config.section("TEST")
    test.section("AUG").allow("ENABLED", False)
    most = test.get("DETECTIONS_PER_IMAGE", Count, 100)
    model.refuse_the_rest()
    return Described(
        origin=origin,
        settings=Settings(
            **picture, **anchors, **proposals, **heads, max_detections=most, norm_eps=1e-5
        ),
        conventions=Conventions(
            size_rounding="nearest, in two steps",
            resize_filter="pillow",
            strides_first=strides_first,
            cascade_averages="probabilities",
            detection_min_side=0.0,
            drops_empty_detections=True,
            mask_pasting="sampled",
            **anchor_rules | rpn_rules | head_rules,
        ),
        classes=classes,
        depth=depth,
        has_masks=has_masks,
        is_bgr=is_bgr,
        sizes_outermost=True,
    )


def _backbone(model: Section) -> tuple[int, bool]:
    backbone, resnet, fpn = map(model.section, ("BACKBONE", "RESNETS", "FPN"))
    backbone.allow("NAME", "build_resnet_fpn_backbone", default="build_resnet_backbone")
    backbone.ignore("FREEZE_AT")
    resnet.allow("DEFORM_ON_PER_STAGE", (False,) * 4)
    resnet.allow("OUT_FEATURES", _STAGES, default=["res4"])
    resnet.allow("NORM", *_BATCH_NORMS)
    resnet.allow("RES5_DILATION", 1)
    resnet.allow("STEM_OUT_CHANNELS", 64)
    resnet.allow("RES2_OUT_CHANNELS", 256, 64)
    resnet.ignore("NUM_GROUPS WIDTH_PER_GROUP DEFORM_MODULATED DEFORM_NUM_GROUPS")
    fpn.allow("IN_FEATURES", _STAGES, default=[])
    fpn.allow("FUSE_TYPE", "sum")
    fpn.allow("NORM", "", *_BATCH_NORMS)
    fpn.ignore("OUT_CHANNELS")
    return resnet.allow("DEPTH", 50, 18, 34, 101, 152), resnet.get("STRIDE_IN_1X1", bool, True)


def _input(section: Section, model: Section) -> tuple[dict[str, Any], bool]:
    short = section.get("MIN_SIZE_TEST", CountOrZero, 800)
    mean = model.get("PIXEL_MEAN", Numbers, (103.53, 116.28, 123.675))
    std = model.get("PIXEL_STD", Positives, (1.0, 1.0, 1.0))
    settings = {
        "min_size": short or None,
        "resize": bool(short),
        "max_size": section.get("MAX_SIZE_TEST", Count, 1333),
        "image_mean": tuple(value / 255 for value in mean),
        "image_std": tuple(value / 255 for value in std),
    }
    is_bgr = section.allow("FORMAT", "BGR", "RGB", "L") == "BGR"
    section.ignore(
        "CROP MASK_FORMAT RANDOM_FLIP MAX_SIZE_TRAIN MIN_SIZE_TRAIN MIN_SIZE_TRAIN_SAMPLING"
    )
    section.refuse_the_rest()
    return settings, is_bgr


def _anchors(section: Section) -> tuple[dict[str, Any], dict[str, Any]]:
    section.allow("NAME", "DefaultAnchorGenerator")
    section.ignore("ANGLES")
    sizes = _groups(section, "SIZES", (32, 64, 128, 256, 512))
    ratios = _groups(section, "ASPECT_RATIOS", (0.5, 1.0, 2.0))
    if len(set(ratios)) > 1:
        section.refuse("ASPECT_RATIOS", "they must be the same on every level")
    rules = {
        "rounds_anchors": False,
        "anchor_strides": (4, 8, 16, 32, 64),
        "anchor_offset": section.get("OFFSET", Fraction, 0.0),
    }
    return {"anchor_sizes": sizes, "aspect_ratios": ratios[0]}, rules


def _groups(section: Section, key: str, default: tuple[float, ...]) -> Any:
    """One for each level. One alone, in a list or not, is for them all."""
    value = section.get(key, Any, default)
    is_flat = isinstance(value, list | tuple) and not any(
        isinstance(x, list | tuple) for x in value
    )
    groups = (section.get(key, Positives, default),) if is_flat else section.get(key, _Groups)
    return groups * len(_LEVELS) if len(groups) == 1 else groups


def _rpn(model: Section) -> tuple[dict[str, Any], dict[str, Any]]:
    generator, rpn = model.section("PROPOSAL_GENERATOR"), model.section("RPN")
    generator.allow("NAME", "RPN")
    rpn.allow("HEAD_NAME", "StandardRPNHead")
    rpn.allow("IN_FEATURES", _LEVELS, default=["res4"])
    rpn.ignore("BATCH_SIZE_PER_IMAGE BBOX_REG_LOSS_TYPE BBOX_REG_LOSS_WEIGHT BOUNDARY_THRESH")
    rpn.ignore("CONV_DIMS IOU_LABELS IOU_THRESHOLDS LOSS_WEIGHT POSITIVE_FRACTION SMOOTH_L1_BETA")
    rpn.ignore("PRE_NMS_TOPK_TRAIN POST_NMS_TOPK_TRAIN")
    settings = {
        "level_proposals": rpn.get("PRE_NMS_TOPK_TEST", Count, 6000),
        "proposals": rpn.get("POST_NMS_TOPK_TEST", Count, 1000),
        "rpn_nms_threshold": rpn.get("NMS_THRESH", Fraction, 0.7),
    }
    return settings, {
        "rpn_min_side": more_than(generator.get("MIN_SIZE", Length, 0)),
        "rpn_coder": BoxCoder(rpn.get("BBOX_REG_WEIGHTS", Four, (1.0, 1.0, 1.0, 1.0))),
    }


def _heads(model: Section, has_masks: bool) -> tuple[dict[str, Any], dict[str, Any], int]:
    """The settings, the conventions and the number of classes."""
    heads, box, cascade = map(model.section, ("ROI_HEADS", "ROI_BOX_HEAD", "ROI_BOX_CASCADE_HEAD"))
    kind = heads.allow("NAME", "StandardROIHeads", "CascadeROIHeads", default="Res5ROIHeads")
    heads.allow("IN_FEATURES", _LEVELS[:-1], default=["res4"])
    heads.ignore(
        "BATCH_SIZE_PER_IMAGE IOU_LABELS IOU_THRESHOLDS POSITIVE_FRACTION PROPOSAL_APPEND_GT"
    )
    box.allow("NAME", "FastRCNNConvFCHead", default="")
    box.allow("NORM", "", *_BATCH_NORMS)
    box.allow("USE_SIGMOID_CE", False)
    box.ignore("BBOX_REG_LOSS_TYPE BBOX_REG_LOSS_WEIGHT SMOOTH_L1_BETA TRAIN_ON_PRED_BOXES")
    box.ignore("CLS_AGNOSTIC_BBOX_REG CONV_DIM FC_DIM NUM_CONV NUM_FC POOLER_RESOLUTION")
    box.ignore("USE_FED_LOSS FED_LOSS_FREQ_WEIGHT_POWER FED_LOSS_NUM_CLASSES")
    cascade.ignore("IOUS")
    weights = {
        "StandardROIHeads": (box.get("BBOX_REG_WEIGHTS", Four, _HEAD_WEIGHTS),),
        "CascadeROIHeads": cascade.get("BBOX_REG_WEIGHTS", _Stages, _CASCADE_WEIGHTS),
    }
    pooler = box.allow("POOLER_TYPE", "ROIAlignV2", "ROIAlign")
    settings = {
        "sampling_ratio": box.get("POOLER_SAMPLING_RATIO", SamplingRatio, 0),
        "score_threshold": heads.get("SCORE_THRESH_TEST", Fraction, 0.05),
        "nms_threshold": heads.get("NMS_THRESH_TEST", Fraction, 0.5),
    }
    if has_masks:
        mask = model.section("ROI_MASK_HEAD")
        mask.allow("NAME", "MaskRCNNConvUpsampleHead")
        mask.allow("NORM", "", *_BATCH_NORMS)
        mask.allow("POOLER_TYPE", pooler, default="ROIAlignV2")
        mask.allow("POOLER_SAMPLING_RATIO", settings["sampling_ratio"], default=0)
        mask.ignore("CLS_AGNOSTIC_MASK CONV_DIM NUM_CONV")
        settings["mask_pool_size"] = mask.get("POOLER_RESOLUTION", PoolSide, 14)
    rules = {
        "aligned_pooling": pooler == "ROIAlignV2",
        "box_coders": tuple(map(BoxCoder, weights[kind])),
    }
    return settings, rules, heads.get("NUM_CLASSES", Count, 80)
