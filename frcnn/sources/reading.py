"""Finds a model's weights, and whatever else is known of it, in a checkpoint file."""

import dataclasses
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from frcnn.core.errors import FrcnnError
from frcnn.core.files import read_bytes
from frcnn.core.records import load_record
from frcnn.core.settings import Overrides
from frcnn.sources.checkpoints import (
    HEADER_KEY,
    PREDICTOR,
    Checkpoint,
    Configuration,
    Weights,
    is_background,
    own_checkpoint,
    read_safetensors,
    under_todays_names,
)
from frcnn.sources.unpickle import load_inert

_NAME_KEYS = ("classes", "class_names", "names", "categories")
log = logging.getLogger(__name__)


def read_checkpoint(
    path: Path, key: str | None = None, *, config: Path | None = None, boxes_only: bool = False
) -> Checkpoint:
    """`key` chooses among a file's sets of weights. `config` is another framework's."""
    # Imported here, so that a model given as code needs no library for reading configs.
    from frcnn.sources.frameworks import read_other_framework

    if read_bytes(path, 9)[8:] == b"{":  # A safetensors header follows its eight-byte length.
        content, metadata = read_safetensors(path)
    else:
        content, metadata = load_inert(path), {}
    checkpoint = read_other_framework(path, content, config, key, boxes_only=boxes_only)
    if checkpoint is None:
        checkpoint = _with_torchvisions_names(path, content, metadata, key, boxes_only)
        if config:
            raise FrcnnError(
                f"--config is for detectron2 and MMDetection, and {path} is from neither."
            )
    if broken := [name for name, x in checkpoint.weights.items() if not x.isfinite().all()]:
        raise FrcnnError(f"{path} has NaN or infinity in {broken[0]}: its training diverged.")
    return checkpoint


def _with_torchvisions_names(
    path: Path, content: Any, metadata: dict[str, str], key: str | None, boxes_only: bool
) -> Checkpoint:
    dicts = list(_dicts(content, "", set()))
    stored = _choose(path, dicts, key)
    weights = under_todays_names(stored)
    weights = _without_maps(weights) if boxes_only else weights
    if HEADER_KEY in metadata:
        own = load_record(Configuration, metadata[HEADER_KEY], f"The header of {path}")
        if boxes_only and own.original_shapes:
            own = dataclasses.replace(own, original_shapes=_without_maps(own.original_shapes))
        return own_checkpoint(weights, own)
    counts = (name.startswith("backbone.") and name.endswith("_tracked") for name in stored)
    names = _class_names(dicts, len(weights[PREDICTOR]))
    return Checkpoint(weights, names, *_habits(dicts), norms_were_frozen=not any(counts))


def _dicts(value: Any, place: str, seen: set[int]) -> Iterator[tuple[str, dict[Any, Any]]]:
    """Every dict within `value`, with the keys that lead to it."""
    if not isinstance(value, dict | list | tuple) or id(value) in seen or place.count(".") > 8:
        return
    seen.add(id(value))
    if isinstance(value, dict):
        yield place, value
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _dicts(inner, f"{place}{key}.", seen)


def _choose(path: Path, dicts: list[tuple[str, dict[Any, Any]]], key: str | None) -> Weights:
    candidates: dict[str, Weights] = {}
    for place, content in dicts:
        # torch.compile can wrap any part of a model, so its mark turns up inside names too.
        tensors = {
            name.replace("_orig_mod.", ""): tensor
            for name, tensor in content.items()
            if isinstance(name, str) and isinstance(tensor, Tensor)
        }
        for prefix in [
            name.removesuffix(PREDICTOR) for name in tensors if name.endswith(PREDICTOR)
        ]:
            candidates[(place + prefix).rstrip(".") or "."] = {
                name.removeprefix(prefix): tensor
                for name, tensor in tensors.items()
                if name.startswith(
                    tuple(prefix + part for part in ("backbone.", "rpn.", "roi_heads."))
                )
            }
    if not candidates:
        if any("_modules" in content for _, content in dicts):
            raise FrcnnError(
                f"{path} is a whole pickled model, and loading one runs its code. If you trust it, "
                f"save its weights where its classes can be imported:\n"
                f"  model = torch.load({str(path)!r}, map_location='cpu', weights_only=False)\n"
                f"  torch.save(model.state_dict(), 'weights.pth')"
            )
        raise FrcnnError(
            f"{path} holds no torchvision Faster R-CNN: no tensor is named {PREDICTOR}. Nor is it "
            "one from detectron2 or MMDetection."
        )
    if key is not None and key not in candidates:
        raise FrcnnError(f"--weights-key must be one of {', '.join(candidates)}, got {key!r}.")
    key = key or min(candidates, key=lambda name: "ema" in name.lower())
    if len(candidates) > 1:
        others = ", ".join(name for name in candidates if name != key)
        log.info("Taking the weights under '%s'. --weights-key can choose: %s.", key, others)
    return candidates[key]


def _without_maps(tensors: dict[str, Any]) -> dict[str, Any]:
    heads = ("roi_heads.mask_", "roi_heads.keypoint_")
    return {name: value for name, value in tensors.items() if not name.startswith(heads)}


def _class_names(dicts: list[tuple[str, dict[Any, Any]]], outputs: int) -> tuple[str, ...] | None:
    for _, content in dicts:
        for key, value in content.items():
            is_list = str(key).lower() in _NAME_KEYS and isinstance(value, list | tuple)
            if not (is_list and value and all(isinstance(name, str) for name in value)):
                continue
            # As many names as outputs is ambiguous unless one of them says it is the background.
            if len(value) == outputs and is_background(value[0]):
                return tuple(value[1:])
            if len(value) == outputs - 1 and not is_background(value[0]):
                return tuple(value)
    return None


def _habits(dicts: list[tuple[str, dict[Any, Any]]]) -> tuple[Overrides, Overrides]:
    """The settings that the file's writer always changes without saving, and those it often
    does."""
    places = dict(dicts)
    if places.get("hyper_parameters.", {}).get("model") == "faster-rcnn":  # torchgeo
        return {"resize": False, "image_mean": (0,), "image_std": (1,)}, {}
    if "model_state_dict." in places and "CLASSES" in places.get("data.", {}):
        return {}, {"min_size": 640}  # fasterrcnn-pytorch-training-pipeline
    return {}, {}
