"""Makes a dataset of what label files say, and checks it against the images themselves."""

import itertools
import logging
import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from frcnn.core.boxes import Floats
from frcnn.core.errors import FrcnnError
from frcnn.core.spec import Size, size_text
from frcnn.datasets.dataset import Dataset, Sample, listed
from frcnn.datasets.shapes import Placement, Shapes
from frcnn.media.images import read_header

log = logging.getLogger(__name__)
LabelFrame = Literal["upright", "stored"]


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How to read a dataset. Each field but the last is the command-line option of that name."""

    images: Path | None = None
    rescale_labels: bool = False
    labels_are: LabelFrame | None = None
    with_shapes: bool = False
    """Whether to keep masks and keypoints, which take far more memory than boxes."""


class Labelled(NamedTuple):
    """One object as a file gives it. `corners` may be in any order.

    `rotation` is in degrees, about the box's centre. The last two fields are in COCO's forms.
    """

    name: str
    corners: Sequence[Any]
    ignored: bool
    area: Any = None
    rotation: Any = None
    segmentation: Any = None
    keypoints: Any = None


class Entry(NamedTuple):
    """One image as a file gives it. `origin` names that file in messages."""

    image: Path
    origin: str
    stated_size: tuple[Any, Any]
    objects: list[Labelled]
    frame: LabelFrame | None = None
    """Where the format itself says how photos are turned."""


class _Photo(NamedTuple):
    """An entry's boxes (n, 4), as written, with what its image's header says."""

    entry: Entry
    boxes: Floats
    stated_size: Size | None
    size: Size
    orientation: int

    def size_in(self, frame: LabelFrame) -> Size:
        return self.size[::-1] if frame == "stored" and self.orientation >= 5 else self.size


def assemble(
    entries: Sequence[Entry],
    reading: Reading,
    files: Iterable[Path],
    class_names: Sequence[str] = (),
) -> Dataset:
    """Classes come in the order of `class_names`, and then of the alphabet."""
    found = sorted({item.name for entry in entries for item in entry.objects})
    spellings: dict[str, str] = {}
    for name in (*class_names, *sorted(found, key=str.casefold)):
        spellings.setdefault(name.casefold(), name)
    labels = {name: label for label, name in enumerate(spellings, 1)}

    photos = list(map(_read_photo, entries))
    frames = _frames_of(photos, reading)
    if not reading.rescale_labels:
        _refuse_other_sizes(photos, frames)
    samples = [
        _sample(photo, frame, labels, reading) for photo, frame in zip(photos, frames, strict=True)
    ]
    losses = [len(e.objects) - len(s.boxes) for e, s in zip(entries, samples, strict=True)]
    if any(losses):
        where = [entry.origin for entry, lost in zip(entries, losses, strict=True) if lost]
        log.info("Dropped %d boxes with no area in the image: %s.", sum(losses), listed(where, 10))
    return Dataset(tuple(samples), tuple(spellings.values()), sum(losses), tuple(files))


def _read_photo(entry: Entry) -> _Photo:
    rows = [[number(x, entry.origin) for x in item.corners] for item in entry.objects]
    corners = np.array(rows).reshape(-1, 2, 2)
    boxes = np.concatenate([corners.min(1), corners.max(1)], 1)
    for box, item in zip(boxes, entry.objects, strict=True):
        if angle := math.radians(number(item.rotation or 0, entry.origin) % 180):
            cos, sin = abs(math.cos(angle)), abs(math.sin(angle))
            centre, half = (
                (box[:2] + box[2:]) / 2,
                [[cos, sin], [sin, cos]] @ (box[2:] - box[:2]) / 2,
            )
            box[:] = [*(centre - half), *(centre + half)]
    stated = None
    with suppress(FrcnnError):  # Tools leave sizes out, or write zeros.
        height, width = (round(number(side, entry.origin)) for side in entry.stated_size)
        stated = (height, width) if min(height, width) > 0 else None
    return _Photo(entry, boxes.astype(np.float32), stated, *read_header(entry.image))


def _frames_of(photos: Sequence[_Photo], reading: Reading) -> list[LabelFrame]:
    """Whether each photo was labelled upright, or as it is stored, before its EXIF rotation.

    Only a photo that is turned on its side can show which. The others follow those.
    """
    if reading.labels_are:
        return [reading.labels_are] * len(photos)
    own = list(map(_evident_frame, photos))
    shown_by_set = {x for x, photo in zip(own, photos, strict=True) if x and not photo.entry.frame}
    unknown = [
        photo.entry.origin
        for photo, frame in zip(photos, own, strict=True)
        if photo.orientation != 1 and len(photo.boxes) and not frame
    ]
    if unknown and len(shown_by_set) != 1:
        raise FrcnnError(
            f"It is ambiguous whether some photos were labelled after their EXIF rotation or "
            f"before it: {listed(unknown, 5)}. Add --labels-are upright if the labelling tool "
            f"showed them the right way up, and otherwise --labels-are stored."
        )
    return [frame or min(shown_by_set, default="upright") for frame in own]


def _evident_frame(photo: _Photo) -> LabelFrame | None:
    """Boxes that fit only one way say the most: a tool may copy the size from the header."""
    if photo.entry.frame or photo.size_in("stored") == photo.size:
        return photo.entry.frame
    frames: tuple[LabelFrame, ...] = ("upright", "stored")
    stated = photo.stated_size
    if stated in (None, photo.size, photo.size[::-1]):
        reach = photo.boxes[:, [3, 2]].max(0, initial=0)
        fitting = [x for x in frames if (reach <= np.multiply(photo.size_in(x), 1.05)).all()]
        if len(fitting) == 1:
            return fitting[0]
    if stated is None or stated[0] == stated[1]:
        return None
    return "upright" if (stated[0] > stated[1]) == (photo.size[0] > photo.size[1]) else "stored"


def _labelled_size(photo: _Photo, frame: LabelFrame) -> Size:
    """The size of the picture that the boxes were drawn on."""
    is_own = photo.orientation >= 5 and photo.stated_size in (photo.size, photo.size[::-1])
    return photo.size_in(frame) if is_own or not photo.stated_size else photo.stated_size


def _refuse_other_sizes(photos: Sequence[_Photo], frames: Sequence[LabelFrame]) -> None:
    wrong = [
        f"{photo.entry.origin} states {size_text(stated)}, and {photo.entry.image.name} is "
        f"{size_text(photo.size)}"
        for photo, frame in zip(photos, frames, strict=True)
        if len(photo.boxes) and (stated := _labelled_size(photo, frame)) != photo.size_in(frame)
    ]
    if wrong:
        raise FrcnnError(
            f"Some labels are for images of another size (height x width): {listed(wrong, 5)}. If "
            f"the images were resized after labelling, add --rescale-labels. If the boxes are "
            f"right as they are, correct the stated sizes."
        )


def _sample(photo: _Photo, frame: LabelFrame, labels: dict[str, int], reading: Reading) -> Sample:
    entry, size = photo.entry, photo.size
    labelled, actual = _labelled_size(photo, frame), photo.size_in(frame)
    placement = Placement(labelled, photo.orientation if frame == "stored" else 1, size)
    corners = placement.points(photo.boxes.reshape(-1, 2, 2))
    low, high = corners.min(1), corners.max(1)
    keep = (np.minimum(high, size[::-1]) > np.maximum(low, 0)).all(1)
    stated = np.array([number(item.area or 0, entry.origin) for item in entry.objects])
    stated *= math.prod(actual) / math.prod(labelled)
    kept, shapes = list(itertools.compress(entry.objects, keep)), None
    if reading.with_shapes and any(item.segmentation or item.keypoints for item in kept):
        outlines, points = zip(*((x.segmentation, x.keypoints) for x in kept), strict=True)
        shapes = Shapes(outlines, points, placement, entry.origin)
    return Sample(
        entry.image,
        size,
        np.concatenate([low, high], 1)[keep],
        np.array([labels[item.name.casefold()] for item in entry.objects], np.int64)[keep],
        np.array([item.ignored for item in entry.objects], bool)[keep],
        np.where(stated > 0, stated, (high - low).prod(1)).astype(np.float32)[keep],
        shapes,
    )


def number(value: Any, origin: str) -> float:
    try:
        if math.isfinite(float(value)) and abs(float(value)) < 1e15:
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise FrcnnError(f"{origin} has {value!r:.40} where a number should be.")
