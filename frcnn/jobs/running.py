"""Runs a detector over tasks, and gives a result for each image, page or frame."""

import dataclasses
import itertools
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from frcnn.core.choosing import Conf
from frcnn.core.detections import Detections
from frcnn.core.errors import FrcnnError
from frcnn.jobs.formats import Result
from frcnn.jobs.tasks import Task
from frcnn.media.drawing import CONFIDENT, draw, save_picture
from frcnn.media.images import Frame, ImageLike, Page, SeveralPages, load_frame
from frcnn.media.live import RECONNECT_S, Every, LiveFeeds
from frcnn.media.recording import VideoWriter, drawn_video, live_recording
from frcnn.media.video import Damage, Video, VideoFrame
from frcnn.runtime.detector import Detector
from frcnn.runtime.tiles import Tiling


@dataclass(frozen=True, kw_only=True)
class Options:
    conf: Conf = None
    only: Sequence[str] | None = None
    tiling: Tiling | None = None
    every: int = 1
    font: str | None = None
    reconnect: float = RECONNECT_S
    """For how many seconds to try to get a live source back."""


def run_tasks(
    detector: Detector, tasks: Iterable[Task], options: Options
) -> Generator[Result, None, None]:
    """In order, except that live sources all run together, after the rest.

    A source that cannot be read or drawn gives an `error` result, and the others go on.
    """
    live: dict[Video, Task] = {}
    with closing(LiveFeeds(options.reconnect)) as feeds:
        for are_videos, group in itertools.groupby(tasks, lambda task: task.source.is_video):
            if not are_videos:
                yield from _run_images(detector, list(group), options)
                continue
            for task in group:
                try:
                    video = Video(task.source)
                    if video.live:
                        live[video] = task
                        feeds.add(video)
                    else:
                        yield from _run_video(detector, video, task, options)
                except FrcnnError as error:
                    yield _failure(task, error)
        yield from _run_live(detector, feeds, live, options)


def _stream(
    detector: Detector, images: Iterable[ImageLike], options: Options
) -> Iterator[Detections | FrcnnError]:
    tile, overlap = dataclasses.astuple(options.tiling) if options.tiling else (None, None)
    return detector.stream(
        images, options.conf, only=options.only, tile=tile, overlap=overlap, return_errors=True
    )


def _run_images(detector: Detector, tasks: list[Task], options: Options) -> Iterator[Result]:
    files = [task.source.address for task in tasks]
    for task, found in zip(tasks, _stream(detector, files, options), strict=True):
        if isinstance(found, SeveralPages):
            yield from _run_pages(detector, task, found.count, options)
        else:
            yield _finish_image(task, task.source.address, found, options)


def _run_pages(detector: Detector, task: Task, count: int, options: Options) -> Iterator[Result]:
    pages = [Page(task.source.address, i) for i in range(count) if i not in task.pages_done]
    for page, found in zip(pages, _stream(detector, pages, options), strict=True):
        own = task
        if task.picture:
            path = task.picture.path.with_stem(f"{task.picture.path.stem}.page-{page.index}")
            own = replace(task, picture=replace(task.picture, path=path))
        result = _finish_image(own, page, found, options)
        yield {"source": task.source.name, "frame": page.index} | result


def _finish_image(
    task: Task, image: ImageLike, found: Detections | FrcnnError, options: Options
) -> Result:
    if isinstance(found, FrcnnError):
        return _failure(task, found)
    if task.picture:
        try:
            save_picture(_draw(image, found, options), task.picture)
        except FrcnnError as error:
            return _failure(task, error)
    return {"source": task.source.name, **_describe(found)}


def _run_video(detector: Detector, video: Video, task: Task, options: Options) -> Iterator[Result]:
    waiting: deque[VideoFrame | Damage] = deque()

    def pixels() -> Iterator[Frame]:
        is_due = Every(options.every)
        for item in (x for x in video if isinstance(x, Damage) or is_due(x)):
            if task.picture or item.index >= task.frames_done:  # A drawn video needs every frame.
                waiting.append(item)
                if isinstance(item, VideoFrame):
                    yield load_frame(item.pixels, detector.spec.transform.channels)

    def damage_so_far() -> Iterator[Result]:
        while waiting and isinstance(damage := waiting[0], Damage):
            waiting.popleft()
            if damage.index >= task.frames_done:
                message = damage.describe(task.source)
                yield {"source": task.source.name, "frame": damage.index, "error": message}

    with drawn_video(task.picture, video.rate) if task.picture else nullcontext() as writer:
        for found in _stream(detector, pixels(), options):
            yield from damage_so_far()
            if isinstance(found, FrcnnError):
                raise found
            frame = waiting.popleft()
            assert isinstance(frame, VideoFrame)
            result = _finish_frame(task, frame, found, writer, options)
            if frame.index >= task.frames_done:
                yield result
        yield from damage_so_far()


def _run_live(
    detector: Detector, feeds: LiveFeeds, tasks: dict[Video, Task], options: Options
) -> Iterator[Result]:
    """The newest frames of all the feeds share a batch. Reading ahead would only show the past."""
    with ExitStack() as recordings:
        writers = {
            video: recordings.enter_context(closing(live_recording(task.picture.path, video.rate)))
            for video, task in tasks.items()
            if task.picture
        }
        is_due = {video: Every(options.every) for video in tasks}
        for news in feeds:
            frames = [
                (video, item)
                for video, item in news
                if isinstance(item, VideoFrame) and is_due[video](item)
            ]
            pixels = [frame.pixels for _, frame in frames]
            results = _stream(detector, pixels, options)
            for (video, frame), found in zip(frames, results, strict=True):
                task = tasks[video]
                if isinstance(found, FrcnnError):
                    yield _failure(task, found)
                    continue
                result = _finish_frame(task, frame, found, writers.get(video), options)
                yield result | {"frame": task.frames_done + frame.index}
            yield from (_failure(tasks[v], x) for v, x in news if isinstance(x, FrcnnError))


def _finish_frame(
    task: Task, frame: VideoFrame, found: Detections, writer: VideoWriter | None, options: Options
) -> Result:
    if writer:
        writer.write(np.asarray(_draw(frame.pixels, found, options)), frame.time)
    place = {"source": task.source.name, "frame": frame.index, "time": round(float(frame.time), 6)}
    return place | _describe(found)


def _draw(image: ImageLike, found: Detections, options: Options) -> Image.Image:
    label_from = CONFIDENT if options.conf is None else 0
    return draw(image, found, label_from=label_from, font=options.font)


def _failure(task: Task, error: FrcnnError) -> Result:
    return {"source": task.source.name, "error": str(error)}


def _describe(found: Detections) -> Result:
    boxes, scores = found.boxes.astype(float).round(4), found.scores.astype(float).round(6)
    rows = zip(boxes.tolist(), scores.tolist(), found.labels.tolist(), found.names, strict=True)
    detections = [dict(zip(("box", "score", "label", "name"), row, strict=True)) for row in rows]
    for i, detection in enumerate(detections):
        if found.masks is not None:
            detection["mask"] = found.masks.run_lengths(i)
        if found.keypoints is not None:
            detection["keypoints"] = found.keypoints[i].astype(float).round(4).tolist()
    return {"width": found.image_size[1], "height": found.image_size[0], "detections": detections}
