"""Gets torchvision's answer from a graph whose NMS has bounds, by finishing it on the host."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from frcnn.core.boxes import Floats, greedy_nms
from frcnn.core.contract import INVALID, Arrays, Status
from frcnn.core.errors import FrcnnError
from frcnn.core.spec import ModelSpec

RunBatch = Callable[[NDArray[np.int32] | None], Arrays]
"""Runs one batch with this `suppressed` input, or with zeros."""


def run_until_settled(run: RunBatch, spec: ModelSpec) -> Arrays:
    """The batch's outputs, with the proposals settled. Most batches need just the one run."""
    outputs = run(None)
    unsettled = np.flatnonzero(outputs["status"] & Status.PROPOSALS_UNSETTLED.value)
    if spec.standalone or not len(unsettled):
        return outputs
    suppressed = np.zeros(outputs["rpn_scores"].shape, np.int32)
    for i in unsettled:
        boxes, scores = outputs["rpn_boxes"][i], outputs["rpn_scores"][i]
        kept = greedy_nms(boxes, scores, spec.proposals.nms_threshold, spec.proposals.top_n)
        # No two survivors overlap, so the graph's NMS now settles in its first round.
        suppressed[i] = 1
        suppressed[i].flat[kept] = 0
    return run(suppressed)


def read_image(
    outputs: Arrays, i: int, spec: ModelSpec
) -> tuple[Floats, Floats, NDArray[np.int64]]:
    """Image `i`'s boxes, as the graph gives them, with their scores and labels."""
    status = int(outputs["status"][i, 0])
    if status & Status.OVERFLOW.value:
        advice = "check its weights" if spec.precision == "fp32" else "export it in fp32"
        raise FrcnnError(f"The {spec.precision} network overflowed on this image: {advice}.")
    if status & Status.DETECTIONS_UNSETTLED.value and not spec.standalone:
        return select_detections(
            outputs["candidate_boxes"][i], outputs["candidate_scores"][i], spec
        )
    count = int(outputs["count"][i, 0])
    labels = outputs["labels"][i, :count].astype(np.int64)
    return outputs["boxes"][i, :count], outputs["scores"][i, :count], labels


def select_detections(
    boxes: Floats, scores: Floats, spec: ModelSpec
) -> tuple[Floats, Floats, NDArray[np.int64]]:
    """The final threshold and NMS, on (proposals, classes) candidates."""
    settings = spec.detections
    boxes = boxes.transpose(1, 0, 2)
    scores = np.where(scores > settings.score_threshold, scores, np.float32(INVALID)).T
    kept = greedy_nms(boxes, scores, settings.nms_threshold, settings.top_n)
    classes, rows = np.divmod(kept, scores.shape[1])
    return boxes[classes, rows], scores[classes, rows], classes + 1
