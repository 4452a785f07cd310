"""Which inputs and outputs a graph has, given its spec. docs/graph.md explains each."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from frcnn.core.spec import ModelSpec, Size

Arrays = dict[str, NDArray[Any]]

INVALID = -1.0
"""The score of a row that holds no box."""
OVERFLOWED = 2.0
"""The score of a box for which the network overflowed. It outranks the rest, so it shows first."""


class Status(enum.IntFlag):
    """Why an image's results are not yet the framework's. Zero means that they are."""

    PROPOSALS_UNSETTLED = 1
    DETECTIONS_UNSETTLED = 2
    OVERFLOW = 4
    TOO_MANY_THIN_ROIS = 8
    BOUND_HIT = PROPOSALS_UNSETTLED | DETECTIONS_UNSETTLED | TOO_MANY_THIN_ROIS


class TensorType(NamedTuple):
    shape: tuple[int, ...]
    dtype: type[np.float32] | type[np.int32] | type[np.uint8]


def pixels_name(spec: ModelSpec) -> str:
    return "image" if spec.standalone else "images"


def input_types(spec: ModelSpec, batch: int = 1, size: Size | None = None) -> dict[str, TensorType]:
    """The pixels come first. `size` is their `ModelSpec.fed_size`."""
    height, width = size or spec.fed_size(spec.typical_image_size())
    if spec.standalone:
        return {"image": TensorType((batch, height, width, spec.transform.channels), np.uint8)}
    return {
        "images": TensorType((batch, spec.transform.channels, height, width), np.float32),
        "sizes": TensorType((batch, 2), np.int32),
    } | veto_types(spec, batch)


def veto_types(spec: ModelSpec, batch: int = 1) -> dict[str, TensorType]:
    """The inputs that are zero, unless the host has finished an NMS and marks what that dropped."""
    if spec.standalone:
        return {}
    shapes = {"suppressed": (batch, spec.levels, spec.level_top_n)}
    if spec.has_maps:
        shapes["suppressed_candidates"] = (batch, spec.proposals.top_n, len(spec.class_names))
    return {name: TensorType(shape, np.int32) for name, shape in shapes.items()}


def result_types(spec: ModelSpec, batch: int = 1) -> dict[str, TensorType]:
    """The outputs that the host always reads."""
    found = (batch, spec.detections.top_n)
    return {
        "boxes": TensorType((*found, 4), np.float32),
        "scores": TensorType(found, np.float32),
        "labels": TensorType(found, np.int32),
        "count": TensorType((batch, 1), np.int32),
        "status": TensorType((batch, 1), np.int32),
    }


def map_types(spec: ModelSpec, batch: int = 1) -> dict[str, TensorType]:
    """The heads' maps. The host reads only the rows that hold a detection."""
    found, shapes = (batch, spec.detections.top_n), {}
    if spec.masks:
        shapes["masks"] = TensorType((*found, *spec.masks.size), np.float32)
    if points := spec.keypoints:
        shapes["keypoint_maps"] = TensorType((*found, points.count, *points.size), np.float32)
    return shapes


def detail_types(spec: ModelSpec, batch: int = 1) -> dict[str, TensorType]:
    """What each NMS was given. The host reads these only to finish an NMS that hit a bound."""
    if spec.standalone:
        return {}
    rpn = (batch, spec.levels, spec.level_top_n)
    candidates = (batch, spec.proposals.top_n, len(spec.class_names))
    return {
        "rpn_boxes": TensorType((*rpn, 4), np.float32),
        "rpn_scores": TensorType(rpn, np.float32),
        "candidate_boxes": TensorType((*candidates, 4), np.float32),
        "candidate_scores": TensorType(candidates, np.float32),
    }


def output_types(spec: ModelSpec, batch: int = 1) -> dict[str, TensorType]:
    return result_types(spec, batch) | map_types(spec, batch) | detail_types(spec, batch)


def tensor_types(
    spec: ModelSpec, batch: int = 1, size: Size | None = None
) -> dict[str, TensorType]:
    return input_types(spec, batch, size) | output_types(spec, batch)


def graph_inputs(
    spec: ModelSpec,
    batch: Sequence[tuple[NDArray[Any], Size]],
    vetoes: Arrays | None = None,
) -> Arrays:
    """The inputs, in order, from pre-processed images and their sizes before padding."""
    images, sizes = zip(*batch, strict=True)
    pixels = np.stack(images) if len(images) > 1 else images[0][None]
    if spec.standalone:
        return {"image": pixels}
    zeros = {name: np.zeros(*kind) for name, kind in veto_types(spec, len(batch)).items()}
    return {"images": pixels, "sizes": np.array(sizes, np.int32)} | zeros | (vetoes or {})
