"""Calls the user's function as `python -c "import model; model.build()"` would."""

import contextlib
import importlib.machinery
import importlib.util
import os
import sys
import types
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from torch import nn

from frcnn.core.errors import FrcnnError, first_line
from frcnn.core.urls import shown


def call_function(where: str, function: str) -> nn.Module:
    """`where` is a .py file or a module's name."""
    is_file = where.endswith(".py")
    if is_file and not os.path.isfile(where):
        raise FrcnnError(f"{shown(where)} does not exist.")
    folders = [str(Path(where).resolve().parent)] * is_file + [str(Path.cwd())]
    sys.path[:0] = [folder for folder in folders if folder not in sys.path]
    try:
        with _as_in_its_own_process():
            module = (
                _import_file(Path(where).resolve()) if is_file else importlib.import_module(where)
            )
            if not callable(getattr(module, function, None)):
                raise FrcnnError(f"{where} has no function named {function}.")
            model: nn.Module = getattr(module, function)()
            return model
    except FrcnnError:
        raise
    except (Exception, SystemExit) as error:
        raise FrcnnError(
            f"{where}:{function} raised {type(error).__name__}: {first_line(error)}."
        ) from error


def _import_file(path: Path) -> types.ModuleType:
    """Under its own name, as pickles and dataclasses expect, unless a library has that name."""
    holder = getattr(sys.modules.get(path.stem), "__spec__", None)
    is_taken = holder and not isinstance(holder.loader, _UsersFile)
    name = f"{path.stem}_of_the_user" if is_taken else path.stem
    spec = importlib.util.spec_from_file_location(name, path, loader=_UsersFile(name, str(path)))
    assert spec and spec.loader  # noqa: PT018
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class _UsersFile(importlib.machinery.SourceFileLoader):
    """Marks the modules that were loaded here, which a later one may replace."""


@contextmanager
def _as_in_its_own_process() -> Iterator[None]:
    """A script sees none of our arguments, and what it changes in the process is put back."""
    with ExitStack() as undo:
        undo.callback(setattr, sys, "argv", sys.argv)
        undo.callback(os.chdir, os.getcwd())
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        undo.callback(torch.set_default_device, None)
        undo.enter_context(torch.enable_grad())
        undo.enter_context(_stdout_to_stderr())
        sys.argv = ["-c"]
        yield


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Our stdout is for data. This covers the programs that the script starts, too."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)
