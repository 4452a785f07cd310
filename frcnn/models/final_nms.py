"""NMS within each class, and then the best of all: exact for a CPU, and bounded for a GPU.

Both take (N, R, C, 4) boxes and (N, R, C) scores, of which those that are no box are INVALID.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from frcnn.core.contract import INVALID, OVERFLOWED
from frcnn.core.spec import Selection
from frcnn.models.anchors import quotient
from frcnn.models.boxes import take_boxes
from frcnn.models.nms import FixedRoundsNms, best_kept, greedy_keep
from frcnn.models.ranking import ParallelRanking, Ranking


class Chosen(NamedTuple):
    """D rows for each image, best first. Those that are only padding score INVALID."""

    boxes: Tensor
    scores: Tensor
    labels: Tensor
    unsettled: Tensor


class ExactFinalNms(nn.Module):
    def __init__(self, selection: Selection) -> None:
        super().__init__()
        self.selection = selection
        self.rank = Ranking()

    def forward(self, boxes: Tensor, scores: Tensor) -> Chosen:
        threshold, wanted = self.selection.nms_threshold, self.selection.top_n
        classes = scores.shape[-1]
        by_class = (x.transpose(1, 2).flatten(0, 1) for x in (boxes, scores))
        keep = greedy_keep(*by_class, threshold, wanted).unflatten(0, (-1, classes))
        scores, index = self.rank(
            torch.where(keep.transpose(1, 2), scores, INVALID).flatten(1), wanted
        )
        boxes, never = take_boxes(boxes.flatten(1, 2), index), scores[:, :1] > OVERFLOWED
        return Chosen(boxes, scores, _labels(index, classes), never)


class BoundedFinalNms(nn.Module):
    """Looks only at the best few (proposal, class) pairs: as many as `candidates`."""

    def __init__(self, selection: Selection, nms: FixedRoundsNms, candidates: int) -> None:
        super().__init__()
        self.selection = selection
        self.nms = nms
        self.candidates = candidates
        self.rank = ParallelRanking()

    def forward(self, boxes: Tensor, scores: Tensor) -> Chosen:
        classes, wanted = scores.shape[-1], self.selection.top_n
        boxes, scores = boxes.flatten(1, 2), scores.flatten(1)
        looked_at = min(max(self.candidates, wanted), scores.shape[1])
        sees_all = looked_at == scores.shape[1]
        scores, index = self.rank(scores, looked_at)
        may_miss_some = scores[:, -1:] > (OVERFLOWED if sees_all else INVALID)
        boxes, labels = take_boxes(boxes, index), _labels(index, classes)

        keep, changed = self.nms(boxes, scores > INVALID, labels)
        scores, index, unsettled = best_kept(self.rank, scores, keep, changed, wanted)
        has_room = ~(scores[:, -1:] > INVALID)
        unsettled = unsettled | (may_miss_some & has_room)
        return Chosen(take_boxes(boxes, index), scores, labels.gather(1, index), unsettled)


def _labels(index: Tensor, classes: int) -> Tensor:
    """From places among the flattened (proposal, class) pairs."""
    proposal: Tensor = quotient(index, index.new_full((), classes))
    return (index - proposal * classes + 1).int()
