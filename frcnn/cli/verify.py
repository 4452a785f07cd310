"""`frcnn verify`."""

from pathlib import Path
from typing import Any

import click

from frcnn.cli import options


@click.command("verify")
@click.argument("source")
@click.argument("model", type=options.PATH)
@click.argument("images", type=options.PATH, nargs=-1, required=True)
@options.device
@click.option(
    "--draw", type=options.PATH, metavar="DIR", help="Draw the worst: SOURCE left, MODEL right."
)
@click.option("--worst", type=options.COUNT, default=5, show_default=True, help="Images to show.")
@options.source
def command(
    source: str,
    model: Path,
    images: tuple[Path, ...],
    device: str,
    draw: Path | None,
    worst: int,
    **source_options: Any,
) -> None:
    """Compare a model's detections with PyTorch's, and exit with 1 unless they match.

    SOURCE is what was exported, or an ONNX file to compare with, which needs no PyTorch.
    """
    from frcnn.core.files import atomic_path
    from frcnn.evaluation.agreement import RULES, Predictor, draw_comparison, measure_agreement
    from frcnn.evaluation.gpu_rounding import detector_rounding_as_gpu
    from frcnn.jobs.tasks import picture_paths
    from frcnn.media.inputs import find_images
    from frcnn.runtime.model_files import is_engine, is_model_file, read_model

    files = find_images(images, skip=draw)
    pictures = (
        dict(zip(files, picture_paths(list(map(str, files)), draw), strict=True)) if draw else {}
    )
    with detector_rounding_as_gpu(read_model(model), device) as candidate:
        precisions = {candidate.spec.precision}
        reference: Predictor
        if is_model_file(source):
            options.refuse_source_options(source, source_options)
            reference = other = detector_rounding_as_gpu(
                read_model(source), device if is_engine(source) else "cpu"
            )
            precisions.add(other.spec.precision)
        else:
            reference = options.open_source(source, source_options).reference
        lowest = max(precisions, key=list(RULES).index)
        agreement = measure_agreement(
            reference, candidate, options.progress(files), lowest, keep=worst
        )
    click.echo(f"{agreement.summary()}, by the {lowest} rule, on {candidate.backend.name}.")
    for line in agreement.details():
        click.echo(line)
    if draw:
        for image, comparison in agreement.worst:
            with atomic_path(pictures[image]) as scratch:
                draw_comparison(image, comparison).save(scratch, quality=90)
        click.echo(f"The pictures are in {draw}.", err=True)
    if not agreement.holds:
        raise SystemExit(1)
