"""`frcnn deepstream`."""

from pathlib import Path
from typing import Any

import click

from frcnn.cli import options


@click.command("deepstream")
@click.argument("model", type=options.PATH)
@options.output("The folder to write to.")
@options.image_size
@click.option("--batch", type=int, default=1, show_default=True, help="How many cameras.")
@options.conf
@options.force
def command(model: Path, output: Path, **settings: Any) -> None:
    """Write a graph, nvinfer's config and the labels, from an exported ONNX file."""
    from frcnn.export.deepstream import write_deepstream

    build = write_deepstream(model, output, **settings)
    click.echo(f"Wrote {output}. In that folder, on the target GPU, run: {build}", err=True)
