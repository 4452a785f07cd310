"""The whole network, from padded images to detections."""

import copy
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from frcnn.core.contract import INVALID, Status
from frcnn.core.spec import ModelSpec, Size
from frcnn.models.anchors import measure
from frcnn.models.design import Design, Layers
from frcnn.models.roi_heads import RoIHeads
from frcnn.models.rpn import RegionProposalNetwork


class Outputs(NamedTuple):
    """The graph's outputs (`frcnn.core.contract`), and raw values that an export checks."""

    boxes: Tensor
    scores: Tensor
    labels: Tensor
    count: Tensor  # type: ignore[assignment]
    status: Tensor
    rpn_boxes: Tensor
    rpn_scores: Tensor
    candidate_boxes: Tensor
    candidate_scores: Tensor
    objectness: Tensor
    rpn_deltas: Tensor
    rois: Tensor
    class_logits: Tensor
    box_deltas: Tensor
    masks: Tensor | None = None
    keypoint_maps: Tensor | None = None


def named_maps(backbone: nn.Module, images: Tensor) -> dict[str, Tensor]:
    maps = backbone(images)
    return {"0": maps} if isinstance(maps, Tensor) else dict(maps)


class FasterRCNN(nn.Module):
    """`build_model` makes one. Its parameters have torchvision's names.

    No function changes a model that it is given, except to train it, so models may share layers.
    """

    def __init__(
        self,
        backbone: nn.Module,
        rpn: RegionProposalNetwork,
        roi_heads: RoIHeads,
        design: Design,
        spec: ModelSpec,
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.rpn = rpn
        self.roi_heads = roi_heads
        self.design = design
        self.spec = spec

    @property
    def layers(self) -> Layers:
        heads = (getattr(self.roi_heads, name) for name in Layers._fields[2:])
        return Layers(self.backbone, self.rpn.head, *heads)

    def copy_sharing_layers(self) -> "FasterRCNN":
        """A copy in which all between the learned layers may be changed."""
        return copy.deepcopy(self, {id(layer): layer for layer in self.layers.present().values()})

    def note_training_sizes(self, sizes: Iterable[Size]) -> None:
        """Records the one in the middle, by area, so that a far larger picture can be noticed."""
        ordered = sorted(sizes, key=math.prod)
        self.design = replace(self.design, trained_on=ordered[len(ordered) // 2])
        self.spec = replace(self.spec, trained_on=self.design.trained_on)

    def features(self, images: Tensor) -> list[Tensor]:
        half = self.spec.precision == "fp16"
        maps = named_maps(self.backbone, images.half() if half else images)
        return list(maps.values())[self.design.settings.drop_levels :]

    def forward(
        self,
        images: Tensor,
        sizes: Tensor,
        suppressed: Tensor,
        suppressed_candidates: Tensor | None = None,
    ) -> Outputs:
        """Detect in (N, channels, H, W) `images`, whose `sizes` (N, 2) leave out the padding.

        `suppressed` (N, L, K) is non-zero for the RPN's boxes that NMS is known to drop, and
        `suppressed_candidates` (N, R, C) for the box head's.
        """
        return self.detect(self.features(images), images, sizes, suppressed, suppressed_candidates)

    def detect(
        self,
        features: Sequence[Tensor],
        images: Tensor,
        sizes: Tensor,
        suppressed: Tensor,
        suppressed_candidates: Tensor | None = None,
    ) -> Outputs:
        """All that comes after the backbone."""
        grids = measure(features)
        objectness, rpn_deltas = self.rpn(features)
        rpn_boxes, rpn_scores = self.rpn.candidates(
            objectness, rpn_deltas, grids, measure([images]), sizes, self.spec.level_top_n
        )
        valid = (rpn_scores > INVALID) & (suppressed == 0)
        proposals = self.rpn.select(rpn_boxes, rpn_scores, valid, self.spec.proposals.top_n)

        if self.roi_heads.pool.room:  # Padding must take none of it.
            proposals = proposals._replace(
                boxes=proposals.boxes * proposals.valid.unsqueeze(-1).float()
            )
        classified = self.roi_heads(features, grids, proposals, sizes)
        boxes, scores = self.roi_heads.candidates(classified, proposals.valid, sizes)
        valid = scores > self.spec.detections.score_threshold
        if suppressed_candidates is not None:
            valid = valid & (suppressed_candidates == 0)
        found = self.roi_heads.select(boxes, torch.where(valid, scores, INVALID))

        status = (
            proposals.unsettled.int() * Status.PROPOSALS_UNSETTLED.value
            + found.unsettled.int() * Status.DETECTIONS_UNSETTLED.value
            + (proposals.overflowed | found.overflowed).int() * Status.OVERFLOW.value
        )
        if (too_many := self.roi_heads.has_too_many_thin(grids, classified)) is not None:
            status = status + too_many.int() * Status.TOO_MANY_THIN_ROIS.value
        return Outputs(
            *found[:4],
            status,
            rpn_boxes,
            rpn_scores,
            boxes,
            scores,
            torch.cat(objectness, 1),
            torch.cat(rpn_deltas, 1),
            classified.rois,
            classified.logits,
            classified.deltas,
            **self.roi_heads.maps(features, grids, found.boxes, found.labels),
        )
