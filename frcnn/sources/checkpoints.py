"""Finds a Faster R-CNN's weights, and whatever else is known of it, in a checkpoint file."""

import dataclasses
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from frcnn.core.errors import FrcnnError, first_line, require
from frcnn.core.files import StrPath, read_bytes
from frcnn.core.outputs import Kind, Output
from frcnn.core.records import dump_record, load_record
from frcnn.core.settings import Overrides, Settings
from frcnn.core.spec import Size
from frcnn.models.faster_rcnn import FasterRCNN
from frcnn.sources.unpickle import load_inert

Weights = dict[str, Tensor]
PREDICTOR = "roi_heads.box_predictor.cls_score.weight"
HEADER_KEY = "frcnn.checkpoint"
_NAME_KEYS = ("classes", "class_names", "names", "categories")
_OLD_NAMES: tuple[tuple[str, Any], ...] = (
    (r"(fpn\.(?:inner|layer)_blocks\.\d+)\.(weight|bias)$", r"\1.0.\2"),
    (r"^rpn\.head\.conv\.(weight|bias)$", r"rpn.head.conv.0.0.\1"),
    (r"(?<=mask_head\.)mask_fcn(\d+)", lambda match: f"{int(match[1]) - 1}.0"),
)
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Configuration:
    """What our own checkpoints hold besides their tensors."""

    settings: Settings
    class_names: tuple[str, ...]
    original_shapes: dict[str, tuple[int, ...]] | None = None
    trained_on: Size | None = None

    @classmethod
    def of(cls, model: FasterRCNN) -> "Configuration":
        design = model.design
        return cls(
            design.settings, model.spec.class_names, design.original_shapes, design.trained_on
        )


@dataclass(frozen=True)
class Checkpoint:
    """`weights` have today's torchvision names.

    `settings` are those that are known: ours hold them all, and some tools always use the same.
    `hint` has those that the file's writer only tends to use.
    """

    weights: Weights
    class_names: tuple[str, ...] | None
    settings: Overrides
    hint: Overrides = field(default_factory=dict)
    is_ours: bool = False
    trained_on: Size | None = None
    original_shapes: dict[str, tuple[int, ...]] | None = None
    norms_were_frozen: bool = True
    """False if they are PyTorch's own batch norms, which count their batches."""


def save_checkpoint(
    output: Output, weights: Weights, configuration: Configuration, **metadata: str
) -> None:
    safetensors = require("safetensors", "export")
    metadata[HEADER_KEY] = dump_record(configuration)
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in weights.items()}
    with output.writing() as scratch:
        scratch.touch()
        mode = scratch.stat().st_mode  # safetensors makes its files private, whatever the umask.
        try:
            require("safetensors.torch", "export").save_file(tensors, scratch, metadata)
        except safetensors.SafetensorError as error:
            raise FrcnnError(f"Cannot write {output.path}: {first_line(error)}.") from error
        scratch.chmod(mode)


def read_metadata(path: Path) -> dict[str, str]:
    """Empty unless it is a safetensors file."""
    safetensors = require("safetensors", "export")
    try:
        with safetensors.safe_open(path, "pt") as file:
            return file.metadata() or {}
    except (safetensors.SafetensorError, OSError):
        return {}


CHECKPOINT = Kind("a checkpoint that frcnn wrote", lambda path: HEADER_KEY in read_metadata(path))


def read_safetensors(path: StrPath) -> tuple[Weights, dict[str, str]]:
    safetensors = require("safetensors", "export")
    try:
        with safetensors.safe_open(path, "pt") as file:
            return {name: file.get_tensor(name) for name in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except (safetensors.SafetensorError, OSError) as error:
        raise FrcnnError(f"{path} is cut short or damaged ({first_line(error)}).") from error


def read_checkpoint(path: Path, key: str | None = None, *, boxes_only: bool = False) -> Checkpoint:
    """`key` chooses between several sets of weights in one file."""
    if read_bytes(path, 9)[8:] == b"{":  # A safetensors header follows its eight-byte length.
        content, metadata = read_safetensors(path)
    else:
        content, metadata = load_inert(path), {}
    dicts = list(_dicts(content, "", set()))
    stored = _choose(path, dicts, key)
    weights = under_todays_names(stored)
    weights = _without_maps(weights) if boxes_only else weights
    if broken := [name for name, tensor in weights.items() if not tensor.isfinite().all()]:
        raise FrcnnError(f"{path} has NaN or infinity in {broken[0]}: its training diverged.")
    if HEADER_KEY in metadata:
        own = load_record(Configuration, metadata[HEADER_KEY], f"The header of {path}")
        if boxes_only and own.original_shapes:
            own = dataclasses.replace(own, original_shapes=_without_maps(own.original_shapes))
        return own_checkpoint(weights, own)
    counts = (name.startswith("backbone.") and name.endswith("_tracked") for name in stored)
    names = _class_names(dicts, len(weights[PREDICTOR]))
    return Checkpoint(weights, names, *_habits(dicts), norms_were_frozen=not any(counts))


def own_checkpoint(weights: Weights, own: Configuration) -> Checkpoint:
    settings, shapes = dataclasses.asdict(own.settings), own.original_shapes
    return Checkpoint(
        weights,
        own.class_names,
        settings,
        is_ours=True,
        trained_on=own.trained_on,
        original_shapes=shapes,
    )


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
            f"{path} holds no torchvision Faster R-CNN: no tensor is named {PREDICTOR}."
        )
    if key is not None and key not in candidates:
        raise FrcnnError(f"--weights-key must be one of {', '.join(candidates)}, got {key!r}.")
    key = key or min(candidates, key=lambda name: "ema" in name.lower())
    if len(candidates) > 1:
        others = ", ".join(name for name in candidates if name != key)
        log.info("Taking the weights under '%s'. --weights-key can choose: %s.", key, others)
    return candidates[key]


def under_todays_names(weights: Weights) -> Weights:
    """In float32, and without the batch norms' counts."""
    renamed = {}
    for name, tensor in weights.items():
        if not name.endswith("num_batches_tracked"):
            for old, new in _OLD_NAMES:
                name = re.sub(old, new, name)
            renamed[name] = tensor.float()
    return renamed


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


def is_background(name: str) -> bool:
    return name.strip("_ ").lower() in ("background", "bg", "no person")


def _habits(dicts: list[tuple[str, dict[Any, Any]]]) -> tuple[Overrides, Overrides]:
    """The settings that the file's writer always changes without saving, and those it often
    does."""
    places = dict(dicts)
    if places.get("hyper_parameters.", {}).get("model") == "faster-rcnn":  # torchgeo
        return {"resize": False, "image_mean": (0,), "image_std": (1,)}, {}
    if "model_state_dict." in places and "CLASSES" in places.get("data.", {}):
        return {}, {"min_size": 640}  # fasterrcnn-pytorch-training-pipeline
    return {}, {}
