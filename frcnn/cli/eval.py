"""`frcnn eval`."""

import dataclasses
import json
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from frcnn.cli import options
from frcnn.core.outputs import Output, check_outputs

if TYPE_CHECKING:
    from frcnn.evaluation.accuracy import Accuracy


@click.command("eval")
@click.argument("model")
@options.dataset
@options.device
@click.option(
    "--max-dets",
    type=options.COUNT,
    help="Detections of a class that count in an image.  [default: 100; all with --tile]",
)
@click.option(
    "--keypoint-sigmas",
    type=options.NUMBERS,
    help="One for each keypoint.  [default: COCO's for 17, and otherwise 0.05]",
)
@options.tiles
@click.option(
    "--mistakes", type=options.PATH, metavar="DIR", help="Write a page of its mistakes here."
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
    max_dets: int | None,
    keypoint_sigmas: tuple[float, ...] | None,
    tile: tuple[int, int] | None,
    overlap: int | None,
    mistakes: Path | None,
    as_json: bool,
    plot: Path | None,
    force: bool,
    **source_options: Any,
) -> None:
    """Measure COCO AP for boxes, masks and keypoints, and find the best --conf.

    MODEL is an ONNX file, an engine or a SOURCE. DATASET is in VOC, COCO or YOLO.
    """
    from frcnn.evaluation.accuracy import COCO_CAP, measure_accuracy
    from frcnn.evaluation.class_order import order_that_fits
    from frcnn.evaluation.mistakes import find_mistakes
    from frcnn.evaluation.mistakes_page import MISTAKES_PAGE, mistakes_page
    from frcnn.evaluation.plots import chart_output, plot_precision_recall
    from frcnn.evaluation.shape_accuracy import compacted, keypoint_accuracy, mask_accuracy

    figure = chart_output(plot, force) if plot else None
    data = options.open_dataset(dataset, split, source_options, with_shapes=True)
    page = Output(mistakes / "index.html", MISTAKES_PAGE, force) if mistakes else None
    check_outputs(filter(None, [figure, page]), data.files())
    with options.open_detector(model, device, source_options, round_as_gpu=True) as detector:
        data = data.for_classes(detector.spec.class_names)
        stream = detector.stream(
            [sample.path for sample in data.samples], tile=tile, overlap=overlap
        )
        results = list(map(compacted, options.progress(stream, len(data))))
    max_dets = max_dets or max([COCO_CAP, *map(len, results if tile else ())])
    report, order = measure_accuracy(data, results, max_dets), order_that_fits(data, results)
    shapes = {}
    if detector.spec.masks:
        shapes["masks"] = mask_accuracy(data.samples, results, max_dets)
    if detector.spec.keypoints:
        shapes["keypoints"] = keypoint_accuracy(data.samples, results, keypoint_sigmas)
    for name in (name for name, ap in shapes.items() if ap is None):
        click.echo(f"The dataset has no {name}, so the model's cannot be measured.", err=True)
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
        click.echo(json.dumps({**report.ap, **shapes, **more}, indent=2))
    else:
        _print_table(report, {name: ap for name, ap in shapes.items() if ap})
        if best:
            click.echo(
                f"The best F1, {best.f1:.3f}, is at --conf {best.conf_to_paste()} "
                f"(precision {best.precision:.3f}, recall {best.recall:.3f})."
            )
    if figure:
        plot_precision_recall(figure, report.curves)
    if page:
        lowest = detector.spec.detections.score_threshold
        found = find_mistakes(data, results, max(best.conf_to_paste() if best else 0.5, lowest))
        page.write(mistakes_page(found, Path(model).name))
        click.echo(f"The mistakes are in {page.path}.", err=True)


def _print_table(report: "Accuracy", shapes: dict[str, dict[str, float | None]]) -> None:
    def cell(ap: float | None) -> str:
        return "-" if ap is None else f"{ap:.1f}"

    blanks = [""] * len(shapes)
    rows = [["images", str(report.images), *blanks]]
    rows += [["", "boxes", *shapes]] if shapes else []
    for name in report.ap:
        rows.append([name, *(cell(column.get(name)) for column in (report.ap, *shapes.values()))])
    options.table(rows + [[f"  {name}", cell(x), *blanks] for name, x in report.per_class.items()])
