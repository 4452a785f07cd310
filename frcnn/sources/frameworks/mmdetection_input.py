"""Reads how MMDetection prepares an image: its test pipeline, and its data preprocessor."""

from typing import Any

from frcnn.core.spec import ResizeFilter
from frcnn.sources.frameworks.section import Count, Numbers, Positives, Section

_HARMLESS_STEPS = (
    "LoadAnnotations PackDetInputs ImageToTensor DefaultFormatBundle Collect RandomFlip".split()
)
_LOADERS = ("LoadImageFromFile", "LoadImageFromNDArray", "LoadImageFromWebcam")
_FILTERS: dict[str, ResizeFilter] = {"cv2": "opencv", "pillow": "pillow"}
_Scale = tuple[Count, Count]


def allow_type(section: Section, *allowed: str, default: str | None = None) -> str:
    """With or without the registry's name before it."""
    section.allow("_scope_", "mmdet")
    kind = str(section.get("type", str, default)).removeprefix("mmdet.")
    return kind if kind in allowed else str(section.allow("type", *allowed, default=None))


def read_input(config: Section, model: Section) -> tuple[dict[str, Any], ResizeFilter, bool]:
    """The settings, the kind of resize, and whether the model takes BGR."""
    steps, scale = _test_steps(config)
    kinds = [kind for kind, _ in steps if kind in ("Resize", "Normalize", "Pad")]
    by_kind = dict(steps)
    if model.has("data_preprocessor"):
        wanted, normalise = ["Resize"], _preprocessor(model.section("data_preprocessor"))
    else:
        wanted, normalise = ["Resize", "Normalize", "Pad"], None
    if kinds != wanted:
        config.refuse("test_pipeline", f"its steps must be {', '.join(wanted)}", kinds)
    mean, std, is_rgb = normalise or _normalise_and_pad(by_kind["Normalize"], by_kind["Pad"])

    resize = by_kind["Resize"]
    resize.allow("keep_ratio", True, default=scale is not None)
    resize.allow("interpolation", "bilinear")
    resize.allow("scale_factor", None)
    resize.ignore("clip_object_border bbox_clip_border")
    short, long = sorted(scale or resize.get("scale", _Scale))
    resize_filter = _FILTERS[resize.allow("backend", *_FILTERS)]
    resize.refuse_the_rest()
    settings = {
        "min_size": short,
        "max_size": long,
        "image_mean": tuple(value / 255 for value in mean),
        "image_std": tuple(value / 255 for value in std),
    }
    return settings, resize_filter, not is_rgb


def _test_steps(config: Section) -> tuple[list[tuple[str, Section]], tuple[int, int] | None]:
    """Each with its type, and the scale if version 2's wrapper gives it."""
    if config.has("test_dataloader") or config.has("val_dataloader"):
        loader = "test_dataloader" if config.has("test_dataloader") else "val_dataloader"
        dataset = config.section(loader).section("dataset")
    else:
        dataset = config.section("data").section("test")
    for _ in range(8):  # Wrappers hold the dataset that has the pipeline.
        inner = next((key for key in ("dataset", "datasets") if dataset.has(key)), None)
        dataset = dataset.sections(inner)[0] if inner and not dataset.has("pipeline") else dataset
    steps = (
        dataset.sections("pipeline")
        if dataset.has("pipeline")
        else config.sections("test_pipeline")
    )

    known, scale = (*_LOADERS, "Resize", "Normalize", "Pad", *_HARMLESS_STEPS), None
    typed = []
    for step in steps:
        kind = allow_type(step, *known, "MultiScaleFlipAug")
        if kind == "MultiScaleFlipAug":
            step.allow("flip", False)
            scale = _one_scale(step)
            typed += [(allow_type(x, *known), x) for x in step.sections("transforms")]
        else:
            typed.append((kind, step))
    for kind, step in typed:
        if kind in _LOADERS:
            step.allow("to_float32", False)
            step.allow("color_type", "color")
            step.allow("channel_order", "bgr")
        elif kind == "RandomFlip":
            step.allow("prob", None, 0)
    return typed, scale


def _one_scale(step: Section) -> tuple[int, int]:
    value = step.get("img_scale", Any)
    is_listed = isinstance(value, tuple) and value and isinstance(value[0], tuple)
    if is_listed and len(value) > 1:
        step.refuse("img_scale", "it tests at one scale only")
    scale: tuple[int, int] = (
        step.get("img_scale", tuple[_Scale])[0] if is_listed else step.get("img_scale", _Scale)
    )
    return scale


def _preprocessor(section: Section) -> tuple[Any, Any, bool]:
    allow_type(section, "DetDataPreprocessor", default="DetDataPreprocessor")
    section.allow("pad_size_divisor", 32, default=1)
    section.allow("pad_value", 0)
    section.ignore("pad_mask mask_pad_value pad_seg seg_pad_value boxtype2tensor non_blocking")
    section.ignore("batch_augments")
    swaps = [section.get(key, bool, False) for key in ("bgr_to_rgb", "rgb_to_bgr")]
    mean = section.get("mean", Numbers | None, None) or (0,)
    return mean, section.get("std", Positives | None, None) or (1,), any(swaps)


def _normalise_and_pad(normalise: Section, pad: Section) -> tuple[Any, Any, bool]:
    pad.allow("size_divisor", 32, default=None)
    pad.allow("pad_val", 0)
    pad.allow("size", None)
    pad.allow("pad_to_square", False)
    pad.refuse_the_rest()
    return (
        normalise.get("mean", Numbers),
        normalise.get("std", Positives),
        normalise.get("to_rgb", bool, True),
    )
