"""The `frcnn` command. Commands import what they need when they run, so `--help` is instant."""

import errno
import importlib
import io
import logging
import os
import re
import shlex
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import click
from tqdm import tqdm

from frcnn.core.errors import FrcnnError, NeedsOptions
from frcnn.core.urls import looks_like_url, public_name
from frcnn.core.version import __version__


class _Group(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta["words"] = list(args)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        words = ctx.meta["words"]
        try:
            with _stopping_cleanly():
                return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click leaves quietly.
        except click.ClickException as error:
            error.message = _without_secrets(error.message, words)  # type: ignore[misc]
            raise
        except (FrcnnError, OSError) as error:
            if os.environ.get("FRCNN_DEBUG"):
                raise
            raise click.ClickException(_without_secrets(_explain(error, words), words)) from error
        except MemoryError as error:
            raise click.ClickException("There is not enough memory.") from error


def _explain(error: Exception, words: list[str]) -> str:
    if isinstance(error, NeedsOptions):
        return error.explain(shlex.join(["frcnn", *words]))
    is_closed = isinstance(error, OSError) and error.errno == errno.EBADF
    return "Cannot print the results: stdout is closed." if is_closed else str(error)


def _without_secrets(message: str, words: list[str]) -> str:
    """For a URL that was given where none belongs, such as in a path's place."""
    for url in filter(looks_like_url, (re.sub(r"^--[\w-]+=", "", word) for word in words)):
        for spelling in (url, str(Path(url)), repr(url)[1:-1]):
            message = message.replace(spelling, public_name(url))
    return message


@contextmanager
def _stopping_cleanly() -> Iterator[None]:
    """SIGTERM and SIGHUP close files as Ctrl-C does."""
    with ExitStack() as handlers:
        for name in ("SIGTERM", "SIGHUP"):
            number = getattr(signal, name, None)
            is_default = number and signal.getsignal(number) == signal.SIG_DFL
            if number and is_default and threading.current_thread() is threading.main_thread():
                signal.signal(number, lambda number, _: sys.exit(128 + number))
                handlers.callback(signal.signal, number, signal.SIG_DFL)
        yield


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(record.getMessage(), file=sys.stderr)


@click.group(cls=_Group, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="frcnn")
def main() -> None:
    """Export a PyTorch Faster R-CNN, build a TensorRT engine, and get the same detections."""
    if sys.stdout is None:
        # Writing to this fails, and no file of ours can now be opened in the place of stdout.
        closed = io.FileIO(os.open(os.devnull, os.O_RDONLY), "w")
        sys.stdout = io.TextIOWrapper(closed, write_through=True)
    log = logging.getLogger("frcnn")
    log.handlers, log.propagate = [_Stderr()], False
    log.setLevel(logging.DEBUG if os.environ.get("FRCNN_DEBUG") else logging.INFO)
    warnings.filterwarnings("ignore", module="PIL")


_COMMANDS = (
    "export build predict verify benchmark eval slim tune train anchors triton deepstream info"
)
for _name in _COMMANDS.split():
    main.add_command(importlib.import_module(f"frcnn.cli.{_name}").command)
