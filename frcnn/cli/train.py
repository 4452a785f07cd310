"""`frcnn train`."""

import logging
import os
from pathlib import Path
from typing import Any

import click

from frcnn.cli import options
from frcnn.core.errors import require
from frcnn.sources.presets import BACKBONES, DEFAULT_BACKBONE, stock_settings
from frcnn.training.recipe import Recipe


@click.command("train")
@options.dataset
@options.output("The checkpoint to write, ending in .safetensors.")
@click.option(
    "--val", metavar="SPLIT|DATASET", help="What to validate on.  [default: see the manual]"
)
@click.option("--val-images", type=options.PATH, help="Where that dataset's images are.")
@click.option(
    "--backbone",
    type=click.Choice(list(BACKBONES)),
    help=f"Pretrained on ImageNet.  [default: {DEFAULT_BACKBONE}]",
)
@click.option("--backbone-weights", metavar="FILE|REPOSITORY", help="Other weights for it.")
@click.option("--init", metavar="SOURCE", help="Start from this model, with a new predictor.")
@click.option("--epochs", type=options.COUNT, default=Recipe.epochs, show_default=True)
@click.option(
    "--batch-size",
    type=options.COUNT,
    default=Recipe.batch_size,
    show_default=True,
    help="For each process.",
)
@click.option(
    "--learning-rate",
    type=options.POSITIVE,
    default=Recipe.learning_rate,
    show_default=True,
    help="AdamW's peak.",
)
@click.option("--flip/--no-flip", default=True, help="Mirror half of the images.")
@options.seed
@click.option("--resume", is_flag=True, help="Carry on from where this command stopped.")
@options.force
@options.device
@options.source
def command(
    dataset: Path,
    split: str | None,
    output: Path,
    val: str | None,
    val_images: Path | None,
    backbone: str | None,
    backbone_weights: str | None,
    init: str | None,
    resume: bool,
    force: bool,
    device: str,
    **settings: Any,
) -> None:
    """Train a model on a VOC, COCO or YOLO dataset. It runs under torchrun too.

    It learns boxes only: no masks or keypoints.
    """
    if init and (backbone or backbone_weights):
        raise click.UsageError("--init brings its own backbone.")
    for module in ("torchvision", "matplotlib"):
        require(module, "train")
    from frcnn.training.loop import train
    from frcnn.training.start import choose_splits, class_names_of, start_model
    from frcnn.training.state import RunFiles

    leads = os.environ.get("RANK", "0") == "0"
    if not leads:
        logging.getLogger("frcnn").setLevel(logging.ERROR)
    recipe = Recipe(**{name: settings.pop(name) for name in vars(Recipe())})
    files = RunFiles(output, resume=resume, force=force)
    files.check(filter(None, [init, backbone_weights]))
    reading = options.reading_from(settings)
    training, validation = choose_splits(dataset, split, val, reading, recipe.seed, val_images)
    names = options.class_names(settings["classes"])
    training = training.for_classes(names or class_names_of(training, validation))
    model = start_model(
        training.class_names,
        backbone=backbone or DEFAULT_BACKBONE,
        backbone_weights=backbone_weights,
        overrides=stock_settings(settings["arch"]) | options.overrides_from(settings),
        init=options.open_source(init, settings | {"classes": None}).model if init else None,
        seed=recipe.seed,
    )
    if leads:
        click.echo(
            f"Training on {len(training)} images of {', '.join(training.class_names)}.", err=True
        )
    train(model, training, files, validation=validation, recipe=recipe, device=device)
    if leads:
        click.echo(f"Wrote {output}, and its curves in {output.with_suffix('.png')}.", err=True)
