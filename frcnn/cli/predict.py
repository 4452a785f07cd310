"""`frcnn predict`."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import click

from frcnn.cli import options
from frcnn.core.errors import FrcnnError
from frcnn.core.files import is_device, sha256_of
from frcnn.core.outputs import check_outputs, locked

if TYPE_CHECKING:
    from frcnn.jobs.formats import Format, Result
    from frcnn.jobs.results_file import ResultsFile
    from frcnn.jobs.tasks import Task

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
def command(
    model: Path,
    inputs: tuple[str, ...],
    conf: Any,
    only: str | None,
    every: int,
    tile: tuple[int, int] | None,
    overlap: int | None,
    device: str,
    style: str,
    output: Path | None,
    dataset: Path | None,
    draw: Path | None,
    font: str | None,
    reconnect: float | None,
    resume: bool,
    force: bool,
    ray: bool,
) -> None:
    """Detect objects in images, folders, videos, cameras (0, 1, ...) and stream URLs.

    MODEL is an ONNX file or an engine.
    """
    from frcnn.core.choosing import OTHERS, thresholds_for
    from frcnn.jobs.results_file import ResultsFile
    from frcnn.jobs.run_record import Run
    from frcnn.jobs.running import Options, run_tasks
    from frcnn.jobs.tasks import name_inputs, pictures_to_check, plan_tasks
    from frcnn.media.drawing import CONFIDENT, load_font
    from frcnn.runtime.detector import Detector
    from frcnn.runtime.model_files import info_path, read_model
    from frcnn.runtime.tiles import Tiling

    if resume and not output:
        raise click.UsageError("--resume needs -o FILE.")
    if dataset and style != "coco":
        raise click.UsageError("--dataset needs --format coco.")
    if overlap and not tile:
        raise click.UsageError("--overlap needs --tile.")
    loaded, wanted, folder = read_model(model), options.class_names(only), None
    if style in _LABEL_FORMATS:
        if not output or output.is_file():
            raise click.UsageError(f"--format {style} needs -o DIR, a folder.")
        folder, output = output, output / ".frcnn-results.jsonl"
        confident = max(CONFIDENT, loaded.spec.detections.score_threshold)
        if not isinstance(conf, float):
            conf = {OTHERS: confident} | (conf or {})
    thresholds_for(loaded.spec, conf, wanted)
    if font:
        load_font(font, 12)
    settings = Options(
        conf=conf, only=wanted, tiling=tile and Tiling.of(tile, overlap), every=every, font=font
    )
    settings = settings if reconnect is None else replace(settings, reconnect=reconnect)
    to_file = output and not is_device(output)
    file = ResultsFile(output, resume=resume, force=force) if output and to_file else None

    with ExitStack() as stack:
        if file:
            stack.enter_context(locked(file.output))
        earlier = file.earlier_run() if file else None
        origins = name_inputs(inputs, earlier.inputs if earlier else {})
        tasks = plan_tasks(origins.values(), draw, force)
        read = [model, info_path(model), dataset, font, *(task.source.address for task in tasks)]
        outputs = [*([file.output] if file else []), *pictures_to_check(tasks)]
        check_outputs(outputs, filter(None, read))
        formatter = _formatter(style, loaded.spec.class_names, dataset, tasks)
        labels = None
        if folder:
            from frcnn.jobs.label_folders import LabelFolder

            root = Path(inputs[0]) if len(inputs) == 1 and os.path.isdir(inputs[0]) else None
            labels = LabelFolder(folder, style, loaded.spec.class_names, tasks, root, force)
        if file:
            facts = {
                "model": loaded.sha256,
                "--conf": conf,
                "--only": wanted,
                "--every": every if every > 1 else None,
                "--tile": settings.tiling,
                "--format": style,
                "--dataset": dataset and sha256_of(dataset),
                "--draw": draw and os.path.realpath(draw),
            }
            given = {name: str(value) for name, value in facts.items() if value is not None}
            run = Run(options=given, inputs={key: x.name for key, x in origins.items()})
            tasks = file.begin(run, formatter, tasks)
        if labels:  # Those that are finished may have been corrected since.
            check_outputs(labels.outputs(tasks), filter(None, read))

        stdout = sys.stdout.buffer
        if ray:
            from frcnn.jobs.cluster import run_on_ray

            stdout = stack.enter_context(_private_stdout())
            results = run_on_ray(loaded, device, tasks, settings)
        else:
            detector = stack.enter_context(Detector(loaded, device))
            click.echo(f"Running on {detector.backend.name}.", err=True)
            results = run_tasks(detector, tasks, settings)
        del loaded
        if output and not file:
            stdout = stack.enter_context(output.open("ab"))
        write = stack.enter_context(_to_file(file) if file else _to_stream(stdout, formatter))
        stack.enter_context(closing(results))
        total = None if any(task.source.is_video for task in tasks) else len(tasks)
        failed = _write_all(
            options.progress(map(labels.add, results) if labels else results, total), write
        )
    if draw:
        click.echo(f"The pictures are in {draw}.", err=True)
    if failed:
        raise FrcnnError(f"{len(failed)} of {len(tasks)} inputs failed.")


def _write_all(results: Iterable["Result"], write: Callable[["Result"], None]) -> set[str]:
    """Returns the sources that had an error."""
    failed = set()
    for result in results:
        write(result)
        if "error" in result:
            failed.add(result["source"])
            click.echo(result["error"], err=True)
    return failed


def _formatter(
    style: str, class_names: Sequence[str], dataset: Path | None, tasks: Sequence["Task"]
) -> "Format":
    from frcnn.jobs import formats

    if dataset:
        from frcnn.datasets.coco import result_ids

        images, categories = result_ids(dataset, [task.source for task in tasks], class_names)
        return formats.CocoResults(images, categories)
    if style == "coco":
        return formats.CocoDataset(class_names)
    return formats.Csv() if style == "csv" else formats.Format()


@contextmanager
def _to_file(file: "ResultsFile") -> Iterator[Any]:
    finished = False
    try:
        yield file.write
        finished = True
    finally:
        file.end(finished=finished)


@contextmanager
def _to_stream(stream: BinaryIO, formatter: "Format") -> Iterator[Any]:
    from frcnn.jobs.results_file import encode

    def emit(text: str) -> None:
        stream.write(encode(text))
        stream.flush()

    emit(formatter.start())
    try:
        yield lambda result: emit(formatter.add(result))
    finally:
        emit(formatter.end())


@contextmanager
def _private_stdout() -> Iterator[BinaryIO]:
    """Ray prints to stdout, from C++ too. Send that to stderr, and keep the real one for data."""
    with open(os.dup(1), "wb") as data:
        os.dup2(2, 1)
        try:
            yield data
        finally:
            sys.stdout.flush()
            os.dup2(data.fileno(), 1)
