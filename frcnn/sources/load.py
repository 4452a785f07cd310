"""Turns a SOURCE from the command line into a torchvision model."""

import contextlib
import importlib
import logging
import re
import runpy
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torchvision

from frcnn.core.errors import FrcnnError, first_line
from frcnn.datasets import scenes
from frcnn.models.settings import STOCK, Settings, apply_settings, read_settings, stock_settings
from frcnn.runtime.model_files import is_model_file
from frcnn.sources.checkpoints import is_background, read_checkpoint
from frcnn.sources.demo import demo
from frcnn.sources.from_torchvision import refuse_custom_logic
from frcnn.sources.rebuild import rebuild

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Source:
    model: Any
    class_names: tuple[str, ...] | None


def load_source(
    source: str,
    settings: Settings | None = None,
    *,
    arch: str | None = None,
    class_names: Sequence[str] | None = None,
    weights_key: str | None = None,
) -> Source:
    """Load "demo", a torchvision model's name, a checkpoint, `file.py:function` or
    `module:function`. `settings` override those of `arch`, which override the source's own."""
    settings = stock_settings(arch) | (settings or Settings())
    names: Sequence[str] | None = None
    function = re.fullmatch(r"(.+):([^\W\d]\w*)", source)
    if is_model_file(source):
        raise FrcnnError(f"{source} is already exported, and this needs the PyTorch model.")
    if source == "demo":
        model, names = demo(), scenes.CLASS_NAMES
    elif source in STOCK:
        model, names = _download(source)
    elif Path(source).is_file() and not source.endswith(".py"):
        checkpoint = read_checkpoint(Path(source), weights_key)
        model, names = rebuild(Path(source), checkpoint, settings), checkpoint.class_names
        used = read_settings(model) | Settings(drop_levels=settings.drop_levels)
        log.info("Settings: %s", used.as_options())
        settings = Settings(drop_levels=settings.drop_levels)
    elif function:
        model = _call(*function.groups())
    else:
        raise FrcnnError(
            f"Cannot find {source}: expected a checkpoint file, file.py:function, module:function, "
            f"demo, or one of {', '.join(STOCK)}."
        )
    refuse_custom_logic(model)
    apply_settings(model, settings)
    names = class_names or names
    if names and is_background(names[0]):
        names = names[1:]
    return Source(model, tuple(names) if names else None)


def _download(name: str) -> tuple[Any, Sequence[str]]:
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


def _call(where: str, function: str) -> Any:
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
            return names[function]()
    except FrcnnError:
        raise
    except (Exception, SystemExit) as error:
        raise FrcnnError(
            f"{where}:{function} raised {type(error).__name__}: {first_line(error)}."
        ) from error
