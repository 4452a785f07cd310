"""Works out where a model goes wrong, and what each kind of mistake costs."""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from frcnn.core.detections import Detections
from frcnn.datasets import Dataset, Sample
from frcnn.evaluation.accuracy import OperatingPoint, average_precision, best_f1
from frcnn.evaluation.verdicts import Judged, Verdict, judge

_WORST = 12


class Picture(NamedTuple):
    """An image with its detections at the best thresholds."""

    sample: Sample
    found: Detections
    judged: Judged

    @property
    def missed(self) -> NDArray[np.bool_]:
        return ~self.judged.found & ~self.sample.ignored

    @property
    def wrong(self) -> NDArray[np.bool_]:
        return ~np.isin(self.judged.verdicts, [Verdict.RIGHT, Verdict.IGNORED])


@dataclass(frozen=True)
class Mistakes:
    """`lost` is the AP50 that mending each kind of mistake alone would gain.

    `confusion` counts (labelled, detected) pairs of labels at the `best` thresholds, with 0 for
    nothing. A class with no best threshold of its own has the overall one, `conf`.
    """

    class_names: tuple[str, ...]
    images: int
    ap50: float
    lost: dict[str, float]
    conf: float
    best: dict[int, OperatingPoint]
    confusion: Counter[tuple[int, int]]
    worst: list[Picture]

    def conf_option(self) -> str:
        own = (
            f"{self.class_names[label - 1]}={x.conf_to_paste()}" for label, x in self.best.items()
        )
        return f"--conf {shlex.quote(','.join([str(self.conf), *own]))}"


def find_mistakes(dataset: Dataset, results: Sequence[Detections], conf: float) -> Mistakes:
    samples = dataset.samples
    pictures = list(map(Picture, samples, results, map(judge, samples, results)))
    ap50, best = average_precision(samples, results, at_50=True), _best_thresholds(pictures)
    kinds = {
        "Wrong classes": Verdict.WRONG_CLASS,
        "Loose boxes": Verdict.LOOSE,
        "Duplicates": Verdict.DUPLICATE,
        "Background": Verdict.BACKGROUND,
    }
    mended = {
        name: average_precision(samples, [_mend(x, kind) for x in pictures], at_50=True)
        for name, kind in kinds.items()
    }
    seen = list(map(_without_unseen_objects, pictures))
    has_some = any((~sample.ignored).any() for sample in seen)
    mended["Misses"] = average_precision(seen, results, at_50=True) if has_some else 100

    thresholds = np.full(len(dataset.class_names) + 1, conf)
    thresholds[list(best)] = [point.conf_to_paste() for point in best.values()]
    sure = [found[found.scores >= thresholds[found.labels]] for found in results]
    pictures = list(map(Picture, samples, sure, map(judge, samples, sure)))
    confusion = Counter(pair for picture in pictures for pair in _confusions(picture))
    faulty = [x for x in pictures if x.missed.any() or x.wrong.any()]
    worst = sorted(faulty, key=lambda x: x.missed.sum() + x.wrong.sum(), reverse=True)[:_WORST]
    lost = {name: max(ap - ap50, 0) for name, ap in mended.items()}
    return Mistakes(dataset.class_names, len(samples), ap50, lost, conf, best, confusion, worst)


def _mend(picture: Picture, kind: Verdict) -> Detections:
    """The best mistake about an object that was not found becomes right. The others go."""
    sample, found, (verdicts, targets, taken) = picture
    boxes, labels, keep, taken = (
        found.boxes.copy(),
        found.labels.copy(),
        verdicts != kind,
        taken.copy(),
    )
    for i in np.flatnonzero(~keep & (targets >= 0)):
        if not taken[target := targets[i]]:
            boxes[i], labels[i] = sample.boxes[target], sample.labels[target]
            keep[i] = taken[target] = True
    return replace(found, boxes=boxes, labels=labels)[keep]


def _without_unseen_objects(picture: Picture) -> Sample:
    """An object with a loose box on it, or one of another class, is counted under those."""
    sample, keep = picture.sample, picture.sample.ignored.copy()
    keep[picture.judged.targets[picture.judged.targets >= 0]] = True
    columns = {
        name: getattr(sample, name)[keep] for name in ("boxes", "labels", "ignored", "areas")
    }
    return replace(sample, **columns)


def _best_thresholds(pictures: Sequence[Picture]) -> dict[int, OperatingPoint]:
    wanted = Counter(x for sample, *_ in pictures for x in sample.labels[~sample.ignored].tolist())
    columns = [(x.found.labels, x.found.scores, x.judged.verdicts) for x in pictures]
    labels, scores, verdicts = map(np.concatenate, zip(*columns, strict=True))
    order = np.flatnonzero(verdicts != Verdict.IGNORED)
    order = order[np.argsort(labels[order])]
    present, starts = np.unique(labels[order], return_index=True)
    points = {
        label: best_f1(scores[own], verdicts[own] == Verdict.RIGHT, wanted[label])
        for label, own in zip(present.tolist(), np.split(order, starts)[1:], strict=True)
    }
    return {label: point for label, point in points.items() if point}


def _confusions(picture: Picture) -> Iterator[tuple[int, int]]:
    """Each object is counted once, and so is each detection."""
    sample, found, (verdicts, targets, _) = picture
    missed = picture.missed
    for label, verdict, target in zip(found.labels.tolist(), verdicts, targets, strict=True):
        if verdict == Verdict.RIGHT or (verdict == Verdict.WRONG_CLASS and missed[target]):
            missed[target] = False
            yield int(sample.labels[target]), label
        elif verdict != Verdict.IGNORED:
            yield 0, label
    yield from ((label, 0) for label in sample.labels[missed].tolist())
