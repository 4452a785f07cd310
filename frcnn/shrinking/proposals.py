"""Finds how few proposals a model needs on the user's images."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from frcnn.core.detections import Detections
from frcnn.core.errors import FrcnnError
from frcnn.core.settings import Overrides
from frcnn.core.spec import Size
from frcnn.evaluation.agreement import distance
from frcnn.models.build import with_settings, without_maps
from frcnn.models.faster_rcnn import FasterRCNN

_COUNTS = (100, 150, 200, 300, 500)
_MOST_CHANGE = 0.02
_FOR_EACH_OBJECT = 4
"""Later images may be more crowded than these."""


@torch.no_grad()
def fewest_proposals(model: FasterRCNN, images: Iterable[tuple[Tensor, Size]]) -> Overrides:
    """Settings with which its detections barely change. Refuses images in which it finds
    nothing."""
    model = without_maps(model)
    settings = model.design.settings
    choices = [
        {"proposals": count, "level_proposals": min(settings.level_proposals, 2 * count)}
        for count in _COUNTS
        if count < model.spec.proposals.top_n
    ]
    variants = [with_settings(model, choice) for choice in choices]
    changes, total, most_objects = np.zeros(len(choices)), 0.0, 0
    for image, size in images:
        features = model.features(image[None])
        expected, *others = (_detect(x, features, image, size) for x in (model, *variants))
        changes += [distance(expected, found) for found in others]
        total += float(expected.scores @ expected.scores)
        most_objects = max(most_objects, int((expected.scores >= 0.5).sum()))
    if not most_objects:
        raise FrcnnError(
            "The model finds nothing in these images with a score of 0.5, so they cannot show "
            "what to keep: give images like those that it will run on."
        )
    for choice, change in zip(choices, changes, strict=True):
        if (
            change <= _MOST_CHANGE * total
            and choice["proposals"] >= _FOR_EACH_OBJECT * most_objects
        ):
            return choice
    return {}


def _detect(model: FasterRCNN, features: list[Tensor], image: Tensor, size: Size) -> Detections:
    sizes = torch.tensor([size], device=image.device)
    suppressed = sizes.new_zeros(1, model.spec.levels, model.spec.level_top_n)
    outputs = model.detect(features, image[None], sizes, suppressed)
    boxes, scores, labels = (x[0, : int(outputs.count)].cpu().numpy() for x in outputs[:3])
    return Detections(boxes, scores, labels, size, model.spec.class_names)
