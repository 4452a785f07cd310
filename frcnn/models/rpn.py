"""The region proposal network: from feature maps to a fixed number of proposals."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from frcnn.core.contract import INVALID, OVERFLOWED
from frcnn.core.spec import Selection
from frcnn.models.anchors import Anchors
from frcnn.models.boxes import BoxCoder, clip_boxes, has_sides, take_boxes
from frcnn.models.nms import GreedyNms, best_kept
from frcnn.models.ranking import PADDING, Ranking

_OVERFLOWED_LOGIT = 1e29


class Proposals(NamedTuple):
    boxes: Tensor
    """(N, R, 4), best first."""
    valid: Tensor
    """(N, R), false for padding."""
    unsettled: Tensor
    """(N, 1), true if NMS needed more rounds."""
    overflowed: Tensor
    """(N, 1), true if some anchor's score was not finite."""


class RegionProposalNetwork(nn.Module):
    def __init__(
        self,
        head: nn.Module,
        anchors: Anchors,
        coder: BoxCoder,
        selection: Selection,
        *,
        min_side: float,
    ) -> None:
        super().__init__()
        self.head = head
        self.anchors = anchors
        self.coder = coder
        self.selection = selection
        self.min_side = min_side
        self.nms: nn.Module = GreedyNms(selection.nms_threshold)
        self.rank = Ranking()

    def forward(self, features: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Each map's objectness logits (N, HWA) and deltas (N, HWA, 4), in float32."""
        logits, deltas = self.head(list(features))
        return (
            [x.permute(0, 2, 3, 1).flatten(1).float() for x in logits],
            [x.permute(0, 2, 3, 1).reshape(x.shape[0], -1, 4).float() for x in deltas],
        )

    def candidates(
        self,
        logits: Sequence[Tensor],
        deltas: Sequence[Tensor],
        grids: Tensor,
        padded: Tensor,
        sizes: Tensor,
        count: int,
    ) -> tuple[Tensor, Tensor]:
        """Each map's best `count` boxes (N, L, K, 4) and scores (N, L, K), best first.

        Boxes that NMS must not see score INVALID. A map with too few anchors is padded with them.
        """
        best_logits, index = self.rank.each([_overflow_first(x) for x in logits], count)
        real = best_logits > PADDING
        index = index * real.long()
        chosen = [take_boxes(x, i) for x, i in zip(deltas, index.unbind(1), strict=True)]
        boxes = self.coder.decode(torch.stack(chosen, 1), self.anchors(index, grids, padded))
        boxes = clip_boxes(boxes, sizes)
        # ONNX Runtime's Sigmoid is too coarse near zero to rank weak proposals.
        scores = best_logits.new_ones(()) / (1 + (best_logits * -1).exp())
        valid = real & has_sides(boxes, self.min_side) & (scores >= self.selection.score_threshold)
        scores = torch.where(valid, scores, INVALID)
        return boxes, torch.where(best_logits < _OVERFLOWED_LOGIT, scores, OVERFLOWED)

    def select(self, boxes: Tensor, scores: Tensor, valid: Tensor, count: int) -> Proposals:
        """NMS within each map among the `valid` candidates, and then the best `count` of all."""
        keep, changed = self.nms(boxes, valid)
        best, index, unsettled = best_kept(
            self.rank, scores.flatten(1), keep.flatten(1), changed.flatten(1), count
        )
        boxes = take_boxes(boxes.flatten(1, 2), index)
        return Proposals(boxes, best > INVALID, unsettled, best[:, :1] == OVERFLOWED)


def _overflow_first(logits: Tensor) -> Tensor:
    """Infinities and NaN become the highest logit, so that no sum is needed to find them."""
    is_finite = (logits > -_OVERFLOWED_LOGIT) & (logits < _OVERFLOWED_LOGIT)
    return torch.where(is_finite, logits, _OVERFLOWED_LOGIT)
