"""The exported graph's inputs and outputs. docs/graph.md explains each."""

import enum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from frcnn.core.spec import ModelSpec, Size

Arrays = dict[str, NDArray[Any]]

INPUTS = ("images", "sizes", "suppressed")
RESULTS = ("boxes", "scores", "labels", "count", "status")
DETAILS = ("rpn_boxes", "rpn_scores", "candidate_boxes", "candidate_scores")
"""What each NMS was given. The host reads these only to finish an NMS that hit a bound."""
OUTPUTS = RESULTS + DETAILS
INVALID = -1.0
"""The score of a row that holds no box."""
OVERFLOWED = 2.0
"""The score of a box for which the network overflowed. It outranks the rest, so it shows first."""


class Status(enum.IntFlag):
    """Why an image's results are not yet torchvision's. Zero means that they are."""

    PROPOSALS_UNSETTLED = 1
    DETECTIONS_UNSETTLED = 2
    OVERFLOW = 4


class TensorType(NamedTuple):
    shape: tuple[int, ...]
    dtype: type[np.float32] | type[np.int32]


def tensor_types(spec: ModelSpec, batch: int, padded: Size) -> dict[str, TensorType]:
    """The shape and type of every input and output."""
    rpn = (batch, spec.levels, spec.level_top_n)
    candidates = (batch, spec.proposals.top_n, len(spec.class_names))
    found = (batch, spec.detections.top_n)
    return {
        "images": TensorType((batch, spec.transform.channels, *padded), np.float32),
        "sizes": TensorType((batch, 2), np.int32),
        "suppressed": TensorType(rpn, np.int32),
        "boxes": TensorType((*found, 4), np.float32),
        "scores": TensorType(found, np.float32),
        "labels": TensorType(found, np.int32),
        "count": TensorType((batch, 1), np.int32),
        "status": TensorType((batch, 1), np.int32),
        "rpn_boxes": TensorType((*rpn, 4), np.float32),
        "rpn_scores": TensorType(rpn, np.float32),
        "candidate_boxes": TensorType((*candidates, 4), np.float32),
        "candidate_scores": TensorType(candidates, np.float32),
    }
