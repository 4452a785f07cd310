"""Runs a detector over files, folders and streams, and gives a record for each image or frame."""

import itertools
import os
import re
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from frcnn.core.detections import Detections
from frcnn.core.errors import FrcnnError
from frcnn.core.files import atomic_path
from frcnn.media.drawing import CONFIDENT, draw
from frcnn.media.images import Frame, load_frame
from frcnn.media.inputs import IMAGE_SUFFIXES, find_images
from frcnn.media.video import (
    VIDEO_SUFFIXES,
    Video,
    VideoFrame,
    VideoWriter,
    is_stream,
    is_video,
    public_name,
)
from frcnn.runtime.detector import Detector

Result = dict[str, Any]
"""One line of `frcnn predict`'s output."""


@dataclass(frozen=True)
class Task:
    """A source, where to draw it, and how many of a video's frames are finished already."""

    source: str
    picture: Path | None = None
    frames_done: int = 0


@dataclass(frozen=True, kw_only=True)
class Options:
    conf: float | None = None
    font: str | None = None


def plan_tasks(inputs: Sequence[str], pictures: Path | None) -> list[Task]:
    sources: list[str] = []
    for item in inputs:
        suffixes = IMAGE_SUFFIXES | VIDEO_SUFFIXES
        found = [item] if is_stream(item) else find_images(item, suffixes=suffixes, skip=pictures)
        sources += map(str, found)
    paths = picture_paths(sources, pictures) if pictures else [None] * len(sources)
    return [Task(source, path) for source, path in zip(sources, paths, strict=True)]


def picture_paths(sources: Sequence[str], folder: Path) -> list[Path]:
    """A file in `folder` for each source. They keep their folders, and no two share a name."""
    if folder.exists() and not folder.is_dir():
        raise FrcnnError(f"{folder} is a file, and pictures need a folder.")
    files = [source for source in sources if not is_stream(source)]
    root = os.path.commonpath([os.path.dirname(os.path.abspath(f)) for f in files] or ["."])
    inputs = {os.path.realpath(file) for file in files}
    taken: set[str] = set()
    paths = []
    for source in sources:
        if is_stream(source):
            name = Path(re.sub(r"\W+", "-", public_name(source)).strip("-")[:100])
        else:
            name = Path(os.path.relpath(source, root))
        kept = (".mp4",) if is_video(source) else (".jpg", ".jpeg", ".png")
        if name.suffix.lower() not in kept:
            name = name.with_name(name.name + kept[0])
        numbered = (name.with_stem(f"{name.stem}-{n}") for n in itertools.count(2))
        name = next(n for n in itertools.chain([name], numbered) if str(n).casefold() not in taken)
        taken.add(str(name).casefold())
        if os.path.realpath(folder / name) in inputs:
            raise FrcnnError(f"Drawing in {folder} would overwrite {folder / name}, an input.")
        paths.append(folder / name)
    return paths


def to_record(found: Detections) -> Result:
    boxes, scores = found.boxes.astype(float).round(4), found.scores.astype(float).round(6)
    rows = zip(boxes.tolist(), scores.tolist(), found.labels.tolist(), found.names, strict=True)
    return {
        "width": found.image_size[1],
        "height": found.image_size[0],
        "detections": [dict(zip(("box", "score", "label", "name"), r, strict=True)) for r in rows],
    }


def run_tasks(
    detector: Detector, tasks: Iterable[Task], options: Options
) -> Generator[Result, None, None]:
    """In order. A source that cannot be read gives an `error` record, and the rest go on."""
    for videos, group in itertools.groupby(tasks, lambda task: is_video(task.source)):
        if videos:
            for task in group:
                yield from _run_video(detector, task, options)
        else:
            yield from _run_images(detector, list(group), options)


def _run_images(detector: Detector, tasks: list[Task], options: Options) -> Iterator[Result]:
    results = detector.stream([task.source for task in tasks], options.conf, return_errors=True)
    for task, found in zip(tasks, results, strict=True):
        if isinstance(found, FrcnnError):
            yield {"source": task.source, "error": str(found)}
            continue
        if task.picture:
            picture = _draw(load_frame(task.source), found, options)
            with atomic_path(task.picture) as scratch:
                picture.save(scratch, quality=90, compress_level=1)
        yield {"source": task.source, **to_record(found)}


def _run_video(detector: Detector, task: Task, options: Options) -> Iterator[Result]:
    name = public_name(task.source)
    try:
        video = Video(task.source)
    except FrcnnError as error:
        yield {"source": name, "error": str(error)}
        return
    # A drawn video needs every frame again, and a live one is never the same twice.
    done = 0 if video.live else task.frames_done
    frames = (frame for frame in video if task.picture or frame.index >= done)
    with closing(VideoWriter(task.picture or Path(), video.rate)) as writer:
        for result in _detect_frames(detector, frames, video.live, options):
            if isinstance(result, FrcnnError):
                yield {"source": name, "error": str(result)}
                return
            frame, found = result
            if task.picture:
                writer.write(
                    np.asarray(_draw(load_frame(frame.pixels), found, options)), frame.time
                )
            if frame.index >= done:
                time = round(float(frame.time), 6)
                yield {"source": name, "frame": frame.index, "time": time, **to_record(found)}


def _detect_frames(
    detector: Detector, frames: Iterator[VideoFrame], live: bool, options: Options
) -> Iterator[tuple[VideoFrame, Detections] | FrcnnError]:
    waiting: deque[VideoFrame] = deque()

    def pixels() -> Iterator[Frame]:
        for frame in frames:
            waiting.append(frame)
            yield load_frame(frame.pixels, detector.spec.transform.channels)

    # Reading ahead of a live source would only show the past.
    conf = options.conf
    results = (
        (detector.predict(x, conf) for x in pixels()) if live else detector.stream(pixels(), conf)
    )
    try:
        for found in results:
            yield waiting.popleft(), found
    except FrcnnError as error:
        yield error


def _draw(frame: Frame, found: Detections, options: Options) -> Any:
    label_from = CONFIDENT if options.conf is None else options.conf
    return draw(frame, found, label_from=label_from, font=options.font)
