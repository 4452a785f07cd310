"""Picks the best few of many scores. Of equal scores, the earlier one always comes first.

Ties are common: a confident model's scores saturate at 1, and halves have few values. The order
decides which of two overlapping boxes survives NMS, so it must be the same on every device.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

PADDING = -1e30
"""The score of a place that was added to make a list long enough."""
_LONGEST_TOP_K = 16384
_PLACES = 2**26
"""More places than any list has: a key keeps its low bits for the place."""
_SPAN_TOPS = [2.0**power for power in (-16, -5, 6, 17)]
"""Each span has 11 powers of two, and each of those 2²³ floats, which makes 2³⁴ steps."""


@torch.library.custom_op("frcnn::stable_top_k", mutates_args=())
def stable_top_k(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk` with ties in order, as ONNX defines its TopK and torchvision's NMS has them."""
    values, places = scores.sort(descending=True, stable=True)
    return values[..., :count].contiguous(), places[..., :count].contiguous()


stable_top_k.register_fake(lambda scores, count: tuple(scores.topk(count)))


class Ranking(nn.Module):
    """For a CPU, whose TopK is quick on a list of any length and keeps ties in order."""

    def forward(self, scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """The best `count` of (..., M) `scores`, best first, and their places."""
        best: tuple[Tensor, Tensor] = stable_top_k(scores, count)
        return best

    def each(self, lists: Sequence[Tensor], count: int) -> tuple[Tensor, Tensor]:
        """The same for L lists (N, any length), as (N, L, count). Short ones end in PADDING."""
        padding = lists[0].new_full((lists[0].shape[0], count), PADDING)
        best = [self.forward(torch.cat([scores, padding], 1), count) for scores in lists]
        values, places = zip(*best, strict=True)
        return torch.stack(values, 1), torch.stack(places, 1)


class ParallelRanking(Ranking):
    """For a GPU. TensorRT's TopK gives a list to one block of threads, and orders ties as it likes.

    So TopK only sees keys that are all different, and a long list is first cut into groups of
    neighbours: the best n scores all lie in the n groups with the best maxima.

    `longest_list` is about the most that `each` will get. It affects the speed alone.
    """

    def __init__(self, longest_list: int = 0) -> None:
        super().__init__()
        self.longest_list = longest_list

    def forward(self, scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
        length = scores.shape[-1]
        groups = _group_sizes(length, count)
        return _best(_padded(scores, length + -length % math.prod(groups)), count, groups)

    def each(self, lists: Sequence[Tensor], count: int) -> tuple[Tensor, Tensor]:
        groups = _group_sizes(self.longest_list, count)
        step = math.prod(groups)
        lengths: list[Any] = [count * step, *(scores.shape[1] for scores in lists)]
        longest = functools.reduce(torch.sym_max, lengths)  # Traced, `max` would fix its choice.
        length = (longest + step - 1) // step * step
        return _best(torch.stack([_padded(scores, length) for scores in lists], 1), count, groups)


def _group_sizes(length: int, count: int) -> list[int]:
    """How many neighbours to group at each step, for no TopK to get a long list."""
    sizes = []
    while length > _LONGEST_TOP_K:
        # The two lists that follow, of the groups and of the winners' members, are equal here.
        balanced = math.ceil(math.sqrt(length / count))
        sizes.append(min(balanced, _LONGEST_TOP_K // count))
        length = math.ceil(length / sizes[-1])
    return sizes


def _padded(scores: Tensor, length: int) -> Tensor:
    return nn.functional.pad(scores, (0, length - scores.shape[-1]), value=PADDING)


def _best(scores: Tensor, count: int, groups: Sequence[int]) -> tuple[Tensor, Tensor]:
    if not groups:
        places = torch.arange(scores.shape[-1], device=scores.device)
        places = _keys(scores, places).topk(count).indices
        return scores.gather(-1, places), places
    size = groups[0]
    _, winners = _best(scores.unflatten(-1, (-1, size)).amax(-1), count, groups[1:])
    members = (winners.unsqueeze(-1) * size + torch.arange(size, device=scores.device)).flatten(-2)
    places = members.gather(-1, _keys(scores.gather(-1, members), members).topk(count).indices)
    return scores.gather(-1, places), places


def _keys(scores: Tensor, places: Tensor) -> Tensor:
    """int64 numbers in the order of `scores`, and then of `places`, the earliest highest.

    ONNX cannot read a float's bits. So each linear term tells all the floats in one span of
    magnitudes apart, and is constant beyond it. Together they cover 1e-8 to 131,072, of either
    sign. The logarithm orders still smaller probabilities, to a part in 100,000.
    """
    terms = [scores.clamp(-top, top) * (2.0**34 / top) for top in _SPAN_TOPS]
    terms.append(scores.clamp(1e-37, 1e-8).log() * 2.0**22)
    return functools.reduce(torch.add, (term.long() for term in terms)) * _PLACES - places
