"""`frcnn export`."""

from pathlib import Path
from typing import Any

import click

from frcnn.cli import options
from frcnn.core.files import StrPath
from frcnn.core.outputs import check_outputs
from frcnn.core.spec import MAX_NMS_BOUNDS


@click.command("export")
@click.argument("source")
@options.output("The ONNX file to write.")
@options.precision
@options.target
@options.image_size
@click.option("--standalone", is_flag=True, help="Pixels in and boxes out, for use without Python.")
@click.option(
    "--nms-bounds",
    type=click.IntRange(1, MAX_NMS_BOUNDS),
    default=1,
    metavar="N",
    help="Give NMS on a GPU N times the rounds and candidates.",
)
@click.option("--calibration", type=options.PATH, multiple=True, help="Typical images, for int8.")
@click.option("--check", type=options.PATH, multiple=True, help="Also compare detections on these.")
@options.force
@options.source
def command(
    source: str,
    output: Path,
    precision: Any,
    target: Any,
    image_size: tuple[int, int] | None,
    standalone: bool,
    nms_bounds: int,
    calibration: tuple[Path, ...],
    check: tuple[Path, ...],
    force: bool,
    **source_options: Any,
) -> None:
    """Export a model to ONNX, and check it against PyTorch.

    SOURCE is a checkpoint from torchvision, detectron2 or MMDetection, file.py:function,
    module:function, a torchvision model's name, or demo.
    """
    from frcnn.runtime.model_files import onnx_output

    read: list[StrPath] = [*options.files_of(source, source_options), *calibration, *check]
    check_outputs([onnx_output(output, force)], read)
    loaded = options.open_source(source, source_options)
    from frcnn.export import export_onnx

    click.echo(f"Exporting {source} in {precision}...", err=True)
    export_onnx(
        loaded,
        output,
        precision=precision,
        target=target,
        image_size=image_size,
        standalone=standalone,
        nms_bounds=nms_bounds,
        calibration=calibration or None,
        check=check or None,
        force=force,
    )
    beside = f", and the class names to {output}.names" if standalone else ""
    click.echo(f"Wrote {output} ({output.stat().st_size / 1e6:.1f} MB){beside}.", err=True)
