"""Turns a SOURCE from the command line into our model and its reference."""

import contextlib
import importlib
import logging
import re
import runpy
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torchvision
from torch import nn

from frcnn.core.errors import FrcnnError, first_line
from frcnn.core.settings import Overrides, as_options
from frcnn.datasets import scenes
from frcnn.runtime.model_files import is_model_file
from frcnn.sources.checkpoints import is_background, read_checkpoint
from frcnn.sources.demo import demo
from frcnn.sources.presets import STOCK
from frcnn.sources.rebuild import rebuild
from frcnn.sources.source import Source, from_model, from_torchvision

log = logging.getLogger(__name__)


def load_source(
    source: str,
    overrides: Overrides | None = None,
    *,
    class_names: Sequence[str] | None = None,
    weights_key: str | None = None,
) -> Source:
    """Load "demo", a torchvision model's name, a checkpoint, `file.py:function` or
    `module:function`. `overrides` take the place of its own settings."""
    overrides = overrides or {}
    if is_model_file(source):
        raise FrcnnError(f"{source} is already exported, and this needs the PyTorch model.")
    own_names: Sequence[str] | None = None
    if source == "demo":
        theirs, own_names = demo(), scenes.CLASS_NAMES
    elif source in STOCK:
        theirs, own_names = _download(source)
    elif Path(source).is_file() and not source.endswith(".py"):
        checkpoint = read_checkpoint(Path(source), weights_key)
        names = _without_background(class_names or checkpoint.class_names)
        model = rebuild(Path(source), replace(checkpoint, class_names=names), overrides)
        log.info("Settings: %s", as_options(vars(model.design.settings)))
        return from_model(model)
    elif function := re.fullmatch(r"(.+):([^\W\d]\w*)", source):
        theirs = _call(*function.groups())
    else:
        raise FrcnnError(
            f"Cannot find {source}: expected a checkpoint file, file.py:function, module:function, "
            f"demo, or one of {', '.join(STOCK)}."
        )
    return from_torchvision(theirs, _without_background(class_names or own_names), overrides)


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


def _call(where: str, function: str) -> nn.Module:
    is_file = where.endswith(".py")
    if is_file and not Path(where).is_file():
        raise FrcnnError(f"{where} does not exist.")
    # As `python file.py` and `python -m module` would have it, so that its own imports work.
    folders = [str(Path(where).resolve().parent)] * is_file + [str(Path.cwd())]
    sys.path[:0] = [folder for folder in folders if folder not in sys.path]
    try:
        with contextlib.redirect_stdout(sys.stderr):  # Our stdout is for data.
            names = runpy.run_path(where) if is_file else vars(importlib.import_module(where))
            if not callable(names.get(function)):
                raise FrcnnError(f"{where} has no function named {function}.")
            model: nn.Module = names[function]()
            return model
    except FrcnnError:
        raise
    except (Exception, SystemExit) as error:
        raise FrcnnError(
            f"{where}:{function} raised {type(error).__name__}: {first_line(error)}."
        ) from error
