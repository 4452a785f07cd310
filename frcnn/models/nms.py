"""Non-maximum suppression with fixed shapes.

On boxes sorted by score, greedy NMS is the only fixed point of "keep a box unless a kept box
before it overlaps it". A round of that rule is one matrix product. Once two rounds agree on the
first n boxes, those n are greedy NMS's answer, whatever the later ones still do.
"""

import torch
from torch import Tensor, nn
from torchvision.ops import nms

from frcnn.models.boxes import box_iou
from frcnn.runtime.contract import INVALID


class FixedRoundsNms(nn.Module):
    """A set number of rounds. `dtype` holds only zeros, ones and counts, so it may be half."""

    def __init__(self, threshold: float, rounds: int) -> None:
        super().__init__()
        self.threshold = threshold
        self.rounds = rounds
        self.dtype = torch.float32

    def forward(
        self, boxes: Tensor, valid: Tensor, labels: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Which of the sorted (..., K, 4) boxes to keep, and which the last round still changed.

        Boxes with different `labels` (..., K) leave each other alone.
        """
        overlaps = box_iou(boxes, boxes) > self.threshold
        if labels is not None:
            overlaps = overlaps & (labels.unsqueeze(-1) == labels.unsqueeze(-2))
        suppresses = overlaps.to(self.dtype).triu(1)
        keep = before = start = valid.to(self.dtype).unsqueeze(-2)
        for _ in range(self.rounds):
            before, keep = keep, (start - keep @ suppresses).relu()
        return keep.squeeze(-2) > 0, ~(keep == before).squeeze(-2)


@torch.library.custom_op("frcnn::greedy_keep", mutates_args=())
def greedy_keep(boxes: Tensor, valid: Tensor, threshold: float) -> Tensor:
    """Greedy NMS on B lists of sorted boxes (B, K, 4), for each (B, G, K) `valid` subset."""
    keep = torch.zeros_like(valid)
    for i, group in valid.any(-1).nonzero().tolist():
        index = valid[i, group].nonzero()[:, 0]
        keep[i, group, index[nms(boxes[i, index], -index.float(), threshold)]] = True
    return keep


greedy_keep.register_fake(lambda boxes, valid, threshold: torch.empty_like(valid))


class GreedyNms(nn.Module):
    """`FixedRoundsNms`'s answer from a sequential kernel, which a CPU runs many times faster."""

    def __init__(self, threshold: float, classes: int = 1) -> None:
        super().__init__()
        self.threshold = threshold
        self.classes = classes

    def forward(
        self, boxes: Tensor, valid: Tensor, labels: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        subsets = valid.flatten(0, -2).unsqueeze(1)
        if labels is not None:
            each = torch.arange(1, self.classes + 1, device=labels.device).to(labels.dtype)
            subsets = subsets & (labels.flatten(0, -2).unsqueeze(1) == each[:, None])
        keep = greedy_keep(boxes.flatten(0, -3), subsets, self.threshold)
        return (keep.int().sum(1) > 0).view(valid.shape), torch.zeros_like(valid)


@torch.library.custom_op("frcnn::top_k", mutates_args=())
def top_k(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk` on (N, M) scores, with ties in order, as ONNX's TopK and torchvision's NMS have them.

    A confident model's scores tie at exactly 1.
    """
    values, index = scores.sort(descending=True, stable=True)
    return values[:, :count].contiguous(), index[:, :count].contiguous()


top_k.register_fake(lambda scores, count: tuple(scores.topk(count)))


def best_kept(
    scores: Tensor, keep: Tensor, changed: Tensor, count: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The `count` best of the (N, M) scores that NMS kept, padded with INVALID, and their indices.

    The third result, (N, 1), is true where an unsettled box scores enough to belong among them.
    """
    best, index = top_k(torch.where(keep, scores, INVALID), count)
    doubtful = torch.where(changed, scores, 2 * INVALID).amax(1, keepdim=True)
    return best, index, doubtful >= best[:, -1:]
