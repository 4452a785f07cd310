"""One run of `frcnn predict`: checks its outputs, runs its tasks, and writes each result."""

import logging
import os
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

from frcnn.core.choosing import OTHERS, Conf, thresholds_for
from frcnn.core.files import StrPath, is_device, sha256_of
from frcnn.core.outputs import check_outputs, locked
from frcnn.core.spec import ModelSpec, Size
from frcnn.datasets.coco import result_ids
from frcnn.jobs import formats
from frcnn.jobs.cluster import run_on_ray
from frcnn.jobs.formats import Format, Result
from frcnn.jobs.label_folders import LabelFolder
from frcnn.jobs.results_file import ResultsFile, encode
from frcnn.jobs.run_record import Run
from frcnn.jobs.running import Options, run_tasks
from frcnn.jobs.tasks import Task, name_inputs, pictures_to_check, plan_tasks
from frcnn.media.drawing import CONFIDENT, load_font
from frcnn.runtime.detector import Detector
from frcnn.runtime.model_files import EngineFile, OnnxFile, info_path, read_model
from frcnn.runtime.tiles import Tiling

Progress = Callable[[Iterable[Result], int | None], Iterable[Result]]
"""Shows results going by, given their number if that is known."""
log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Request:
    """The command's options. `style` is its --format."""

    model: Path
    inputs: Sequence[str]
    conf: Conf
    only: Sequence[str] | None
    every: int
    tile: Size | None
    overlap: int | None
    device: str
    style: str
    output: Path | None
    dataset: Path | None
    draw: Path | None
    font: str | None
    reconnect: float | None
    resume: bool
    force: bool
    ray: bool

    @property
    def label_folder(self) -> Path | None:
        return self.output if self.style in ("yolo", "voc") else None


def run_request(request: Request, progress: Progress) -> tuple[int, int]:
    """Returns how many inputs failed, and how many there were to do."""
    model = read_model(request.model)
    options, file = _options(request, model.spec), _results_file(request)
    with ExitStack() as stack:
        if file:
            stack.enter_context(locked(file.output))
        tasks, formatter, labels = _plan(request, model, options, file)
        stdout = stack.enter_context(_private_stdout()) if request.ray else sys.stdout.buffer
        results = _start(request, model, tasks, options, stack)
        del model  # Its bytes would stay in memory for the whole run.
        if request.output and not file:
            stdout = stack.enter_context(request.output.open("ab"))
        write = stack.enter_context(_to_file(file) if file else _to_stream(stdout, formatter))
        stack.enter_context(closing(results))

        failed = set()
        total = None if any(task.source.is_video for task in tasks) else len(tasks)
        for result in progress(map(labels.add, results) if labels else results, total):
            write(result)
            if "error" in result:
                failed.add(result["source"])
                log.error("%s", result["error"])
    return len(failed), len(tasks)


def _options(request: Request, spec: ModelSpec) -> Options:
    conf = request.conf
    if request.label_folder and not isinstance(conf, float):
        conf = {OTHERS: max(CONFIDENT, spec.detections.score_threshold), **(conf or {})}
    thresholds_for(spec, conf, request.only)
    if request.font:
        load_font(request.font, 12)
    options = Options(
        conf=conf,
        only=request.only,
        tiling=request.tile and Tiling.of(request.tile, request.overlap),
        every=request.every,
        font=request.font,
    )
    return options if request.reconnect is None else replace(options, reconnect=request.reconnect)


def _results_file(request: Request) -> ResultsFile | None:
    folder = request.label_folder
    path = folder / ".frcnn-results.jsonl" if folder else request.output
    if not path or is_device(path):
        return None
    return ResultsFile(path, resume=request.resume, force=request.force)


def _plan(
    request: Request, model: OnnxFile | EngineFile, options: Options, file: ResultsFile | None
) -> tuple[list[Task], Format, LabelFolder | None]:
    """The tasks that are left to do, and what writes their results. Every output is checked."""
    earlier = file.earlier_run() if file else None
    origins = name_inputs(request.inputs, earlier.inputs if earlier else {})
    tasks = plan_tasks(origins.values(), request.draw, request.force)
    read: list[StrPath] = [request.model, info_path(request.model)]
    read += [path for path in (request.dataset, request.font) if path]
    read += [task.source.address for task in tasks]
    check_outputs([*([file.output] if file else []), *pictures_to_check(tasks)], read)

    formatter, labels = _formatter(request, model.spec, tasks), None
    if folder := request.label_folder:
        first, *more = request.inputs
        root = Path(first) if os.path.isdir(first) and not more else None
        names = model.spec.class_names
        labels = LabelFolder(folder, request.style, names, tasks, root, request.force)
    if file:
        inputs = {identity: origin.name for identity, origin in origins.items()}
        run = Run(options=_what_changes_results(request, model.sha256, options), inputs=inputs)
        tasks = file.begin(run, formatter, tasks)
    if labels:  # Those that are finished may have been corrected since.
        check_outputs(labels.outputs(tasks), read)
    return tasks, formatter, labels


def _what_changes_results(request: Request, model_hash: str, options: Options) -> dict[str, str]:
    facts = {
        "model": model_hash,
        "--conf": options.conf,
        "--only": options.only,
        "--every": options.every if options.every > 1 else None,
        "--tile": options.tiling,
        "--format": request.style,
        "--dataset": request.dataset and sha256_of(request.dataset),
        "--draw": request.draw and os.path.realpath(request.draw),
    }
    return {name: str(value) for name, value in facts.items() if value is not None}


def _formatter(request: Request, spec: ModelSpec, tasks: Sequence[Task]) -> Format:
    if request.dataset:
        sources = [task.source for task in tasks]
        return formats.CocoResults(*result_ids(request.dataset, sources, spec.class_names))
    if request.style == "coco":
        return formats.CocoDataset(spec.class_names, spec.keypoints.count if spec.keypoints else 0)
    if spec.has_maps and request.style != "jsonl":
        log.info("--format %s holds only boxes: jsonl and coco have the rest.", request.style)
    return formats.Csv() if request.style == "csv" else Format()


def _start(
    request: Request,
    model: OnnxFile | EngineFile,
    tasks: Sequence[Task],
    options: Options,
    owner: ExitStack,
) -> Generator[Result, None, None]:
    if request.ray:
        return run_on_ray(model, request.device, tasks, options)
    detector = owner.enter_context(Detector(model, request.device))
    log.info("Running on %s.", detector.backend.name)
    return run_tasks(detector, tasks, options)


@contextmanager
def _to_file(file: ResultsFile) -> Iterator[Callable[[Result], None]]:
    finished = False
    try:
        yield file.write
        finished = True
    finally:
        file.end(finished=finished)


@contextmanager
def _to_stream(stream: BinaryIO, formatter: Format) -> Iterator[Callable[[Result], None]]:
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
