"""The `frcnn` command. Commands import what they need when they run, so `--help` is instant."""

import importlib
import logging
import os
import sys
import warnings
from typing import Any

import click
from tqdm import tqdm

from frcnn.core.errors import FrcnnError
from frcnn.core.version import __version__


class _Group(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click leaves quietly.
        except (FrcnnError, OSError) as error:
            if os.environ.get("FRCNN_DEBUG"):
                raise
            raise click.ClickException(str(error)) from error
        except MemoryError as error:
            raise click.ClickException("There is not enough memory.") from error


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(record.getMessage(), file=sys.stderr)


@click.group(cls=_Group, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="frcnn")
def main() -> None:
    """Export a PyTorch Faster R-CNN, build a TensorRT engine, and get the same detections."""
    log = logging.getLogger("frcnn")
    log.handlers, log.propagate = [_Stderr()], False
    log.setLevel(logging.DEBUG if os.environ.get("FRCNN_DEBUG") else logging.INFO)
    warnings.filterwarnings("ignore", module="PIL")


for _name in "export build predict verify benchmark eval tune train anchors triton info".split():
    main.add_command(importlib.import_module(f"frcnn.cli.{_name}").command)
