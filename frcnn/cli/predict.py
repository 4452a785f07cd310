"""`frcnn predict`."""

from typing import Any

import click

from frcnn.cli import options
from frcnn.core.errors import FrcnnError

_LABEL_FORMATS = ("yolo", "voc")


@click.command("predict")
@click.argument("model", type=options.PATH)
@click.argument("inputs", nargs=-1, required=True)
@click.option(
    "--conf",
    type=options.THRESHOLDS,
    help="Lowest score to report, for all or by class.  [default: the model's; 0.5 for labels]",
)
@click.option("--only", metavar="A,B,C|FILE", help="Report only these classes.")
@click.option("--every", type=options.COUNT, default=1, metavar="N", help="Take every Nth frame.")
@options.tiles
@options.device
@click.option(
    "--format",
    "style",
    type=click.Choice(["jsonl", "coco", "csv", *_LABEL_FORMATS]),
    default="jsonl",
    show_default=True,
)
@click.option(
    "-o",
    "--output",
    type=options.PATH,
    help="Write here in place of stdout. A folder, for yolo and voc.",
)
@click.option(
    "--dataset", type=options.PATH, help="With --format coco: the COCO file whose ids to use."
)
@click.option(
    "--draw", type=options.PATH, metavar="DIR", help="Write pictures with the boxes here."
)
@click.option("--font", metavar="FILE", help="A TrueType font for the labels.")
@click.option(
    "--reconnect",
    type=click.FloatRange(0, options.LARGEST),
    metavar="SECONDS",
    help="How long to try to get a live source back.  [default: 60]",
)
@click.option("--resume", is_flag=True, help="Skip what the output already holds.")
@options.force
@click.option("--ray", is_flag=True, help="Spread the job over a Ray cluster.")
def command(**given: Any) -> None:
    """Detect objects in images, folders, videos, cameras (0, 1, ...) and stream URLs.

    MODEL is an ONNX file or an engine.
    """
    from frcnn.jobs.predicting import Request, run_request

    if given["resume"] and not given["output"]:
        raise click.UsageError("--resume needs -o FILE.")
    if given["dataset"] and given["style"] != "coco":
        raise click.UsageError("--dataset needs --format coco.")
    if given["overlap"] and not given["tile"]:
        raise click.UsageError("--overlap needs --tile.")
    if given["style"] in _LABEL_FORMATS and (not given["output"] or given["output"].is_file()):
        raise click.UsageError(f"--format {given['style']} needs -o DIR, a folder.")
    request = Request(only=options.class_names(given.pop("only")), **given)
    failed, total = run_request(request, options.progress)
    if request.draw:
        click.echo(f"The pictures are in {request.draw}.", err=True)
    if failed:
        raise FrcnnError(f"{failed} of {total} inputs failed.")
