"""Assigns anchors or proposals to labelled boxes, given only their overlaps."""

import torch
from torch import Tensor

BACKGROUND, IGNORED = -1, -2


def match(overlaps: Tensor, *, low: float, high: float, keep_best: bool = False) -> Tensor:
    """For (G, M) overlaps, each of the M candidates' box, or BACKGROUND, or IGNORED.

    With `keep_best`, the candidates that overlap a box most are matched however little that is.
    """
    if not len(overlaps):
        return overlaps.new_full(overlaps.shape[1:], BACKGROUND, dtype=torch.int64)
    best, box = overlaps.max(0)
    matched = best >= high
    if keep_best:
        matched |= (overlaps == overlaps.amax(1, keepdim=True)).any(0)
    return torch.where(matched, box, torch.where(best < low, BACKGROUND, IGNORED))


def sample(matches: Tensor, count: int, positive_share: float) -> tuple[Tensor, Tensor]:
    """The indices of `count` candidates at random: the matched ones, and the background ones."""

    def pick(mask: Tensor, most: int) -> Tensor:
        index = mask.nonzero()[:, 0]
        return index[torch.randperm(len(index), device=index.device)[:most]]

    positive = pick(matches >= 0, int(count * positive_share))
    return positive, pick(matches == BACKGROUND, count - len(positive))
