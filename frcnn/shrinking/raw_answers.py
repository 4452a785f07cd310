"""A model's raw answers for one image, and how much each of them matters.

Narrowing and distilling both try to keep these the same.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from frcnn.core.contract import INVALID
from frcnn.core.spec import Size
from frcnn.models.anchors import measure
from frcnn.models.boxes import clip_boxes
from frcnn.models.faster_rcnn import FasterRCNN
from frcnn.models.final_nms import ExactFinalNms
from frcnn.models.roi_heads import own_channel

_ROIS, _OBJECTS = 128, 12
_MASK_WEIGHT, _KEYPOINT_WEIGHT = 8.0, 0.25


class Objects(NamedTuple):
    """The U detections that the mask and keypoint heads are run on."""

    boxes: Tensor
    labels: Tensor
    weights: Tensor
    """Their scores, as shares of the sum."""


class Raw(NamedTuple):
    """For all M anchors, and for V RoIs. Those of a cascade's stages follow each other."""

    objectness: Tensor
    """(M,) logits."""
    anchor_deltas: Tensor
    """(M, 4)."""
    class_logits: Tensor
    """(V, C + 1)."""
    box_deltas: Tensor
    """(V, C, 4)."""
    rois: Tensor
    """(RoIs, stages, 4)."""
    objects: Objects | None = None
    mask_logits: Tensor | None = None
    """(U, cells), with the cells of every stage."""
    keypoint_logits: Tensor | None = None
    """(U, keypoints, cells)."""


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

    def finish(self, rois: Tensor, teacher: Raw | None = None) -> Raw:
        """Later stages and heads get the boxes that the `teacher` gave them, or else our own."""
        heads, inputs = self._model.roi_heads, (self._features, self._grids)
        sizes, image = torch.tensor([self._size], device=rois.device), _first_image(rois)
        by_stage = teacher.rois if teacher else rois[:, None]
        if heads.box_stages and not teacher:
            with torch.no_grad():
                by_stage = heads.classify(*inputs, rois, image, sizes).rois
        each = (heads.run_stage(i, *inputs, x, image) for i, x in enumerate(by_stage.unbind(1)))
        logits, deltas = zip(*each, strict=True)
        anchors = torch.cat(self._logits, 1)[0], torch.cat(self._deltas, 1)[0]
        raw = Raw(*anchors, torch.cat(logits), torch.cat(deltas)[:, 1:], by_stage)
        if not self._model.spec.has_maps:
            return raw
        own = by_stage[:, -1], heads.together(logits), deltas[-1]
        return self._with_maps(raw, (teacher and teacher.objects) or self._objects(*own))

    def _with_maps(self, raw: Raw, objects: Objects) -> Raw:
        heads, inputs = self._model.roi_heads, (self._features, self._grids, objects.boxes)
        raw, image = raw._replace(objects=objects), _first_image(objects.boxes)
        if self._model.spec.masks:
            each = heads.map_logits("mask", *inputs, image)
            own = [own_channel(logits, objects.labels).flatten(1) for logits in each]
            raw = raw._replace(mask_logits=torch.cat(own, 1))
        if self._model.spec.keypoints:
            (logits,) = heads.map_logits("keypoint", *inputs, image)
            raw = raw._replace(keypoint_logits=logits.flatten(2))
        return raw

    @torch.no_grad()
    def _objects(self, rois: Tensor, logits: Tensor, deltas: Tensor) -> Objects:
        scores, spec = logits.softmax(1)[None, :, 1:], self._model.spec
        boxes = self._model.roi_heads.coder.decode(deltas[None, :, 1:], rois[None, :, None])
        boxes = clip_boxes(boxes, torch.tensor([self._size], device=rois.device))
        best = replace(spec.detections, top_n=min(_OBJECTS, scores.numel()))
        boxes, scores, labels, _ = (x[0] for x in ExactFinalNms(best)(boxes, scores))
        return Objects(boxes, labels, scores.relu() / scores.relu().sum().clamp(min=1))


def _first_image(boxes: Tensor) -> Tensor:
    return torch.zeros(len(boxes), dtype=torch.int64, device=boxes.device)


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
    weighted = [
        (raw.objectness, 0.25 * is_object * (1.1 - is_object) / anchors),
        (raw.anchor_deltas, 4 * is_object[:, None] / anchors),
        (centred, 0.25 * classes / rois),
        (raw.box_deltas, foreground[..., None] / rois),
    ]
    if raw.objects and raw.mask_logits is not None:
        inside = raw.mask_logits.detach().div(2).sigmoid()
        share = raw.objects.weights[:, None] / inside.shape[1]
        weighted.append((raw.mask_logits, _MASK_WEIGHT / 4 * inside * (1 - inside) * share))
    if raw.objects and raw.keypoint_logits is not None:
        places = raw.keypoint_logits.detach().softmax(2)
        centred = raw.keypoint_logits - (places * raw.keypoint_logits).sum(2, keepdim=True)
        share = raw.objects.weights[:, None, None] / places.shape[1]
        weighted.append((centred, _KEYPOINT_WEIGHT * places * share))
    return torch.stack([(x * torch.randn_like(x) * w.sqrt()).sum() for x, w in weighted]).sum()


def difference(student: Raw, teacher: Raw) -> Tensor:
    """The losses of distilling, in `Raw`'s order. Each is zero where the two agree."""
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
    return torch.stack([*losses, *_map_differences(student, teacher)])


def _map_differences(student: Raw, teacher: Raw) -> Iterator[Tensor]:
    """The divergence of each pixel's probability, and of where each keypoint is."""
    if teacher.objects is None:
        return
    divergence = partial(nn.functional.kl_div, reduction="none", log_target=True)
    if student.mask_logits is not None and teacher.mask_logits is not None:
        ours, theirs = (
            nn.functional.logsigmoid(torch.stack([x, -x]) / 2)
            for x in (student.mask_logits, teacher.mask_logits)
        )
        yield _MASK_WEIGHT * divergence(ours, theirs).sum(0).mean(1) @ teacher.objects.weights
    if student.keypoint_logits is not None and teacher.keypoint_logits is not None:
        ours, theirs = (
            x.log_softmax(2) for x in (student.keypoint_logits, teacher.keypoint_logits)
        )
        yield _KEYPOINT_WEIGHT * divergence(ours, theirs).sum(2).mean(1) @ teacher.objects.weights
