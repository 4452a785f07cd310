"""`frcnn eval`."""

import dataclasses
import json
import math
from pathlib import Path
from typing import Any

import click

from frcnn.cli import options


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
@options.source
def command(
    model: str,
    dataset: Path,
    split: str | None,
    images: Path | None,
    device: str,
    max_dets: int,
    as_json: bool,
    plot: Path | None,
    **source_options: Any,
) -> None:
    """Measure COCO AP, and find the confidence threshold with the best F1.

    MODEL is an ONNX file, an engine or a SOURCE. DATASET is a VOC folder or a COCO JSON file.
    """
    from frcnn.datasets import load_dataset
    from frcnn.evaluation.accuracy import measure_accuracy
    from frcnn.evaluation.plots import check_plot, plot_precision_recall

    check_plot(plot)
    data = load_dataset(dataset, split, images)
    with options.open_detector(model, device, source_options, round_as_gpu=True) as detector:
        data = data.for_classes(detector.spec.class_names)
        results = detector.stream([sample.path for sample in data.samples])
        report = measure_accuracy(data, list(options.progress(results, len(data))), max_dets)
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
    if plot:
        plot_precision_recall(plot, report.curves)
