"""`frcnn predict`."""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import click

from frcnn.cli import options
from frcnn.core.errors import FrcnnError
from frcnn.core.files import check_output

if TYPE_CHECKING:
    from frcnn.jobs.formats import Format
    from frcnn.jobs.results_file import ResultsFile
    from frcnn.jobs.tasks import Result, Task


@click.command("predict")
@click.argument("model", type=options.PATH)
@click.argument("inputs", nargs=-1, required=True)
@options.conf
@options.device
@click.option(
    "--format",
    "style",
    type=click.Choice(["jsonl", "coco", "csv"]),
    default="jsonl",
    show_default=True,
)
@click.option("-o", "--output", type=options.PATH, help="Write here in place of stdout.")
@click.option(
    "--dataset", type=options.PATH, help="With --format coco: the COCO file whose ids to use."
)
@click.option(
    "--draw", type=options.PATH, metavar="DIR", help="Write pictures with the boxes here."
)
@click.option("--font", metavar="FILE", help="A TrueType font for the labels.")
@click.option("--resume", is_flag=True, help="Skip what the output already holds.")
@click.option("--ray", is_flag=True, help="Spread the job over a Ray cluster.")
def command(
    model: Path,
    inputs: tuple[str, ...],
    conf: float | None,
    device: str,
    style: str,
    output: Path | None,
    dataset: Path | None,
    draw: Path | None,
    font: str | None,
    resume: bool,
    ray: bool,
) -> None:
    """Detect objects in images, folders, videos, cameras (0, 1, ...) and stream URLs.

    MODEL is an ONNX file or an engine.
    """
    from frcnn.jobs.results_file import ResultsFile
    from frcnn.jobs.tasks import Options, plan_tasks, run_tasks
    from frcnn.media.drawing import load_font
    from frcnn.media.video import is_video
    from frcnn.runtime.detector import Detector, check_conf
    from frcnn.runtime.model_files import info_path, read_model

    if resume and not output:
        raise click.UsageError("--resume needs -o FILE.")
    if dataset and style != "coco":
        raise click.UsageError("--dataset needs --format coco.")
    loaded = read_model(model)
    check_conf(loaded.spec, conf)
    if font:
        load_font(font, 12)
    tasks = plan_tasks(inputs, draw)
    formatter = _formatter(style, loaded.spec.class_names, dataset, tasks)
    results = None
    if output:
        check_output(
            output, [model, info_path(model), dataset or model, *(t.source for t in tasks)]
        )
        if output.is_file() or not output.exists():
            results = ResultsFile(output, formatter, resume=resume)
            tasks = results.unfinished(tasks)

    settings = Options(conf=conf, font=font)
    with ExitStack() as stack:
        stdout = sys.stdout.buffer
        if ray:
            from frcnn.jobs.cluster import run_on_ray

            stdout = stack.enter_context(_private_stdout())
            records = run_on_ray(loaded, device, tasks, settings)
        else:
            detector = stack.enter_context(Detector(loaded, device))
            click.echo(f"Running on {detector.backend.name}.", err=True)
            records = run_tasks(detector, tasks, settings)
        del loaded
        stack.enter_context(closing(records))
        if output and not results:  # A device or a pipe.
            stdout = stack.enter_context(output.open("wb"))
        write = stack.enter_context(_to_file(results) if results else _to_stream(stdout, formatter))
        total = None if any(is_video(task.source) for task in tasks) else len(tasks)
        failures = _write_all(options.progress(records, total), write)
    if draw:
        click.echo(f"The pictures are in {draw}.", err=True)
    if failures:
        raise FrcnnError(f"{failures} of {len(tasks)} inputs failed.")


def _write_all(records: Iterable["Result"], write: Any) -> int:
    failures = 0
    for record in records:
        write(record)
        if "error" in record:
            failures += 1
            click.echo(record["error"], err=True)
    return failures


def _formatter(
    style: str, class_names: Sequence[str], dataset: Path | None, tasks: Sequence["Task"]
) -> "Format":
    from frcnn.jobs import formats

    if dataset:
        from frcnn.datasets.coco import result_ids

        images, categories = result_ids(dataset, [task.source for task in tasks], class_names)
        return formats.CocoResults(lambda record: images[record["source"]], categories)
    if style == "coco":
        return formats.CocoDataset(class_names)
    return formats.Csv() if style == "csv" else formats.Format()


@contextmanager
def _to_file(results: "ResultsFile") -> Iterator[Any]:
    finished = False
    try:
        yield results.write
        finished = True
    finally:
        if not finished and results.journal.exists():
            click.echo(f"The results so far are in {results.journal}: --resume goes on.", err=True)
        results.close(finished=finished)


@contextmanager
def _to_stream(stream: BinaryIO, formatter: "Format") -> Iterator[Any]:
    from frcnn.jobs.results_file import encode

    def emit(text: str) -> None:
        stream.write(encode(text))
        stream.flush()

    emit(formatter.start())
    try:
        yield lambda record: emit(formatter.add(record))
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
