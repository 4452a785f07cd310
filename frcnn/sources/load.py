"""Turns a SOURCE from the command line into our model and its reference."""

import contextlib
import logging
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torchvision
from torch import nn

from frcnn.core.errors import FrcnnError, first_line
from frcnn.core.settings import Overrides, as_options
from frcnn.core.urls import shown
from frcnn.datasets import scenes
from frcnn.runtime.model_files import is_model_file
from frcnn.sources.checkpoints import Checkpoint, is_background
from frcnn.sources.demo import demo
from frcnn.sources.functions import call_function
from frcnn.sources.presets import STOCK, stock_settings
from frcnn.sources.reading import read_checkpoint
from frcnn.sources.rebuild import rebuild
from frcnn.sources.source import Source, from_model, from_torchvision

log = logging.getLogger(__name__)


def load_source(
    source: str,
    overrides: Overrides | None = None,
    *,
    arch: str | None = None,
    class_names: Sequence[str] | None = None,
    weights_key: str | None = None,
    config: Path | None = None,
    boxes_only: bool = False,
) -> Source:
    """Load "demo", a torchvision model's name, a checkpoint, `file.py:function` or
    `module:function`. `overrides` come before the settings of `arch`, and those before its own."""
    given = overrides or {}
    overrides = stock_settings(arch) | given
    if is_model_file(source):
        raise FrcnnError(f"{source} is already exported, and this needs the PyTorch model.")
    is_checkpoint = os.path.isfile(source) and not source.endswith(".py")
    if config and not is_checkpoint:
        raise FrcnnError(f"--config goes with a checkpoint file, and {shown(source)} is none.")
    own_names: Sequence[str] | None = None
    if source == "demo":
        theirs, own_names = demo(), scenes.CLASS_NAMES
    elif source in STOCK:
        theirs, own_names = _download(source)
    elif is_checkpoint:
        checkpoint = read_checkpoint(
            Path(source), weights_key, config=config, boxes_only=boxes_only
        )
        names = _without_background(class_names or checkpoint.class_names)
        return _from_checkpoint(Path(source), replace(checkpoint, class_names=names), arch, given)
    elif function := re.fullmatch(r"(.+):([^\W\d]\w*)", source):
        theirs = call_function(*function.groups())
    else:
        raise FrcnnError(
            f"Cannot find {shown(source)}: expected a checkpoint file, file.py:function, "
            f"module:function, demo, or one of {', '.join(STOCK)}."
        )
    names = _without_background(class_names or own_names)
    return from_torchvision(theirs, names, overrides, boxes_only=boxes_only)


def _from_checkpoint(
    path: Path, checkpoint: Checkpoint, arch: str | None, given: Overrides
) -> Source:
    if arch and checkpoint.framework:
        raise FrcnnError(f"--arch is for torchvision, and {path} is from {checkpoint.framework}.")
    is_complete = bool(checkpoint.is_ours or checkpoint.framework)
    # --arch is a guess at a stranger's settings, so what is known of those comes before it.
    known = {} if checkpoint.is_ours else checkpoint.settings
    resize = {"resize": True} if "min_size" in given else {}
    overrides = stock_settings(arch) | known | resize | given
    model = rebuild(path, checkpoint, overrides)
    used = vars(model.design.settings)
    if is_complete:
        log.info("Settings: %s", as_options(used))
    else:
        log.info("Settings: %s", as_options({k: v for k, v in used.items() if k in overrides}))
        log.info("Assumed: %s", as_options({k: v for k, v in used.items() if k not in overrides}))
    return replace(from_model(model), is_guessed=not is_complete)


def _without_background(names: Sequence[str] | None) -> tuple[str, ...] | None:
    if names and is_background(names[0]):
        names = names[1:]
    return tuple(names) if names else None


def _download(name: str) -> tuple[nn.Module, Sequence[str]]:
    weights = torchvision.models.get_model_weights(name)["DEFAULT"]
    try:
        with contextlib.redirect_stdout(sys.stderr):
            model = torchvision.models.get_model(name, weights=weights)
    except (OSError, RuntimeError) as error:
        raise FrcnnError(
            f"Cannot download {weights.url} ({first_line(error)}): fetch it another way, and give "
            f"the file with --arch {name}."
        ) from error
    return model, weights.meta["categories"]
