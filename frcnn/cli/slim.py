"""`frcnn slim`."""

import json
from pathlib import Path
from typing import Any

import click

from frcnn.cli import options
from frcnn.core.errors import require
from frcnn.core.files import StrPath
from frcnn.core.outputs import locked
from frcnn.shrinking.plan import Plan


@click.command("slim")
@click.argument("source")
@click.argument("inputs", metavar="IMAGES...", type=options.PATH, nargs=-1, required=True)
@options.output("The checkpoint to write, ending in .safetensors.")
@click.option(
    "--factor",
    type=options.POSITIVE,
    default=Plan.factor,
    show_default=True,
    help="How many times fewer multiply-adds.",
)
@click.option(
    "--steps",
    type=click.IntRange(0, options.LARGEST),
    default=Plan.steps,
    show_default=True,
    help="Of distilling. 0 skips it.",
)
@click.option("--val", type=options.PATH, metavar="DATASET", help="Also report AP on this.")
@options.dataset_options
@options.seed
@click.option("--resume", is_flag=True, help="Carry on from where this command stopped.")
@options.force
@options.device
@options.as_json
@options.source
def command(
    source: str,
    inputs: tuple[Path, ...],
    output: Path,
    factor: float,
    steps: int,
    val: Path | None,
    split: str | None,
    seed: int,
    resume: bool,
    force: bool,
    device: str,
    as_json: bool,
    **source_options: Any,
) -> None:
    """Make a model several times smaller, for about the same accuracy, with no labels.

    IMAGES are typical ones: files, folders, or text files of paths.
    """
    require("torchvision", "export")
    from frcnn.datasets import load_dataset
    from frcnn.media.inputs import gather_images
    from frcnn.shrinking.report import describe_agreement, measure_model, plot_slimming
    from frcnn.shrinking.slim import slim
    from frcnn.training.state import RunFiles

    files = RunFiles(output, resume=resume, force=force)
    reading = options.reading_from(source_options, with_shapes=True)
    images, validation = gather_images(inputs), load_dataset(val, split, reading) if val else None
    read: list[StrPath] = [*options.files_of(source, source_options), *inputs]
    files.check([*read, *(validation.files() if validation else ())])
    original = options.open_source(source, source_options).model
    validation = validation and validation.for_classes(original.spec.class_names)
    keep_proposals = any(source_options[name] for name in ("proposals", "level_proposals"))
    plan = Plan(factor=factor, steps=steps, seed=seed, keep_proposals=keep_proposals)
    with locked(files.output):
        result = slim(original, images, files, plan, device)
        before, after = (
            measure_model(x, result.held_out, validation, device) for x in (original, result.model)
        )
        plot_slimming(files.chart, before, after, result.losses)

    rows: dict[str, list[float | None]] = {
        "multiply_adds": [sum(x.multiply_adds.values()) for x in (before, after)],
        "proposals": [before.proposals, after.proposals],
        "ms_in_pytorch": [before.ms, after.ms],
        "AP": [None, None],
        **{name: [ap, after.aps[name]] for name, ap in before.aps.items()},
    }
    notes = [describe_agreement(before, after)]
    if validation and {x.resolve() for x in images} & {
        x.path.resolve() for x in validation.samples
    }:
        notes.append("Some of the --val images were slimmed on, which flatters the AP.")
    if as_json:
        sides = {
            name: dict(zip(("original", "slimmed"), x, strict=True)) for name, x in rows.items()
        }
        click.echo(json.dumps(sides | {"notes": notes}, indent=2))
    else:
        table = [
            ["", "original", "slimmed"],
            [
                "multiply-adds (G)",
                *(f"{sum(x.multiply_adds.values()) / 1e9:.2f}" for x in (before, after)),
            ],
            ["proposals", str(before.proposals), str(after.proposals)],
            ["ms in PyTorch", f"{before.ms:.1f}", f"{after.ms:.1f}"],
        ]
        for name in before.aps:
            cells = (f"{x.aps[name]:.1f}" for x in (before, after))
            table.append([f"{name} on {len(validation or ())} images", *cells])
        options.table(table)
        click.echo("\n".join(notes))
    click.echo(f"Wrote {output}, and a chart in {files.chart.path}.", err=True)
