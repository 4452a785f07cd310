"""COCO's average precision, and the confidence threshold with the best F1."""

from collections.abc import Sequence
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
    truths, founds = [], []
    for image, (sample, found) in enumerate(zip(samples, results, strict=True), 1):
        crowd = sample.ignored.astype(int)
        truths += _annotations(image, sample.boxes, sample.labels, area=sample.areas, iscrowd=crowd)
        area = (found.boxes[:, 2:] - found.boxes[:, :2]).prod(1)
        founds += _annotations(image, found.boxes, found.labels, area=area, score=found.scores)

    def coco(annotations: list[dict[str, Any]]) -> Any:
        content = {
            "images": [{"id": i + 1} for i in range(len(samples))],
            "categories": [{"id": label} for label in labels],
            "annotations": [{"id": i, "iscrowd": 0, **a} for i, a in enumerate(annotations, 1)],
        }
        return COCO(content, print_function=_silent)

    evaluator = COCOeval_faster(coco(truths), coco(founds), "bbox", print_function=_silent)
    evaluator.params.maxDets = [cap]
    evaluator.evaluate()
    evaluator.accumulate()
    return labels, np.asarray(evaluator.eval["precision"])[..., -1]


def _annotations(
    image: int, boxes: Floats, labels: NDArray[np.int64], **more: NDArray[Any]
) -> list[dict[str, Any]]:
    xywh = np.concatenate([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], 1)
    columns = {"bbox": xywh, "category_id": labels, **more}
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True), image_id=image) for row in rows]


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
