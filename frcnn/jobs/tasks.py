"""Turns the inputs that a user names into tasks: a source each, and where to draw it."""

import itertools
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from frcnn.core.errors import FrcnnError
from frcnn.core.outputs import Output
from frcnn.media.drawing import PICTURE
from frcnn.media.inputs import IMAGE_SUFFIXES, find_images
from frcnn.media.origins import VIDEO_SUFFIXES, Origin
from frcnn.media.recording import VIDEO


@dataclass(frozen=True)
class Task:
    """What an earlier run finished is in `frames_done` for a video, and `pages_done` for a TIFF."""

    source: Origin
    picture: Output | None = None
    frames_done: int = 0
    pages_done: frozenset[int] = frozenset()


def name_inputs(inputs: Sequence[str], earlier: Mapping[str, str]) -> dict[str, Origin]:
    """The inputs by their identities. They keep their `earlier` names, and no two share a name."""
    origins: dict[str, Origin] = {}
    taken = set(earlier.values())
    for origin in map(Origin.parse, inputs):
        identity, name = origin.identity, origin.name
        if identity in earlier or identity in origins:
            name = earlier.get(identity, name)
        elif origin.kind == "url":  # Two may differ only in a part that cannot be shown.
            numbered = (f"{origin.name}#{n}" for n in itertools.count(2))
            name = next(x for x in itertools.chain([name], numbered) if x not in taken)
        elif name in taken:
            raise FrcnnError(f"Cannot resume: {name} was another place in the earlier run.")
        taken.add(name)
        origins.setdefault(identity, replace(origin, name=name))
    return origins


def plan_tasks(inputs: Iterable[Origin], pictures: Path | None, force: bool) -> list[Task]:
    """A task for each file, camera and URL. One that is named twice is run once."""
    sources: dict[str, Origin] = {}
    for origin in inputs:
        for identity, source in _expand(origin, pictures):
            sources.setdefault(identity, source)
    if pictures is None:
        return [Task(source) for source in sources.values()]
    return list(map(Task, sources.values(), picture_outputs(sources.values(), pictures, force)))


def _expand(origin: Origin, skip: Path | None) -> Iterator[tuple[str, Origin]]:
    if origin.kind != "file":
        yield origin.name, origin
        return
    identity = origin.identity
    for file in find_images(origin.address, suffixes=IMAGE_SUFFIXES | VIDEO_SUFFIXES, skip=skip):
        inside = file.relative_to(origin.address)
        yield str(identity / inside), Origin("file", str(origin.name / inside), str(file))


def picture_outputs(sources: Collection[Origin], folder: Path, force: bool) -> list[Output]:
    """A file in `folder` for each source. They keep their folders, and no two share a name."""
    if os.path.lexists(folder) and not os.path.isdir(folder):
        raise FrcnnError(f"{folder} is a file, and pictures need a folder.")
    files = [source.address for source in sources if source.kind == "file"]
    root = os.path.commonpath([os.path.dirname(os.path.abspath(f)) for f in files] or ["."])
    taken: set[str] = set()
    outputs = []
    for source in sources:
        if source.kind == "file":
            name = Path(os.path.relpath(source.address, root))
        else:
            name = Path(re.sub(r"\W+", "-", source.name).strip("-")[:100])
        kept = (".mp4",) if source.is_video else (".jpg", ".jpeg", ".png")
        if name.suffix.lower() not in kept:
            name = name.with_name(name.name + kept[0])
        numbered = (name.with_stem(f"{name.stem}-{n}") for n in itertools.count(2))
        name = next(n for n in itertools.chain([name], numbered) if str(n).casefold() not in taken)
        taken.add(str(name).casefold())
        outputs.append(Output(folder / name, VIDEO if source.is_video else PICTURE, force))
    return outputs


def pictures_to_check(tasks: Iterable[Task]) -> list[Output]:
    """A stream may prove to be live, and then takes a free name. A name too long fails its task."""
    return [
        task.picture
        for task in tasks
        if task.picture
        and task.source.kind == "file"
        and len(os.fsencode(task.picture.path.name)) <= 255
    ]
