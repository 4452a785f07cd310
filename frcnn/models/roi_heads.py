"""The second stage: from proposals to a fixed number of detections."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from frcnn.core.contract import INVALID, OVERFLOWED
from frcnn.core.spec import ModelSpec
from frcnn.models.boxes import BoxCoder, clip_boxes, has_sides
from frcnn.models.final_nms import Chosen, ExactFinalNms
from frcnn.models.roi_align import RoIAlign
from frcnn.models.rpn import Proposals

MIN_SIDE = 1e-2


class Found(NamedTuple):
    """Detections, best first. Rows from `count` on are zero."""

    boxes: Tensor
    scores: Tensor
    labels: Tensor
    count_: Tensor
    unsettled: Tensor
    overflowed: Tensor


def flat_boxes(proposals: Proposals) -> tuple[Tensor, Tensor]:
    """All N·R boxes, and the image that each is in."""
    batch, count = proposals.valid.shape
    image = torch.arange(batch, device=proposals.valid.device)[:, None].expand(batch, count)
    return proposals.boxes.flatten(0, 1), image.flatten()


class RoIHeads(nn.Module):
    def __init__(
        self,
        pool: RoIAlign,
        box_head: nn.Module,
        box_predictor: nn.Module,
        coder: BoxCoder,
        spec: ModelSpec,
    ) -> None:
        super().__init__()
        self.pool = pool
        self.box_head = box_head
        self.box_predictor = box_predictor
        self.coder = coder
        self.selection = spec.detections
        self.nms: nn.Module = ExactFinalNms(self.selection)
        self.channels_last = False
        """Whether `box_head` takes (RoIs, height, width, F), as the pool gives them."""

    def forward(
        self, features: Sequence[Tensor], grids: Tensor, proposals: Proposals
    ) -> tuple[Tensor, Tensor]:
        """Class logits (N, R, C + 1) and deltas (N, R, C + 1, 4)."""
        shape = proposals.valid.shape
        logits, deltas = self.classify(features, grids, *flat_boxes(proposals))
        return logits.unflatten(0, shape), deltas.unflatten(0, shape)

    def classify(
        self, features: Sequence[Tensor], grids: Tensor, boxes: Tensor, image: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Float32 logits (V, C + 1) and deltas (V, C + 1, 4) for V boxes and their images."""
        pooled = self.pool(features, grids, boxes, image)
        if not self.channels_last:
            pooled = pooled.permute(0, 3, 1, 2).contiguous()
        logits, deltas = self.box_predictor(self.box_head(pooled))
        return logits.float().flatten(1), deltas.float().reshape(-1, logits.shape[1], 4)

    def candidates(
        self, logits: Tensor, deltas: Tensor, proposals: Proposals, sizes: Tensor
    ) -> tuple[Tensor, Tensor]:
        """A box (N, R, C, 4) and a score (N, R, C) for each proposal and class, or INVALID."""
        scores = logits.softmax(-1)[..., 1:]
        boxes = clip_boxes(self.coder.decode(deltas[:, :, 1:], proposals.boxes[:, :, None]), sizes)
        valid = proposals.valid.unsqueeze(-1) & has_sides(boxes, MIN_SIDE)
        is_number = scores < OVERFLOWED
        return boxes, torch.where(is_number, torch.where(valid, scores, INVALID), OVERFLOWED)

    def select(self, boxes: Tensor, scores: Tensor) -> Found:
        """The score threshold, NMS within each class, and then the best of all."""
        scores = torch.where(scores > self.selection.score_threshold, scores, INVALID)
        chosen: Chosen = self.nms(boxes, scores)
        valid = (chosen.scores > INVALID).int()
        return Found(
            chosen.boxes * valid.unsqueeze(-1).float(),
            chosen.scores.relu(),
            chosen.labels * valid,
            valid.sum(1, keepdim=True).int(),
            chosen.unsettled,
            chosen.scores[:, :1] == OVERFLOWED,
        )
