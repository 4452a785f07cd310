"""`frcnn build`."""

from pathlib import Path
from typing import Any

import click

from frcnn.cli import options


@click.command("build")
@click.argument("model", type=options.PATH)
@options.output("The engine to write. Its description goes beside it, in a .json file.")
@click.option("--max-batch", type=int, default=1, show_default=True, help="The largest batch.")
@options.image_size
@click.option(
    "--max-image-side", type=options.COUNT, help="For a standalone model.  [default: 4096]"
)
@click.option("--workspace", type=options.COUNT, metavar="MIB", help="Limit scratch memory.")
@options.device
@options.force
def command(model: Path, output: Path, **settings: Any) -> None:
    """Build a TensorRT engine. Run it on the machine that will use the engine."""
    from frcnn.export import build_engine

    info = build_engine(model, output, progress=True, **settings)
    size = output.stat().st_size / 1e6
    click.echo(f"Wrote {output} ({size:.1f} MB) with {info.library} {info.version}.", err=True)
