"""What is known of a model from a checkpoint, and the format of our own."""

import dataclasses
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from frcnn.core.errors import FrcnnError, first_line, require
from frcnn.core.files import StrPath
from frcnn.core.outputs import Kind, Output
from frcnn.core.records import dump_record
from frcnn.core.settings import Overrides, Settings
from frcnn.core.spec import Size
from frcnn.models.conventions import Conventions
from frcnn.models.faster_rcnn import FasterRCNN

Weights = dict[str, Tensor]
PREDICTOR = "roi_heads.box_predictor.cls_score.weight"
HEADER_KEY = "frcnn.checkpoint"
_OLD_NAMES: tuple[tuple[str, Any], ...] = (
    (r"(fpn\.(?:inner|layer)_blocks\.\d+)\.(weight|bias)$", r"\1.0.\2"),
    (r"^rpn\.head\.conv\.(weight|bias)$", r"rpn.head.conv.0.0.\1"),
    (r"(?<=mask_head\.)mask_fcn(\d+)", lambda match: f"{int(match[1]) - 1}.0"),
)


@dataclass(frozen=True)
class Configuration:
    """What our own checkpoints hold besides their tensors."""

    settings: Settings
    class_names: tuple[str, ...]
    original_shapes: dict[str, tuple[int, ...]] | None = None
    trained_on: Size | None = None
    conventions: Conventions = field(default=Conventions())

    @property
    def format_needed(self) -> int:
        return 1 if self.conventions == Conventions() else 2

    @classmethod
    def of(cls, model: FasterRCNN) -> "Configuration":
        design = model.design
        return cls(
            design.settings,
            model.spec.class_names,
            design.original_shapes,
            design.trained_on,
            design.conventions,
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
    conventions: Conventions = field(default=Conventions())
    framework: str | None = None
    """If its config gave all the settings."""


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


def own_checkpoint(weights: Weights, own: Configuration) -> Checkpoint:
    settings, shapes = dataclasses.asdict(own.settings), own.original_shapes
    return Checkpoint(
        weights,
        own.class_names,
        settings,
        is_ours=True,
        trained_on=own.trained_on,
        original_shapes=shapes,
        conventions=own.conventions,
    )


def under_todays_names(weights: Weights) -> Weights:
    """In float32, and without the batch norms' counts."""
    renamed = {}
    for name, tensor in weights.items():
        if not name.endswith("num_batches_tracked"):
            for old, new in _OLD_NAMES:
                name = re.sub(old, new, name)
            renamed[name] = tensor.float()
    return renamed


def is_background(name: str) -> bool:
    return name.strip("_ ").lower() in ("background", "bg", "no person")
