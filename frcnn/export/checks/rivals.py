"""Catches wrong anchor sizes, input sizes and normalisations, with no labels.

A model scores its own proposals highest with the settings that it was trained with.
"""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from frcnn.core.contract import INVALID
from frcnn.core.errors import FrcnnError
from frcnn.core.settings import Overrides, as_options, scaled
from frcnn.evaluation.suspects import NORMALISATIONS
from frcnn.media.images import ImageLike, load_frame
from frcnn.media.inputs import spread
from frcnn.models.anchors import measure
from frcnn.models.build import with_settings
from frcnn.models.faster_rcnn import FasterRCNN
from frcnn.runtime.preprocess import preprocess
from frcnn.sources.source import Source

_ANCHOR_SCALES = (1 / 8, 1 / 4, 1 / 2, 1, 2, 4, 8)
_OWN = _ANCHOR_SCALES.index(1)
_PROPOSALS = 50
_MOST_IMAGES, _IMAGES_FOR_INPUTS = 16, 6
_TOO_LITTLE = 0.1
_LARGEST_SHORT_SIDE = 1200
# A rival is called better only if, image by image, it scores more than a ratio times the model's
# own plus _MARGIN, and that lead, summed and divided by the root of the number of images, passes
# _EVIDENCE. On trained models with the right anchors, no set of images reached half of that.
_ANCHOR_RATIO, _INPUT_RATIO, _MARGIN, _EVIDENCE = 1.2, 1.25, 0.02, 0.12
log = logging.getLogger(__name__)


class _Rival(NamedTuple):
    what: str
    overrides: Overrides
    own: NDArray[np.float64]
    """The model's own score on each image."""
    scores: NDArray[np.float64]
    ratio: float

    @property
    def is_clearly_better(self) -> bool:
        lead = (self.scores - self.ratio * self.own - _MARGIN).sum() / math.sqrt(len(self.own))
        return bool(lead > _EVIDENCE and self.scores.mean() >= _TOO_LITTLE)

    @property
    def gain(self) -> float:
        return float((self.scores - self.own).mean())


@torch.no_grad()
def check_against_rivals(source: Source, images: Sequence[ImageLike]) -> None:
    """The input's settings are in doubt only where the user had to supply them."""
    rivals = list(_anchor_rival(source.model, spread(images, _MOST_IMAGES)))
    if source.is_guessed:
        rivals += _input_rivals(source.model, spread(images, _IMAGES_FOR_INPUTS))
    if better := [rival for rival in rivals if rival.is_clearly_better]:
        # An input twice as large looks like anchors half as large, but only one cure is the best.
        best = max(better, key=lambda rival: rival.gain)
        raise FrcnnError(
            f"The {best.what} wrong, so nothing was written: the model scores its proposals "
            f"{best.own.mean():.2f} as it is, and {best.scores.mean():.2f} with "
            f"{as_options(best.overrides)}."
        )


def _anchor_rival(model: FasterRCNN, images: Sequence[ImageLike]) -> Iterator[_Rival]:
    scores = np.array([_scores(model, image, _ANCHOR_SCALES) for image in images])
    means = scores.mean(0)
    best = int(means.argmax())
    # A trained model has a peak. Scores that only rise towards one end say nothing of anchors.
    has_peak = 0 < best < len(means) - 1 and means[best] > _ANCHOR_RATIO * means[[0, -1]].max()
    sizes = {"anchor_sizes": scaled(model.design.settings.anchor_sizes, _ANCHOR_SCALES[best])}
    rival = _Rival("anchor sizes look", sizes, scores[:, _OWN], scores[:, best], _ANCHOR_RATIO)
    if has_peak and rival.is_clearly_better:
        yield rival
    elif not (has_peak and best == _OWN and means[best] >= _TOO_LITTLE):
        log.info("The images show too little to judge the anchor sizes.")


def _input_rivals(model: FasterRCNN, images: Sequence[ImageLike]) -> Iterator[_Rival]:
    settings = model.design.settings
    own = np.array([_scores(model, image)[0] for image in images])

    def rival(what: str, overrides: Overrides) -> _Rival:
        scores = own * 0
        with suppress(FrcnnError):  # Such as three means for one channel, or too large a size.
            changed = with_settings(model, overrides)
            scores = np.array([_scores(changed, image)[0] for image in images])
        return _Rival(what, overrides, own, scores, _INPUT_RATIO)

    for overrides in NORMALISATIONS:
        if overrides["image_std"] != settings.image_std:
            yield rival("normalisation looks", overrides)
    if not (settings.resize and settings.min_size):
        return
    for step in (0.5**0.5, 2**0.5):  # Each way, until the score falls.
        peak = None
        for factor in (step, step**2, step**3, step**4):
            short = max(round(settings.min_size * factor / 32), 1) * 32
            if short > _LARGEST_SHORT_SIDE:
                break
            long = round(settings.max_size * short / settings.min_size)
            tried = rival("input size looks", {"min_size": short, "max_size": long})
            best = (peak.scores if peak else own).mean()
            if tried.scores.mean() > best:
                peak = tried
            elif not peak:
                break
            elif tried.scores.mean() < 0.9 * best:
                # Only a true peak counts: some models simply find more in a larger input.
                yield peak
                break


def _scores(model: FasterRCNN, image: ImageLike, scales: Sequence[float] = (1,)) -> list[float]:
    """The mean foreground score of the best proposals, with the anchors at each of `scales`."""
    transform, rpn = model.spec.transform, model.copy_sharing_layers().rpn
    frame = load_frame(image, transform.channels)
    images = torch.from_numpy(preprocess(frame, transform))[None]
    sizes = torch.tensor([transform.resized(frame.size)])
    features = model.features(images)
    logits, deltas = rpn(features)
    grids, own = measure(features), rpn.anchors.cell_anchors
    results = []
    for scale in scales:
        rpn.anchors.cell_anchors = (own * scale).round()
        boxes, scores = rpn.candidates(
            logits, deltas, grids, measure([images]), sizes, 2 * _PROPOSALS
        )
        proposals = rpn.select(boxes, scores, scores > INVALID, _PROPOSALS)
        background = model.roi_heads(features, grids, proposals, sizes).logits.softmax(-1)[..., 0]
        results.append(float(((1 - background) * proposals.valid).nan_to_num().mean()))
    return results
