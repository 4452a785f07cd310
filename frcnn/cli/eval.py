"""`frcnn eval`."""

import dataclasses
import json
import math
import shlex
from pathlib import Path
from typing import Any

import click

from frcnn.cli import options
from frcnn.core.outputs import check_outputs


@click.command("eval")
@click.argument("model")
@options.dataset
@options.device
@click.option(
    "--max-dets",
    type=options.COUNT,
    default=100,
    show_default=True,
    help="Detections of a class that count in an image.",
)
@options.as_json
@options.plot
@options.force
@options.source
def command(
    model: str,
    dataset: Path,
    split: str | None,
    device: str,
    max_dets: int,
    as_json: bool,
    plot: Path | None,
    force: bool,
    **source_options: Any,
) -> None:
    """Measure COCO AP, and find the confidence threshold with the best F1.

    MODEL is an ONNX file, an engine or a SOURCE. DATASET is a VOC folder or a COCO JSON file.
    """
    from frcnn.evaluation.accuracy import measure_accuracy
    from frcnn.evaluation.class_order import order_that_fits
    from frcnn.evaluation.plots import chart_output, plot_precision_recall

    figure = chart_output(plot, force) if plot else None
    data = options.open_dataset(dataset, split, source_options)
    check_outputs([figure] if figure else [], data.files())
    with options.open_detector(model, device, source_options, round_as_gpu=True) as detector:
        data = data.for_classes(detector.spec.class_names)
        stream = detector.stream([sample.path for sample in data.samples])
        results = list(options.progress(stream, len(data)))
    report, order = measure_accuracy(data, results, max_dets), order_that_fits(data, results)
    if order:
        click.echo(
            f"The model's class names seem to be in the wrong order. Its boxes fit the labels "
            f"with: --classes {shlex.quote(','.join(order))}",
            err=True,
        )
    if report.capped:
        click.echo(
            f"The cap of {max_dets} detections was hit in {report.capped} images, which lowers "
            f"AP: --max-dets raises it.",
            err=True,
        )
    best = report.best
    if as_json:
        more = {
            "per_class": report.per_class,
            "best_f1": best and dataclasses.asdict(best),
            "images": report.images,
            "images_capped": report.capped,
            "class_order_that_fits": order,
            "boxes_dropped": data.dropped,
        }
        click.echo(json.dumps({**report.ap, **more}, indent=2))
    else:
        rows = {**report.ap, **{f"  {name}": ap for name, ap in report.per_class.items()}}
        options.table(
            [["images", str(report.images)]]
            + [[name, "-" if ap is None else f"{ap:.1f}"] for name, ap in rows.items()]
        )
        if best:
            click.echo(
                f"The best F1, {best.f1:.3f}, is at --conf {math.floor(1000 * best.conf) / 1000} "
                f"(precision {best.precision:.3f}, recall {best.recall:.3f})."
            )
    if figure:
        plot_precision_recall(figure, report.curves)
