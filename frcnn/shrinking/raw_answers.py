"""A model's raw answers for one image, and how much each of them matters.

Narrowing and distilling both try to keep these the same.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from frcnn.core.contract import INVALID
from frcnn.core.spec import Size
from frcnn.models.anchors import measure
from frcnn.models.faster_rcnn import FasterRCNN

_ROIS = 128


class Raw(NamedTuple):
    """For all M anchors, and for V RoIs."""

    objectness: Tensor
    """(M,) logits."""
    anchor_deltas: Tensor
    """(M, 4)."""
    class_logits: Tensor
    """(V, C + 1)."""
    box_deltas: Tensor
    """(V, C, 4)."""


class Pass:
    """One image on its way through a model. It stops after the RPN, until it is given its RoIs."""

    def __init__(self, model: FasterRCNN, image: Tensor, size: Size) -> None:
        self._model, self._image, self._size = model, image[None], size
        self._features = model.features(self._image.contiguous(memory_format=torch.channels_last))
        self._grids = measure(self._features)
        self._logits, self._deltas = model.rpn(self._features)

    @torch.no_grad()
    def proposals(self, count: int = _ROIS) -> Tensor:
        rpn, sizes = self._model.rpn, torch.tensor([self._size], device=self._image.device)
        padded = measure([self._image])
        boxes, scores = rpn.candidates(
            self._logits, self._deltas, self._grids, padded, sizes, 3 * count
        )
        chosen = rpn.select(boxes, scores, scores > INVALID, count)
        return chosen.boxes[chosen.valid]

    def finish(self, rois: Tensor) -> Raw:
        image = torch.zeros(len(rois), dtype=torch.int64, device=rois.device)
        logits, deltas = self._model.roi_heads.classify(self._features, self._grids, rois, image)
        return Raw(
            torch.cat(self._logits, 1)[0], torch.cat(self._deltas, 1)[0], logits, deltas[:, 1:]
        )


def random_projection(raw: Raw) -> Tensor:
    """The answers, each times noise whose variance is how much it matters, summed.

    The second moment of this sum's gradient is the Fisher matrix.
    """
    is_object, classes = (
        raw.objectness.detach().sigmoid(),
        raw.class_logits.detach().div(2).softmax(1),
    )
    foreground = raw.class_logits.detach().softmax(1)[:, 1:]
    anchors, rois = is_object.sum().clamp(min=8), foreground.sum().clamp(min=8)
    centred = raw.class_logits - (classes * raw.class_logits).sum(1, keepdim=True)
    weighted = (
        (raw.objectness, 0.25 * is_object * (1.1 - is_object) / anchors),
        (raw.anchor_deltas, 4 * is_object[:, None] / anchors),
        (centred, 0.25 * classes / rois),
        (raw.box_deltas, foreground[..., None] / rois),
    )
    return torch.stack([(x * torch.randn_like(x) * w.sqrt()).sum() for x, w in weighted]).sum()


def difference(student: Raw, teacher: Raw) -> Tensor:
    """The four losses of distilling, in `Raw`'s order. Each is zero where the two agree."""
    is_object, classes = teacher.objectness.sigmoid(), teacher.class_logits.softmax(1)
    anchors, rois = is_object.sum().clamp(min=8), classes[:, 1:].sum().clamp(min=8)
    entropy = partial(
        nn.functional.binary_cross_entropy_with_logits, target=is_object, reduction="sum"
    )
    ours, theirs = (x.class_logits.div(2).log_softmax(1) for x in (student, teacher))
    anchor_gaps = (student.anchor_deltas - teacher.anchor_deltas).abs().sum(1)
    box_gaps = (student.box_deltas - teacher.box_deltas).abs().sum(2)
    losses = (
        (entropy(student.objectness) - entropy(teacher.objectness)) / anchors,
        (is_object * anchor_gaps).sum() / anchors,
        4 * nn.functional.kl_div(ours, theirs, reduction="sum", log_target=True) / rois,
        0.5 * (classes[:, 1:] * box_gaps).sum() / rois,
    )
    return torch.stack(losses)
