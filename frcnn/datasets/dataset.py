"""A dataset in memory."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from frcnn.core.boxes import Floats
from frcnn.core.errors import FrcnnError
from frcnn.core.spec import Size
from frcnn.datasets.shapes import Shapes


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
    shapes: Shapes | None = None


@dataclass(frozen=True)
class Dataset:
    """`class_names[i]` names label `i + 1`. `dropped` counts the boxes that had no area."""

    samples: tuple[Sample, ...]
    class_names: tuple[str, ...]
    dropped: int = 0
    label_files: tuple[Path, ...] = ()

    def __len__(self) -> int:
        return len(self.samples)

    def files(self) -> list[Path]:
        return [*self.label_files, *(sample.path for sample in self.samples)]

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
            f"The model has no class named {listed(lacking)}. The dataset has: {listed(names)}. "
            f"The model has: {listed(model_names)}. Export it with --classes to name them."
        )
    return table


def listed(items: Sequence[str], most: int = 100) -> str:
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more
