"""Measures a slimmed model against its original, on images that it never saw."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from frcnn.core.detections import Detections
from frcnn.core.outputs import Output
from frcnn.datasets.dataset import Dataset
from frcnn.evaluation.accuracy import average_precision
from frcnn.evaluation.agreement import RULES, Agreement
from frcnn.evaluation.latency import median_latency
from frcnn.evaluation.plots import chart
from frcnn.evaluation.shape_accuracy import compacted, keypoint_accuracy, mask_accuracy
from frcnn.models.faster_rcnn import FasterRCNN
from frcnn.runtime.detector import Detector
from frcnn.shrinking.work import work_by_layer
from frcnn.sources.torch_detector import torch_detector

_PARTS = {
    "backbone.fpn": "FPN",
    "backbone": "backbone",
    "rpn": "RPN head",
    "roi_heads.box": "box head",
    "roi_heads.mask": "mask head",
    "roi_heads.keypoint": "keypoint head",
}
_LOSS_NAMES = ("objectness", "proposal boxes", "classes", "boxes")


@dataclass(frozen=True)
class Figures:
    """`multiply_adds` is by part, for a 4:3 photo. `ms` is in PyTorch, from pixels to boxes.

    `aps` has "AP" for the boxes, and "mask AP" and "keypoint AP" where they can be measured.
    """

    multiply_adds: dict[str, int]
    proposals: int
    ms: float
    aps: dict[str, float | None]
    found: list[Detections] = field(repr=False)


def measure_model(
    model: FasterRCNN, images: Sequence[Path], validation: Dataset | None, device: str
) -> Figures:
    parts = dict.fromkeys(_PARTS.values(), 0)
    for name, work in work_by_layer(model).items():
        parts[next(part for x, part in _PARTS.items() if name.startswith(x))] += work.multiply_adds
    with torch_detector(model, device=device) as detector:
        found, ms = detector.predict_batch(images), median_latency(detector, images)
        aps = _aps(detector, validation) if validation else {}
    used = {part: count for part, count in parts.items() if count}
    return Figures(used, model.spec.proposals.top_n, ms, aps, found)


def _aps(detector: Detector, data: Dataset) -> dict[str, float | None]:
    spec, samples = detector.spec, data.samples
    results = list(map(compacted, detector.stream([sample.path for sample in samples])))
    shapes = {
        "mask AP": spec.masks and mask_accuracy(samples, results, spec.detections.top_n),
        "keypoint AP": spec.keypoints and keypoint_accuracy(samples, results),
    }
    measured = {name: aps["AP"] for name, aps in shapes.items() if aps}
    return {"AP": average_precision(samples, results), **measured}


def describe_agreement(before: Figures, after: Figures) -> str:
    agreement = Agreement(RULES["int8"])
    for pair in zip(before.found, after.found, strict=True):
        agreement.add(None, *pair)
    if agreement.share is None:
        return f"Neither model found anything sure in the {agreement.images} held-out images."
    rule = agreement.rule
    shapes = f", with alike {agreement.also_compared}" if agreement.also_compared else ""
    return (
        f"It is a different model. On {agreement.images} held-out images, {agreement.pairs} of "
        f"{agreement.counted} detections that score {rule.counted_from} or more "
        f"({agreement.share:.1%}) have a counterpart in the other model: the same class, an IoU of "
        f"{rule.min_iou}, and a score within {rule.max_score_gap}{shapes}."
    )


def plot_slimming(
    output: Output, before: Figures, after: Figures, losses: Mapping[int, tuple[float, ...]]
) -> None:
    with chart(output, panels=2 if losses else 1, size=(5, 3.5)) as (left, *others):
        ends = np.zeros(2)
        for part in before.multiply_adds:
            widths = np.array([x.multiply_adds[part] / 1e9 for x in (before, after)])
            left.barh(["original", "slimmed"], widths, left=ends, label=part)
            ends += widths
        left.set(xlabel="Multiply-adds an image, in billions", ylim=(1.6, -0.6))
        left.legend(loc="lower right")
        for right in others:
            heads = [part for part in ("mask head", "keypoint head") if part in after.multiply_adds]
            right.plot(list(losses), list(losses.values()), label=[*_LOSS_NAMES, *heads])
            right.set(xlabel="Step", title="Difference from the original", ylim=(0, None))
            right.legend()
