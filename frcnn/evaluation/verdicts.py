"""Says of each detection whether it is right and, if not, what kind of mistake it is."""

import enum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from frcnn.core.boxes import box_iou
from frcnn.core.detections import Detections
from frcnn.datasets import Sample

HIT, NEAR = 0.5, 0.1
"""The IoU at which a box is on an object, and that under which it is on the background."""


class Verdict(enum.IntEnum):
    RIGHT = 0
    WRONG_CLASS = 1
    LOOSE = 2
    DUPLICATE = 3
    BACKGROUND = 4
    IGNORED = 5
    """On a crowd or a difficult object."""


class Judged(NamedTuple):
    """`targets` has the labelled box that each detection is about, or -1. `found` marks those that
    some detection is right about."""

    verdicts: NDArray[np.int8]
    targets: NDArray[np.int32]
    found: NDArray[np.bool_]


def judge(sample: Sample, found: Detections) -> Judged:
    """The best detections choose first, as in COCO's AP."""
    verdicts = np.full(len(found), Verdict.BACKGROUND, np.int8)
    targets, taken = np.full(len(found), -1, np.int32), np.zeros(len(sample.boxes), bool)
    for start in range(0, len(found) * bool(len(taken)), 512):  # In parts: a mosaic has thousands.
        part = found[start : start + 512]
        same, iou = part.labels[:, None] == sample.labels, box_iou(part.boxes, sample.boxes)
        iou[:, sample.ignored] = 0
        excused = _on_ignored(part, sample)
        for i in np.flatnonzero((iou.max(1) >= NEAR) | excused).tolist():
            own, other = iou[i] * same[i], iou[i] * ~same[i]
            choices = (
                (Verdict.RIGHT, own * ~taken, HIT),
                (Verdict.IGNORED, own, 0 if excused[i] else 2),
                (Verdict.DUPLICATE, own, HIT),
                (Verdict.WRONG_CLASS, other, HIT),
                (Verdict.LOOSE, own, NEAR),
            )
            for verdict, overlaps, least in choices:
                if overlaps.max() >= least:
                    verdicts[start + i], targets[start + i] = verdict, overlaps.argmax()
                    taken[overlaps.argmax()] |= verdict == Verdict.RIGHT
                    break
    return Judged(verdicts, targets, taken)


def _on_ignored(found: Detections, sample: Sample) -> NDArray[np.bool_]:
    """Whether half of each box lies in an ignored object of its class."""
    boxes, labels = sample.boxes[sample.ignored], sample.labels[sample.ignored]
    low = np.maximum(found.boxes[:, None, :2], boxes[:, :2])
    high = np.minimum(found.boxes[:, None, 2:], boxes[:, 2:])
    own = (found.boxes[:, 2:] - found.boxes[:, :2]).prod(1, keepdims=True)
    inside = 2 * (high - low).clip(0).prod(2) >= own
    return np.asarray((inside & (found.labels[:, None] == labels)).any(1))
