"""COCO's average precision, and the confidence threshold with the best F1."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster
from numpy.typing import NDArray

from frcnn.core.boxes import Floats
from frcnn.core.detections import Detections
from frcnn.core.errors import FrcnnError
from frcnn.datasets import Dataset, Sample
from frcnn.evaluation.verdicts import Verdict, judge

Annotations = list[dict[str, Any]]
COCO_CAP = 100
"""How many detections of a class in an image COCO counts."""


@dataclass(frozen=True)
class OperatingPoint:
    """Over all classes, at an IoU of 0.5, keeping scores of at least `conf`."""

    conf: float
    f1: float
    precision: float
    recall: float

    def conf_to_paste(self) -> float:
        """Rounded down, so that it keeps the same detections."""
        return math.floor(1000 * self.conf) / 1000


@dataclass(frozen=True)
class Accuracy:
    """APs run from 0 to 100, and are None where there is no labelled box.

    `curves` holds each class's precision at 101 recalls, at an IoU of 0.5. `capped` counts the
    images in which the cap left detections out.
    """

    ap: dict[str, float | None]
    per_class: dict[str, float]
    curves: dict[str, NDArray[np.float64]]
    best: OperatingPoint | None
    images: int
    capped: int


def measure_accuracy(
    dataset: Dataset, results: Sequence[Detections], cap: int = COCO_CAP
) -> Accuracy:
    """`dataset` must have the model's labels: see `Dataset.for_classes`."""
    labels, precision = _precision(dataset.samples, results, cap)
    columns = {
        dataset.class_names[label - 1]: precision[:, :, i, 0] for i, label in enumerate(labels)
    }
    return Accuracy(
        summarised(precision),
        {name: _mean(values) or 0.0 for name, values in columns.items()},
        {name: values[0] for name, values in columns.items()},
        _overall_best_f1(dataset.samples, results),
        len(dataset),
        sum(int(np.bincount(found.labels).max(initial=0)) > cap for found in results),
    )


def summarised(
    precision: NDArray[np.float64], sizes: Sequence[str] = ("small", "medium", "large")
) -> dict[str, float | None]:
    """From the precision by IoU, recall, label and size, where size 0 is all of them."""
    return {
        "AP": _mean(precision[..., 0]),
        "AP50": _mean(precision[0, ..., 0]),
        "AP75": _mean(precision[5, ..., 0]),
        **{f"AP_{size}": _mean(precision[..., i]) for i, size in enumerate(sizes, 1)},
    }


def average_precision(
    samples: Sequence[Sample], results: Sequence[Detections], *, at_50: bool = False
) -> float:
    """AP alone, or AP50, with no cap but the model's."""
    cap = max(COCO_CAP, *map(len, results))
    return _mean(_precision(samples, results, cap)[1][: 1 if at_50 else None, ..., 0]) or 0.0


def _precision(
    samples: Sequence[Sample], results: Sequence[Detections], cap: int
) -> tuple[list[int], NDArray[np.float64]]:
    """The labels in use, and the precision by IoU, recall, label and size."""
    labels = sorted({label for s in samples for label in s.labels[~s.ignored].tolist()})
    if not labels:
        raise FrcnnError("The images have no labelled boxes, so there is no AP to measure.")
    truths = _by_label(samples, [(s.areas, s.ignored) for s in samples], labels)
    areas = ((found.boxes[:, 2:] - found.boxes[:, :2]).prod(1) for found in results)
    founds = _by_label(
        results, [(area, x.scores) for area, x in zip(areas, results, strict=True)], labels
    )
    # A class at a time, on its own images: together, memory grows with images times classes.
    columns = [_class_precision(*pair, cap) for pair in zip(truths, founds, strict=True)]
    return labels, np.stack(columns, 2)


def _by_label(
    images: Sequence[Sample] | Sequence[Detections],
    more: Sequence[tuple[NDArray[Any], NDArray[Any]]],
    labels: Sequence[int],
) -> Iterator[NDArray[np.float32]]:
    """For each of `labels`, its rows of image number, x, y, width, height, and the `more` two."""
    counts = [len(image.labels) for image in images]
    boxes = np.concatenate([image.boxes for image in images])
    numbers = np.repeat(np.arange(1, len(images) + 1, dtype=np.float32), counts)
    extra = (np.concatenate(column) for column in zip(*more, strict=True))
    rows = np.column_stack([numbers, boxes[:, :2], boxes[:, 2:] - boxes[:, :2], *extra])
    every_label = np.concatenate([image.labels for image in images])
    order = np.argsort(every_label, kind="stable")
    starts, ends = (np.searchsorted(every_label[order], labels, side) for side in ("left", "right"))
    return (rows[order[start:end]] for start, end in zip(starts, ends, strict=True))


def _class_precision(truths: Floats, founds: Floats, cap: int) -> NDArray[np.float64]:
    def annotations(rows: Floats, last_column: str, kind: type) -> Annotations:
        return [
            {"image_id": int(image), "bbox": box, "area": area, last_column: kind(last)}
            for image, *box, area, last in rows.tolist()
        ]

    sides = annotations(truths, "iscrowd", int), annotations(founds, "score", float)
    return coco_precision(*sides, "bbox", cap)


def coco_precision(
    truths: Annotations, founds: Annotations, kind: Any, cap: int, **settings: Any
) -> NDArray[np.float64]:
    """One class's precision by IoU, recall and size. `kind` is COCO's name for what is compared."""
    images = sorted({item["image_id"] for item in (*truths, *founds)})

    def coco(items: Annotations) -> Any:
        numbered = [{"id": i, "category_id": 1, "iscrowd": 0} | x for i, x in enumerate(items, 1)]
        # Masks have their own sizes, so the images' do not matter.
        listed = [{"id": i, "height": 1, "width": 1} for i in images]
        content = {"images": listed, "categories": [{"id": 1}], "annotations": numbered}
        return COCO(content, print_function=_silent)

    evaluator = COCOeval_faster(
        coco(truths), coco(founds), kind, print_function=_silent, **settings
    )
    evaluator.params.maxDets = [cap]
    evaluator.evaluate()
    evaluator.accumulate()
    return np.asarray(evaluator.eval["precision"])[:, :, 0, :, -1]


def _silent(*_: Any, **__: Any) -> None:
    pass


def _mean(precision: NDArray[np.float64]) -> float | None:
    known = precision[precision > -1]
    return 100 * float(known.mean()) if known.size else None


def best_f1(scores: Floats, right: NDArray[np.bool_], wanted: int) -> OperatingPoint | None:
    """From each detection's score and whether it is right, and the number of labelled objects."""
    if not right.any():
        return None
    order = np.argsort(-scores, kind="stable")
    scores, hits, kept = scores[order], right[order].cumsum(), np.arange(1, len(right) + 1)
    # A threshold cannot part equal scores.
    f1 = np.where(np.append(scores[1:] < scores[:-1], True), 2 * hits / (kept + wanted), 0)
    i = int(f1.argmax())
    return OperatingPoint(*map(float, (scores[i], f1[i], hits[i] / kept[i], hits[i] / wanted)))


def _overall_best_f1(
    samples: Sequence[Sample], results: Sequence[Detections]
) -> OperatingPoint | None:
    verdicts = np.concatenate([judged.verdicts for judged in map(judge, samples, results)])
    scores, counted = (
        np.concatenate([found.scores for found in results]),
        verdicts != Verdict.IGNORED,
    )
    wanted = sum(int((~sample.ignored).sum()) for sample in samples)
    return best_f1(scores[counted], verdicts[counted] == Verdict.RIGHT, wanted)
