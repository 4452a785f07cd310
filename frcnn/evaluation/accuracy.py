"""COCO's average precision, and the confidence threshold with the best F1."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster
from numpy.typing import NDArray

from frcnn.core.boxes import Floats, box_iou
from frcnn.core.detections import Detections
from frcnn.core.errors import FrcnnError
from frcnn.datasets import Dataset, Sample

COCO_CAP = 100
"""How many detections of a class in an image COCO counts."""


@dataclass(frozen=True)
class OperatingPoint:
    """Over all classes, at an IoU of 0.5, keeping scores of at least `conf`."""

    conf: float
    f1: float
    precision: float
    recall: float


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
    sizes = {"AP_small": 1, "AP_medium": 2, "AP_large": 3}
    ap = {
        "AP": _mean(precision[..., 0]),
        "AP50": _mean(precision[0, ..., 0]),
        "AP75": _mean(precision[5, ..., 0]),
        **{name: _mean(precision[..., i]) for name, i in sizes.items()},
    }
    columns = {
        dataset.class_names[label - 1]: precision[:, :, i, 0] for i, label in enumerate(labels)
    }
    return Accuracy(
        ap,
        {name: _mean(values) or 0.0 for name, values in columns.items()},
        {name: values[0] for name, values in columns.items()},
        _best_f1(dataset.samples, results),
        len(dataset),
        sum(int(np.bincount(found.labels).max(initial=0)) > cap for found in results),
    )


def average_precision(samples: Sequence[Sample], results: Sequence[Detections]) -> float:
    """AP alone, with no cap but the model's."""
    cap = max(COCO_CAP, *map(len, results))
    return _mean(_precision(samples, results, cap)[1][..., 0]) or 0.0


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
    images = np.union1d(truths[:, 0], founds[:, 0]).astype(int).tolist()

    def coco(rows: Floats, last_column: str, kind: type) -> Any:
        annotations = [
            {"id": i, "image_id": int(image), "category_id": 1, "bbox": box, "area": area}
            | {"iscrowd": 0, last_column: kind(last)}
            for i, (image, *box, area, last) in enumerate(rows.tolist(), 1)
        ]
        content = {"images": [{"id": i} for i in images], "categories": [{"id": 1}]}
        return COCO(content | {"annotations": annotations}, print_function=_silent)

    sides = coco(truths, "iscrowd", int), coco(founds, "score", float)
    evaluator = COCOeval_faster(*sides, "bbox", print_function=_silent)
    evaluator.params.maxDets = [cap]
    evaluator.evaluate()
    evaluator.accumulate()
    return np.asarray(evaluator.eval["precision"])[:, :, 0, :, -1]


def _silent(*_: Any, **__: Any) -> None:
    pass


def _mean(precision: NDArray[np.float64]) -> float | None:
    known = precision[precision > -1]
    return 100 * float(known.mean()) if known.size else None


def _best_f1(samples: Sequence[Sample], results: Sequence[Detections]) -> OperatingPoint | None:
    judged = [pair for s, found in zip(samples, results, strict=True) for pair in _judge(s, found)]
    if not any(right for _, right in judged):
        return None
    scores, right = np.array(sorted(judged, reverse=True)).T
    hits, kept = right.cumsum(), np.arange(1, len(right) + 1)
    wanted = sum(int((~sample.ignored).sum()) for sample in samples)
    # A threshold cannot part equal scores.
    f1 = np.where(np.append(scores[1:] < scores[:-1], True), 2 * hits / (kept + wanted), 0)
    i = int(f1.argmax())
    return OperatingPoint(*map(float, (scores[i], f1[i], hits[i] / kept[i], hits[i] / wanted)))


def _judge(sample: Sample, found: Detections) -> list[tuple[float, bool]]:
    """Each detection's score and whether it is right, leaving out those on ignored objects."""
    same = found.labels[:, None] == sample.labels
    iou = box_iou(found.boxes, sample.boxes) * same
    low = np.maximum(found.boxes[:, None, :2], sample.boxes[:, :2])
    high = np.minimum(found.boxes[:, None, 2:], sample.boxes[:, 2:])
    own = (found.boxes[:, 2:] - found.boxes[:, :2]).prod(1, keepdims=True)
    excused = (same & sample.ignored & (2 * (high - low).clip(0).prod(2) >= own)).any(1)
    iou[:, sample.ignored] = 0
    judged = []
    for row, score, excuse in zip(iou, found.scores.tolist(), excused, strict=True):
        if right := bool(row.max(initial=0) >= 0.5):
            iou[:, row.argmax()] = 0
        if right or not excuse:
            judged.append((score, right))
    return judged
