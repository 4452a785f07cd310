"""Notices class names that were given in the wrong order."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from frcnn.core.boxes import box_iou
from frcnn.core.detections import Detections
from frcnn.datasets.dataset import Dataset

_SURE, _OVERLAP = 0.5, 0.5
_LEAST_BOXES, _LEAST_SHARE = 2, 0.75


def order_that_fits(dataset: Dataset, results: Sequence[Detections]) -> list[str] | None:
    """The model's names in another order, if its sure boxes clearly sit on other classes'
    objects."""
    seen: defaultdict[int, Counter[int]] = defaultdict(Counter)
    for sample, found in zip(dataset.samples, results, strict=True):
        sure = found[found.scores >= _SURE]
        if len(sure) and len(sample.boxes):
            iou = box_iou(sure.boxes, sample.boxes)
            hit = iou.max(1) >= _OVERLAP
            for label, truth in zip(
                sure.labels[hit], sample.labels[iou.argmax(1)[hit]], strict=True
            ):
                seen[int(label)][int(truth)] += 1
    # For each class, the label that finds it most, of those that find little else.
    finders: dict[int, int] = {}
    for label in sorted(seen, key=lambda label: max(seen[label].values())):
        truth, count = seen[label].most_common(1)[0]
        if truth == label or count >= max(_LEAST_BOXES, _LEAST_SHARE * seen[label].total()):
            finders[truth] = label
    meaning = {label: truth for truth, label in finders.items()}
    labels = range(1, len(dataset.class_names) + 1)
    displaced = [x for x in labels if x not in meaning and x in finders]
    if any(seen[label][label] for label in displaced):  # Then the model only confuses the two.
        return None
    unclaimed = [x for x in labels if x in meaning and x not in finders]
    meaning |= dict(zip(displaced, unclaimed, strict=True))
    # One weak class that is mistaken for another says nothing of the order.
    moved = sum(seen[label][truth] for label, truth in meaning.items() if label != truth)
    if moved < 5:
        return None
    return [dataset.class_names[meaning.get(label, label) - 1] for label in labels]
