"""`frcnn triton`."""

import shlex
from pathlib import Path
from typing import Any

import click

from frcnn.cli import options


@click.command("triton")
@click.argument("model", type=options.PATH)
@options.output("The model repository to write or add to.")
@click.option("--name", default="frcnn", show_default=True, help="The model's name in Triton.")
@options.device
@click.option(
    "--instances", type=options.COUNT, default=2, show_default=True, help="On each device."
)
@click.option("--max-batch", type=int, default=8, show_default=True, help="For dynamic batching.")
@options.conf
@options.force
def command(model: Path, output: Path, **settings: Any) -> None:
    """Write a Triton repository that takes encoded images and returns detections."""
    from frcnn.export.triton import write_repository

    folder = write_repository(model, output, **settings)
    # Left alone, it would listen on every interface.
    loopback = [f"--{port}-address=127.0.0.1" for port in ("http", "grpc", "metrics")]
    serve = shlex.join(["tritonserver", "--model-repository", str(output), *loopback])
    click.echo(f"Wrote {folder}. With frcnn installed in Triton's Python, run: {serve}", err=True)
