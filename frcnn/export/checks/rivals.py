"""Catches wrong anchor sizes with no labels.

A model scores its own proposals highest when its anchors are those that it was trained with.
"""

import logging
import math
from collections.abc import Sequence

import numpy as np
import torch

from frcnn.core.contract import INVALID
from frcnn.core.errors import FrcnnError
from frcnn.core.settings import as_options
from frcnn.media.images import ImageLike, load_frame
from frcnn.media.inputs import spread
from frcnn.models.anchors import measure
from frcnn.models.faster_rcnn import FasterRCNN
from frcnn.runtime.preprocess import preprocess

_SCALES = (1 / 8, 1 / 4, 1 / 2, 1, 2, 4, 8)
_OWN = _SCALES.index(1)
_PROPOSALS = 50
_MOST_IMAGES = 16
_TOO_LITTLE = 0.1
# Other anchors are called better only if, image by image, they score more than _RATIO times the
# model's own plus _MARGIN, and that lead, summed and divided by the root of the number of images,
# passes _EVIDENCE. On trained models with the right anchors, no set of images reached half of that.
_RATIO, _MARGIN, _EVIDENCE = 1.2, 0.02, 0.12
log = logging.getLogger(__name__)


@torch.no_grad()
def check_anchors(model: FasterRCNN, images: Sequence[ImageLike]) -> None:
    scores = np.array([_scores(model, image) for image in spread(images, _MOST_IMAGES)])
    means = scores.mean(0)
    best = int(means.argmax())
    lead = (scores[:, best] - _RATIO * scores[:, _OWN] - _MARGIN).sum() / math.sqrt(len(scores))
    # A trained model has a peak. Scores that only rise towards one end say nothing of anchors.
    has_peak = 0 < best < len(_SCALES) - 1 and means[best] > _RATIO * means[[0, -1]].max()
    if means[best] < _TOO_LITTLE or not has_peak or (best != _OWN and lead <= _EVIDENCE):
        log.info("The images show too little to judge the anchor sizes.")
    elif best != _OWN:
        given = model.design.settings.anchor_sizes
        likelier = tuple(tuple(size * _SCALES[best] for size in group) for group in given)
        raise FrcnnError(
            f"The anchor sizes look wrong, so nothing was written: the model scores its proposals "
            f"{means[_OWN]:.2f} with them, and {means[best]:.2f} with "
            f"{as_options({'anchor_sizes': likelier})}."
        )


def _scores(model: FasterRCNN, image: ImageLike) -> list[float]:
    """The mean foreground score of the best proposals, with the anchors at each of _SCALES."""
    transform, rpn = model.spec.transform, model.copy_sharing_layers().rpn
    frame = load_frame(image, transform.channels)
    images = torch.from_numpy(preprocess(frame, transform))[None]
    sizes = torch.tensor([transform.resized(frame.size)])
    features = model.features(images)
    logits, deltas = rpn(features)
    grids, own = measure(features), rpn.anchors.cell_anchors
    results = []
    for scale in _SCALES:
        rpn.anchors.cell_anchors = (own * scale).round()
        boxes, scores = rpn.candidates(
            logits, deltas, grids, measure([images]), sizes, 2 * _PROPOSALS
        )
        proposals = rpn.select(boxes, scores, scores > INVALID, _PROPOSALS)
        background = model.roi_heads(features, grids, proposals)[0].softmax(-1)[..., 0]
        results.append(float(((1 - background) * proposals.valid).nan_to_num().mean()))
    return results
