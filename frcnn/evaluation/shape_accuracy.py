"""COCO's average precision for masks and for keypoints."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from frcnn.core.detections import Detections
from frcnn.core.errors import FrcnnError
from frcnn.core.masks import Masks, coco_masks
from frcnn.datasets import Sample
from frcnn.evaluation.accuracy import Annotations, coco_precision, summarised

_KEYPOINT_CAP = 20
_COCO_KEYPOINTS, _USUAL_SIGMA = 17, 0.05
ByLabel = defaultdict[int, Annotations]
log = logging.getLogger(__name__)


def compacted(found: Detections) -> Detections:
    """With its masks as run lengths, which for a whole dataset take a fraction of the memory."""
    if found.masks is None:
        return found
    masks = map(found.masks.run_lengths, range(len(found)))
    return replace(found, masks=Masks.from_run_lengths(masks, found.image_size))


def mask_accuracy(
    samples: Sequence[Sample], results: Sequence[Detections], cap: int
) -> dict[str, float | None] | None:
    """None if no mask is labelled. An object that has only a box is neither found nor missed."""
    truths, founds = ByLabel(list), ByLabel(list)
    for image, (sample, found) in enumerate(zip(samples, results, strict=True), 1):
        for i, label in enumerate(sample.labels.tolist()):
            truth, mask = _truth(image, sample, i), sample.shapes and sample.shapes.mask(i)
            if not mask:
                mask = coco_masks().frPyObjects(np.array([truth["bbox"]]), *sample.size)[0]
                truth["iscrowd"] = 1
            truths[label].append(truth | {"segmentation": mask})
        for i, label in enumerate(found.labels.tolist()):
            assert found.masks
            mask = found.masks.run_lengths(i)
            shape = {"segmentation": mask, "area": float(coco_masks().area(mask))}
            founds[label].append(_found(image, found, i) | shape)
    precision = _precision(truths, founds, "segm", cap)
    return None if precision is None else summarised(precision)


def keypoint_accuracy(
    samples: Sequence[Sample], results: Sequence[Detections], sigmas: Sequence[float] | None = None
) -> dict[str, float | None] | None:
    """None if no point is labelled. `sigmas` say how exactly each can be placed, as COCO's do."""
    assert results[0].keypoints is not None
    count = results[0].keypoints.shape[1]
    if sigmas and len(sigmas) != count:
        raise FrcnnError(f"The model has {count} keypoints, and {len(sigmas)} sigmas were given.")
    truths, founds = ByLabel(list), ByLabel(list)
    for image, (sample, found) in enumerate(zip(samples, results, strict=True), 1):
        for i, label in enumerate(sample.labels.tolist()):
            points = sample.shapes.keypoints(i, count) if sample.shapes else np.zeros((count, 3))
            shape = {"keypoints": points.ravel().tolist(), "num_keypoints": sum(points[:, 2] > 0)}
            truths[label].append(_truth(image, sample, i) | shape)
        for i, label in enumerate(found.labels.tolist()):
            assert found.keypoints is not None
            points = found.keypoints[i]
            area = float(np.ptp(points[:, :2], axis=0).prod())
            shape = {"keypoints": points.ravel().tolist(), "area": area}
            founds[label].append(_found(image, found, i) | shape)
    is_guess = not sigmas and count != _COCO_KEYPOINTS
    settings = (
        {"kpt_oks_sigmas": list(sigmas or [_USUAL_SIGMA] * count)} if sigmas or is_guess else {}
    )
    precision = _precision(truths, founds, "keypoints", _KEYPOINT_CAP, **settings)
    if precision is None:
        return None
    if is_guess:
        log.info("Every keypoint has a sigma of %g: --keypoint-sigmas sets them.", _USUAL_SIGMA)
    return summarised(precision, ("medium", "large"))


def _truth(image: int, sample: Sample, i: int) -> dict[str, Any]:
    facts = {"area": float(sample.areas[i]), "iscrowd": int(sample.ignored[i])}
    return {"image_id": image, "bbox": _xywh(sample.boxes[i].tolist()), **facts}


def _found(image: int, found: Detections, i: int) -> dict[str, Any]:
    box = _xywh(found.boxes[i].tolist())
    return {"image_id": image, "bbox": box, "score": float(found.scores[i])}


def _xywh(box: list[float]) -> list[float]:
    x1, y1, x2, y2 = box
    return [x1, y1, x2 - x1, y2 - y1]


def _precision(truths: ByLabel, founds: ByLabel, kind: str, cap: int, **settings: Any) -> Any:
    """By IoU, recall, label and size, or None if no label has an object that counts."""
    columns = [
        coco_precision(own, founds[label], kind, cap, **settings)
        for label, own in truths.items()
        if any(not item["iscrowd"] and item.get("num_keypoints", 1) for item in own)
    ]
    return np.stack(columns, 2) if columns else None
