"""Whether two detectors find the same things."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from PIL import Image

from frcnn.core.boxes import box_iou
from frcnn.core.detections import Detections
from frcnn.core.masks import difference
from frcnn.core.spec import Precision
from frcnn.media.drawing import CONFIDENT, captioned, draw, mark, side_by_side
from frcnn.media.images import ImageLike, load_frame
from frcnn.runtime.detector import Detector


class Predictor(Protocol):
    def predict(self, image: ImageLike) -> Detections: ...


@dataclass(frozen=True)
class Rule:
    """A pair has one label, this much overlap and scores this close.

    Only detections that reach `counted_from`, and their partners, count towards the share.
    Where both sides have masks, those differ in at most `max_mask_gap` of their union. Keypoints
    lie within a pixel. With a `keypoint_reach`, which is a share of the box's diagonal, only the
    strongest is judged: rounding moves those that the model cannot see anywhere.
    """

    min_iou: float
    max_score_gap: float
    min_share: float
    counted_from: float
    max_mask_gap: float = 1.0
    keypoint_reach: float | None = None


RULES: dict[Precision, Rule] = {
    "fp32": Rule(0.99, 0.001, 0.99, 0.0, max_mask_gap=0.01),
    "fp16": Rule(0.9, 0.05, 0.95, 0.5, max_mask_gap=0.15, keypoint_reach=0.05),
    "int8": Rule(0.5, 0.15, 0.85, 0.5, max_mask_gap=0.5, keypoint_reach=0.2),
}


@dataclass(frozen=True)
class Comparison:
    """One image's result. `missing` and `extra` are the counted detections with no partner."""

    expected: Detections
    found: Detections
    pairs: int
    missing: Detections
    extra: Detections
    lowest_iou: float
    largest_score_gap: float

    @property
    def counted(self) -> int:
        return self.pairs + max(len(self.missing), len(self.extra))

    @property
    def badness(self) -> tuple[int, float]:
        return self.counted - self.pairs, 1 - self.lowest_iou


def compare(expected: Detections, found: Detections, rule: Rule) -> Comparison:
    iou = box_iou(expected.boxes, found.boxes)
    # Two boxes with no area, which MMDetection keeps, overlap nothing.
    iou[(iou == 0) & (np.abs(expected.boxes[:, None] - found.boxes) < 0.01).all(2)] = 1
    gap = np.abs(expected.scores[:, None] - found.scores)
    allowed = expected.labels[:, None] == found.labels
    allowed &= (iou >= rule.min_iou) & (gap <= rule.max_score_gap)
    partners: dict[int, int] = {}
    taken: set[int] = set()
    for i, j in np.argwhere(allowed)[np.argsort(-iou[allowed], kind="stable")].tolist():
        if i not in partners and j not in taken and _shapes_agree(expected[i], found[j], rule):
            partners[i] = j
            taken.add(j)
    rows, columns = np.array(list(partners.items()), np.intp).reshape(-1, 2).T
    missing, extra = (side.scores >= rule.counted_from for side in (expected, found))
    counts = missing[rows] | extra[columns]
    missing[rows] = extra[columns] = False
    return Comparison(
        expected,
        found,
        int(counts.sum()),
        expected[missing],
        found[extra],
        float(iou[rows, columns][counts].min(initial=1)),
        float(gap[rows, columns][counts].max(initial=0)),
    )


def _shapes_agree(a: Detections, b: Detections, rule: Rule) -> bool:
    """Whether two single detections have the same mask and keypoints."""
    if a.masks and b.masks and difference(a.masks.patch(0), b.masks.patch(0)) > rule.max_mask_gap:
        return False
    if a.keypoints is None or b.keypoints is None:
        return True
    if a.keypoints.shape != b.keypoints.shape:
        return False
    gaps = np.abs(a.keypoints - b.keypoints)[0, :, :2].max(1)
    if rule.keypoint_reach is None:
        return bool(gaps.max() <= 1)
    diagonal = np.hypot(*(a.boxes[0, 2:] - a.boxes[0, :2]))
    return bool(gaps[a.keypoints[0, :, 2].argmax()] <= 1 + rule.keypoint_reach * diagonal)


