"""Turns a graph's outputs into detections, and finishes on the host any NMS that hit a bound."""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from frcnn.core.boxes import Floats, greedy_nms, rescale
from frcnn.core.contract import INVALID, Arrays, Status, map_types, veto_types
from frcnn.core.detections import Detections
from frcnn.core.errors import FrcnnError
from frcnn.core.keypoints import find_keypoints
from frcnn.core.masks import Masks
from frcnn.core.spec import ModelSpec, Size

Indices = NDArray[np.int64]
RunBatch = Callable[[Arrays | None], Arrays]
"""Runs one batch with these of the contract's vetoes, and zeros for the others."""


def run_until_settled(run: RunBatch, spec: ModelSpec) -> Arrays:
    """The batch's outputs, with the proposals settled. Most batches need just the one run.

    If there are heads, the detections are settled too, since only the graph can give their maps.
    No two of an NMS's survivors overlap, so the graph's own then settles in its first round.
    """
    outputs, vetoes = run(None), Arrays()
    for flag, name, survivors in (
        (Status.PROPOSALS_UNSETTLED, "suppressed", _kept_proposals),
        (Status.TOO_MANY_THIN_ROIS, "suppressed", partial(_winning_proposals, run)),
        (Status.DETECTIONS_UNSETTLED, "suppressed_candidates", _kept_candidates),
    ):
        unsettled = np.flatnonzero(outputs["status"] & flag.value)
        if len(unsettled) and (kind := veto_types(spec, len(outputs["status"])).get(name)):
            veto = vetoes.setdefault(name, np.zeros(*kind))
            for i in unsettled.tolist():
                veto[i] = 1
                veto[i][survivors(outputs, i, spec)] = 0
            outputs = run(vetoes)
    return outputs


def _winning_proposals(
    run: RunBatch, outputs: Arrays, i: int, spec: ModelSpec
) -> tuple[Indices, Indices]:
    """The levels and rows of those that give the detections, which alone give the same ones.

    The proposals are classified a few at a time: as many as would fit if all were thin.
    """
    levels, rows = _kept_proposals(outputs, i, spec)
    boxes, scores = [], []
    for start in range(0, len(rows), spec.thin_rois):
        few, veto = (
            slice(start, start + spec.thin_rois),
            np.ones(outputs["rpn_scores"].shape, np.int32),
        )
        veto[i, levels[few], rows[few]] = 0
        own = run({"suppressed": veto})
        boxes.append(own["candidate_boxes"][i, : len(rows[few])])
        scores.append(own["candidate_scores"][i, : len(rows[few])])
    winners, _ = _final_nms(np.concatenate(boxes), np.concatenate(scores), spec)
    return levels[winners], rows[winners]


def _kept_proposals(outputs: Arrays, i: int, spec: ModelSpec) -> tuple[Indices, Indices]:
    """Their levels and rows."""
    boxes, scores = outputs["rpn_boxes"][i], outputs["rpn_scores"][i]
    kept = greedy_nms(boxes, scores, spec.proposals.nms_threshold, spec.proposals.top_n)
    return np.divmod(kept, scores.shape[1])


def _kept_candidates(outputs: Arrays, i: int, spec: ModelSpec) -> tuple[Indices, Indices]:
    return _final_nms(outputs["candidate_boxes"][i], outputs["candidate_scores"][i], spec)


def read_detections(outputs: Arrays, i: int, spec: ModelSpec, size: Size) -> Detections:
    """Those of image `i`, in the pixels of the original, which has that `size`."""
    boxes, scores, labels = _read_image(outputs, i, spec)
    resized, masks, keypoints = spec.transform.resized(size), None, None
    if spec.standalone:
        # Rounded, so that a box on the picture's edge comes back to the very edge.
        inner = rescale(boxes, size, resized).round(3)
    else:
        inner, boxes = boxes, rescale(boxes, resized, size)
    if spec.masks:
        masks = Masks.from_maps(outputs["masks"][i, : len(boxes)], boxes, size, spec.masks.pasting)
    if spec.keypoints:
        keypoints = find_keypoints(outputs["keypoint_maps"][i, : len(boxes)], inner)
        keypoints[..., :2] *= rescale(np.ones(4, np.float32), resized, size)[:2]
    return Detections(boxes, scores, labels, size, spec.class_names, masks, keypoints)


def _read_image(
    outputs: Arrays, i: int, spec: ModelSpec
) -> tuple[Floats, Floats, NDArray[np.int64]]:
    """Image `i`'s boxes, as the graph gives them, with their scores and labels."""
    status = int(outputs["status"][i, 0])
    count = int(outputs["count"][i, 0])
    maps = (outputs[name][i, :count] for name in map_types(spec))
    if status & Status.OVERFLOW.value or not all(np.isfinite(x.sum()) for x in maps):
        advice = "check its weights" if spec.precision == "fp32" else "export it in fp32"
        raise FrcnnError(f"The {spec.precision} network overflowed on this image: {advice}.")
    if status & Status.DETECTIONS_UNSETTLED.value and not (spec.standalone or spec.has_maps):
        return select_detections(
            outputs["candidate_boxes"][i], outputs["candidate_scores"][i], spec
        )
    labels = outputs["labels"][i, :count].astype(np.int64)
    return outputs["boxes"][i, :count], outputs["scores"][i, :count], labels


def select_detections(
    boxes: Floats, scores: Floats, spec: ModelSpec
) -> tuple[Floats, Floats, NDArray[np.int64]]:
    """The final threshold and NMS, on (proposals, classes) candidates."""
    rows, classes = _final_nms(boxes, scores, spec)
    if spec.detections.drops_empty:
        has_area = (boxes[rows, classes, 2:] > boxes[rows, classes, :2]).all(1)
        rows, classes = rows[has_area], classes[has_area]
    return boxes[rows, classes], scores[rows, classes], classes + 1


def _final_nms(boxes: Floats, scores: Floats, spec: ModelSpec) -> tuple[Indices, Indices]:
    """The survivors' rows and classes."""
    settings = spec.detections
    scores = np.where(scores > settings.score_threshold, scores, np.float32(INVALID)).T
    kept = greedy_nms(boxes.transpose(1, 0, 2), scores, settings.nms_threshold, settings.top_n)
    classes, rows = np.divmod(kept, scores.shape[1])
    return rows, classes
