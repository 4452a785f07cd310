"""A dataset in memory, and the cleaning that both formats share."""

import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from frcnn.core.boxes import Floats
from frcnn.core.errors import FrcnnError
from frcnn.core.spec import Size, size_text
from frcnn.media.images import read_header

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Sample:
    """One image. `boxes` are xyxy in upright pixels, and `labels` count from 1.

    `ignored` marks crowds and difficult objects, which are neither rewarded nor punished.
    """

    path: Path
    size: Size
    boxes: Floats
    labels: NDArray[np.int64]
    ignored: NDArray[np.bool_]
    areas: Floats


@dataclass(frozen=True)
class Dataset:
    """`class_names[i]` names label `i + 1`. `dropped` counts the boxes that had no area."""

    samples: tuple[Sample, ...]
    class_names: tuple[str, ...]
    dropped: int = 0

    def __len__(self) -> int:
        return len(self.samples)

    def subset(self, indices: Iterable[int]) -> "Dataset":
        return replace(self, samples=tuple(self.samples[i] for i in indices))

    def split(self, count: int, seed: int = 0) -> tuple["Dataset", "Dataset"]:
        """`count` images at random, and the rest."""
        order = np.random.default_rng(seed).permutation(len(self))
        return self.subset(sorted(order[:count])), self.subset(sorted(order[count:]))

    def for_classes(self, class_names: Sequence[str]) -> "Dataset":
        """The same, with a model's labels in place of its own."""
        used = {label for sample in self.samples for label in sample.labels.tolist()}
        table = match_classes(self.class_names, class_names, used)
        samples = tuple(replace(sample, labels=table[sample.labels]) for sample in self.samples)
        return replace(self, samples=samples, class_names=tuple(class_names))


def match_classes(
    names: Sequence[str], model_names: Sequence[str], required: Iterable[int]
) -> NDArray[np.int64]:
    """For each label of `names`, the model's label of that name, or 0. Case only breaks ties."""
    labels = list(enumerate(model_names, 1))[::-1]
    exact, loose = {n: i for i, n in labels}, {n.casefold(): i for i, n in labels}
    table = np.array([0, *(exact.get(n) or loose.get(n.casefold(), 0) for n in names)], np.int64)
    if lacking := [names[label - 1] for label in sorted(required) if not table[label]]:
        raise FrcnnError(
            f"The model has no class named {_listed(lacking)}. The dataset has: {_listed(names)}. "
            f"The model has: {_listed(model_names)}. Export it with --classes to name them."
        )
    return table


class Labelled(NamedTuple):
    """One object as a file gives it. `corners` may be in any order."""

    name: str
    corners: Sequence[Any]
    ignored: bool
    area: Any = None


class Entry(NamedTuple):
    """One image as a file gives it. `origin` names that file in messages."""

    image: Path
    origin: str
    stated_size: tuple[Any, Any]
    objects: list[Labelled]


def assemble(entries: Iterable[Entry], class_names: Sequence[str] = ()) -> Dataset:
    """Classes come in the order of `class_names`, and then of the alphabet."""
    entries = list(entries)
    found = sorted({item.name for entry in entries for item in entry.objects})
    spellings: dict[str, str] = {}
    for name in (*class_names, *sorted(found, key=str.casefold)):
        spellings.setdefault(name.casefold(), name)
    labels = {name: label for label, name in enumerate(spellings, 1)}
    samples = [_sample(entry, labels) for entry in entries]
    losses = [len(e.objects) - len(s.boxes) for e, s in zip(entries, samples, strict=True)]
    if any(losses):
        where = [entry.origin for entry, lost in zip(entries, losses, strict=True) if lost]
        log.info("Dropped %d boxes with no area in the image: %s.", sum(losses), _listed(where, 10))
    return Dataset(tuple(samples), tuple(spellings.values()), sum(losses))


def _sample(entry: Entry, labels: dict[str, int]) -> Sample:
    size, turned = read_header(entry.image)
    if turned and size[0] != size[1] and entry.objects and entry.stated_size == size[::-1]:
        raise FrcnnError(
            f"{entry.origin} gives the size of {entry.image.name} before its EXIF rotation to "
            f"{size_text(size)}, so its boxes may be turned too: remove the EXIF tag if they are, "
            f"and correct the size if not."
        )
    corners = np.array(
        [[number(x, entry.origin) for x in item.corners] for item in entry.objects], np.float32
    ).reshape(-1, 2, 2)
    low, high = corners.min(1), corners.max(1)
    keep = (np.minimum(high, size[::-1]) > np.maximum(low, 0)).all(1)
    stated = [number(item.area or 0, entry.origin) for item in entry.objects]
    areas = np.where(np.array(stated) > 0, stated, (high - low).prod(1)).astype(np.float32)
    return Sample(
        entry.image,
        size,
        np.concatenate([low, high], 1)[keep],
        np.array([labels[item.name.casefold()] for item in entry.objects], np.int64)[keep],
        np.array([item.ignored for item in entry.objects], bool)[keep],
        areas[keep],
    )


def number(value: Any, origin: str) -> float:
    try:
        if math.isfinite(float(value)) and abs(float(value)) < 1e15:
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise FrcnnError(f"{origin} has {value!r:.40} where a number should be.")


def _listed(items: Sequence[str], most: int = 100) -> str:
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more