@dataclass
class Agreement:
    """The comparisons of many images, summed, with the worst few kept."""

    rule: Rule
    keep: int = 5
    images: int = 0
    pairs: int = 0
    counted: int = 0
    lowest_iou: float = 1.0
    largest_score_gap: float = 0.0
    also_compared: str = ""
    worst: list[tuple[ImageLike, Comparison]] = field(default_factory=list)

    def add(self, image: ImageLike, expected: Detections, found: Detections) -> None:
        result = compare(expected, found, self.rule)
        self.images += 1
        both = (
            x
            for x in ("masks", "keypoints")
            if all(getattr(side, x) is not None for side in (expected, found))
        )
        self.also_compared = " and ".join(both) or self.also_compared
        self.pairs += result.pairs
        self.counted += result.counted
        self.lowest_iou = min(self.lowest_iou, result.lowest_iou)
        self.largest_score_gap = max(self.largest_score_gap, result.largest_score_gap)
        ranked = sorted([*self.worst, (image, result)], key=lambda x: x[1].badness, reverse=True)
        self.worst = ranked[: self.keep]

    @property
    def share(self) -> float | None:
        """None if there was nothing to compare."""
        return self.pairs / self.counted if self.counted else None

    @property
    def holds(self) -> bool:
        return self.share is not None and self.share >= self.rule.min_share

    def summary(self) -> str:
        scoring = f" that score {self.rule.counted_from} or more" if self.rule.counted_from else ""
        images = f"{self.images} image{'s' * (self.images != 1)}"
        if self.share is None:
            return (
                f"There are no detections{scoring} in {images} on either side: that proves nothing"
            )
        shapes = f", with their {self.also_compared}," if self.also_compared else ""
        return (
            f"{self.pairs} of {self.counted} detections{scoring}{shapes} match in {images} "
            f"({self.share:.1%}; {self.rule.min_share:.0%} must)"
        )

    def details(self) -> Iterator[str]:
        if self.pairs:
            yield (
                f"Among the pairs, the lowest IoU is {self.lowest_iou:.5f} and the largest score "
                f"difference {self.largest_score_gap:.5f}."
            )
        for image, result in self.worst:
            for verdict, alone in (("missing", result.missing), ("extra", result.extra)):
                if len(alone):
                    box = ", ".join(f"{x:.1f}" for x in alone.boxes[0])
                    best = f"{alone.names[0]} {alone.scores[0]:.3f} at ({box})"
                    yield f"{image}: {len(alone)} {verdict}, the strongest being {best}"


def draw_comparison(image: ImageLike, comparison: Comparison, names: Sequence[str]) -> Image.Image:
    """What was expected on the left, and what was found on the right, under their `names`.

    Detections with no partner are ringed in red, and then only those are labelled.
    """
    frame, pictures = load_frame(image), []
    sides = ((comparison.expected, comparison.missing), (comparison.found, comparison.extra))
    for name, (found, alone) in zip(names, sides, strict=True):
        picture = draw(
            frame, found, label_from=CONFIDENT if comparison.pairs == comparison.counted else 2
        )
        mark(picture, alone.boxes)
        caption = f"{name}: {len(alone)} only here, in red" if len(alone) else name
        pictures.append(captioned(draw(picture, alone, label_from=0), caption))
    return side_by_side(*pictures)


def measure_agreement(
    reference: Predictor,
    candidate: Predictor,
    images: Iterable[ImageLike],
    precision: Precision,
    *,
    keep: int = 5,
) -> Agreement:
    agreement = Agreement(RULES[precision], keep)
    for image in images:
        agreement.add(image, reference.predict(image), candidate.predict(image))
    return agreement


def bounds_report(detector: Detector, images: int) -> str | None:
    """How often NMS fell short on that many `images`, where nothing can finish it."""
    if not (detector.spec.standalone and detector.spec.target == "gpu"):
        return None
    cure = " A higher --nms-bounds raises them." if detector.bounds_hit else ""
    return f"NMS hit its bounds in {detector.bounds_hit} of {images} images.{cure}"


def distance(expected: Detections, found: Detections) -> float:
    """How far the expected detections are from their nearest, weighted by their scores."""
    likeness = box_iou(expected.boxes, found.boxes) * (expected.labels[:, None] == found.labels)
    likeness *= 1 - np.abs(expected.scores[:, None] - found.scores)
    return float(expected.scores**2 @ (1 - likeness.max(1, initial=0)))
