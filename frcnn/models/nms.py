"""Non-maximum suppression with fixed shapes.

On boxes sorted by score, greedy NMS is the only fixed point of "keep a box unless a kept box
before it overlaps it". A round of that rule is one matrix product. Once two rounds agree on the
first n boxes, those n are greedy NMS's answer, whatever the later ones still do.
"""

import torch
from torch import Tensor, nn
from torchvision.ops import nms

from frcnn.core.contract import INVALID
from frcnn.models.barrier import FusionBarrier
from frcnn.models.boxes import box_iou
from frcnn.models.ranking import Ranking


class FixedRoundsNms(nn.Module):
    """A set number of rounds. `dtype` holds only zeros, ones and counts, so it may be half."""

    def __init__(self, threshold: float, rounds: int, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.threshold = threshold
        self.rounds = rounds
        self.dtype = dtype
        self.barrier = FusionBarrier()

    def forward(
        self, boxes: Tensor, valid: Tensor, labels: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Which of the sorted (..., K, 4) boxes to keep, and which the last round still changed.

        Boxes with different `labels` (..., K) leave each other alone.
        """
        # Stand-in boxes go in front. The first is always kept, and its row of the matrix gives a
        # vote to each valid box, which any kept box that overlaps it takes away. So a round is one
        # kernel. The others only make the matrix's side a multiple of 8, as tensor cores want.
        extra = 8 - boxes.shape[-2] % 8
        start = nn.functional.pad(valid.to(self.dtype), (extra, 0), value=1).unsqueeze(-2)
        columns = boxes if labels is None else torch.cat([boxes, labels.float().unsqueeze(-1)], -1)
        columns = nn.functional.pad(columns, (0, 0, extra, 0))
        columns = self.barrier(columns.flatten()).view(columns.shape)
        rows = columns[..., 1:, :]
        overlaps = box_iou(rows[..., :4], columns[..., :4]) > self.threshold
        if labels is not None:
            overlaps = overlaps & (rows[..., 4:] == columns[..., None, :, 4])
        against = torch.where(overlaps, start.new_full((), -1), start.new_zeros(())).triu(2)
        votes = torch.cat([start, against], -2)
        keep = before = start
        for _ in range(self.rounds):
            before, keep = keep, (keep @ votes).relu()
        keep, before = keep[..., 0, extra:], before[..., 0, extra:]
        return keep > 0, ~(keep == before)


@torch.library.custom_op("frcnn::greedy_keep", mutates_args=())
def greedy_keep(boxes: Tensor, scores: Tensor, threshold: float, count: int) -> Tensor:
    """The first `count` boxes that greedy NMS keeps in each of B lists (B, K, 4), as a mask.

    Only positive `scores` (B, K) count. Of equal ones, the earlier comes first.
    """
    keep = torch.zeros_like(scores, dtype=torch.bool)
    for i in (scores > 0).any(-1).nonzero()[:, 0].tolist():
        index = (scores[i] > 0).nonzero()[:, 0]
        index = index[scores[i, index].argsort(descending=True, stable=True)]
        ranks = torch.arange(len(index), 0, -1, device=index.device).float()
        keep[i, index[nms(boxes[i, index], ranks, threshold)[:count]]] = True
    return keep


greedy_keep.register_fake(lambda boxes, scores, *_: torch.empty_like(scores, dtype=torch.bool))


class GreedyNms(nn.Module):
    """`FixedRoundsNms`'s answer from a sequential kernel, which a CPU runs many times faster."""

    def __init__(self, threshold: float) -> None:
        super().__init__()
        self.threshold = threshold

    def forward(self, boxes: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
        count = valid.shape[-1]
        ranks = torch.where(valid, torch.arange(count, 0, -1, device=valid.device).float(), INVALID)
        keep = greedy_keep(boxes.flatten(0, -3), ranks.flatten(0, -2), self.threshold, count)
        return keep.view(valid.shape), torch.zeros_like(valid)


def best_kept(
    rank: Ranking, scores: Tensor, keep: Tensor, changed: Tensor, count: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The `count` best of the (N, M) scores that NMS kept, padded with INVALID, and their indices.

    The third result, (N, 1), is true where an unsettled box scores enough to belong among them.
    """
    # Unsettled boxes compete too. If none gets a place, all that did are settled and kept.
    best, index = rank(torch.where(keep | changed, scores, INVALID), count)
    return best, index, changed.int().gather(1, index).amax(1, keepdim=True) > 0
