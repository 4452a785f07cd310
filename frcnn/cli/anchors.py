"""`frcnn anchors`."""

import json
from pathlib import Path
from typing import Any

import click

from frcnn.cli import options
from frcnn.core.errors import FrcnnError, require
from frcnn.core.outputs import Output, check_outputs
from frcnn.core.settings import Settings, as_options
from frcnn.sources.presets import stock_settings


@click.command("anchors")
@options.dataset
@click.option("--model", metavar="SOURCE", help="Whose anchors.  [default: those of frcnn train]")
@click.option("--draw", type=options.PATH, metavar="FILE", help="Draw the anchors on an image.")
@click.option(
    "--image", metavar="NAME", help="Which image to draw.  [default: the first with a box]"
)
@click.option(
    "--at",
    type=(click.FloatRange(-options.LARGEST, options.LARGEST),) * 2,
    metavar="X Y",
    help="Where.  [default: its first box]",
)
@options.as_json
@options.force
@options.source
def command(
    dataset: Path,
    split: str | None,
    model: str | None,
    draw: Path | None,
    image: str | None,
    at: tuple[float, float] | None,
    as_json: bool,
    force: bool,
    **source_options: Any,
) -> None:
    """Show how well anchors cover the labelled boxes, and suggest better ones."""
    require("torchvision", "train")
    from frcnn.media.drawing import PICTURE, save_picture
    from frcnn.training import coverage

    data = options.open_dataset(dataset, split, source_options)
    if draw:
        check_outputs([Output(draw, PICTURE, force)], data.files())
        if draw.suffix.lower() not in (".png", ".jpg", ".jpeg"):
            raise FrcnnError(f"The picture's name must end in .png or .jpg, got {draw}.")
    if model:
        grid = coverage.grid_of(options.open_source(model, source_options).model)
    else:
        grid = coverage.default_grid(
            Settings(
                **stock_settings(source_options["arch"]) | options.overrides_from(source_options)
            )
        )
    now = coverage.coverage(data, grid)
    suggestion = coverage.suggest(data, grid)
    then = coverage.coverage(data, grid.with_anchors(**suggestion))
    if as_json:
        click.echo(
            json.dumps({**now, "suggested": {"options": as_options(suggestion), **then}}, indent=2)
        )
    else:
        _print(now, then)
        click.echo(f"Suggested: {as_options(suggestion)}")
    if draw:
        wanted = (s for s in data.samples if image in (s.path.name, s.path.stem, str(s.path)))
        sample = next(wanted if image else (s for s in data.samples if len(s.boxes)), None)
        if sample is None:
            raise FrcnnError(f"The dataset has no image named {image}.")
        save_picture(coverage.draw_anchors(sample, grid, at), Output(draw, PICTURE, force))


def _print(now: dict[str, Any], then: dict[str, Any]) -> None:
    groups = [("all", now, then)]
    for kind, unit in (("by_size", " px"), ("by_class", "")):
        groups += [(f"  {name}{unit}", now[kind][name], then[kind][name]) for name in now[kind]]
    rows = [["", "boxes", "covered", "mean IoU", "if suggested", "mean IoU"]]
    for name, *pair in groups:
        cells = [text for x in pair for text in (f"{x['covered']:.1%}", f"{x['mean_iou']:.2f}")]
        rows.append([name, str(pair[0]["boxes"]), *cells])
    options.table(rows)
    click.echo("Covered means an IoU of 0.5 with some anchor. Sizes are at the model's input.")
