"""Faster R-CNN's four losses. With the same random seed, they are torchvision's."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from frcnn.core.contract import INVALID
from frcnn.models.anchors import measure
from frcnn.models.boxes import box_iou
from frcnn.models.faster_rcnn import FasterRCNN
from frcnn.models.rpn import Proposals
from frcnn.training.matching import match, sample

PROPOSALS = 2000
"""From each map before NMS, and in all after it."""
ANCHOR_SAMPLES, ROI_SAMPLES = 256, 512
ANCHOR_IOU_LOW, ANCHOR_IOU_HIGH, ROI_IOU = 0.3, 0.7, 0.5


class Truth(NamedTuple):
    """One image's (G, 4) boxes, in resized pixels, and their labels."""

    boxes: Tensor
    labels: Tensor


class Losses(nn.Module):
    def __init__(self, model: FasterRCNN) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor, sizes: Tensor, targets: Sequence[Truth]) -> dict[str, Tensor]:
        rpn = self.model.rpn
        features = self.model.features(images)
        grids, padded = measure(features), measure([images])
        logits, deltas = rpn(features)
        with torch.no_grad():
            boxes, scores = rpn.candidates(logits, deltas, grids, padded, sizes, PROPOSALS)
            proposals = rpn.select(boxes, scores, scores > INVALID, PROPOSALS)
        anchors = rpn.anchors.everywhere(grids, padded)
        return {
            **self._rpn(torch.cat(logits, 1), torch.cat(deltas, 1), anchors, targets),
            **self._box_head(features, grids, proposals, targets),
        }

    def _rpn(
        self, logits: Tensor, deltas: Tensor, anchors: Tensor, targets: Sequence[Truth]
    ) -> dict[str, Tensor]:
        objects, others, wanted = [], [], []
        for i, target in enumerate(targets):
            overlaps = box_iou(target.boxes, anchors)
            matches = match(overlaps, low=ANCHOR_IOU_LOW, high=ANCHOR_IOU_HIGH, keep_best=True)
            positive, negative = sample(matches, ANCHOR_SAMPLES, 0.5)
            objects.append(positive + i * len(anchors))
            others.append(negative + i * len(anchors))
            wanted.append(
                self.model.rpn.coder.encode(target.boxes[matches[positive]], anchors[positive])
            )
        positive = torch.cat(objects)
        chosen = logits.flatten()[torch.cat([positive, *others])]
        is_object = (torch.arange(len(chosen), device=chosen.device) < len(positive)).float()
        return {
            "loss_objectness": functional.binary_cross_entropy_with_logits(chosen, is_object),
            "loss_rpn_box_reg": _box_loss(deltas.flatten(0, 1)[positive], wanted, len(chosen)),
        }

    def _box_head(
        self,
        features: Sequence[Tensor],
        grids: Tensor,
        proposals: Proposals,
        targets: Sequence[Truth],
    ) -> dict[str, Tensor]:
        heads = self.model.roi_heads
        rois, images, classes, wanted = [], [], [], []
        for i, target in enumerate(targets):
            boxes = torch.cat([proposals.boxes[i, proposals.valid[i]], target.boxes])
            matches = match(box_iou(target.boxes, boxes), low=ROI_IOU, high=ROI_IOU)
            positive, negative = sample(matches, ROI_SAMPLES, 0.25)
            rois.append(boxes[torch.cat([positive, negative])])
            classes.append(
                torch.cat([target.labels[matches[positive]], torch.zeros_like(negative)])
            )
            images.append(torch.full_like(classes[-1], i))
            wanted.append(heads.coder.encode(target.boxes[matches[positive]], boxes[positive]))
        logits, deltas = heads.run_stage(0, features, grids, torch.cat(rois), torch.cat(images))
        labels = torch.cat(classes)
        positive = labels.nonzero()[:, 0]
        count = max(len(labels), 1)
        return {
            "loss_classifier": functional.cross_entropy(logits, labels, reduction="sum") / count,
            "loss_box_reg": _box_loss(deltas[positive, labels[positive]], wanted, count),
        }


def _box_loss(deltas: Tensor, wanted: list[Tensor], samples: int) -> Tensor:
    return (
        functional.smooth_l1_loss(deltas, torch.cat(wanted), beta=1 / 9, reduction="sum") / samples
    )
