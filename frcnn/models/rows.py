"""Lets a head skip the rows that are only padding, where shapes may depend on the data."""

from collections.abc import Callable

import torch
from torch import Tensor, nn


@torch.library.custom_op("frcnn::true_places", mutates_args=())
def true_places(flags: Tensor) -> Tensor:
    """`nonzero` for a vector with at least one. An export finds it again by its own operator."""
    return flags.nonzero()[:, 0].clone()


@true_places.register_fake
def _(flags: Tensor) -> Tensor:
    return flags.new_empty(torch.library.get_ctx().new_dynamic_size(min=1), dtype=torch.int64)


class Rows(nn.Module):
    """While it `skips`, only the valid rows are worked on. The others come out as zeros anyway."""

    def __init__(self) -> None:
        super().__init__()
        self.skips = True

    def forward(self, valid: Tensor, work: Callable[[Tensor], Tensor]) -> Tensor:
        """`work` gets places among the flattened (N, D) rows, and gives a result for each."""
        flags = valid.flatten()
        places = torch.arange(flags.shape[0], device=valid.device)
        if self.skips:
            # The first always goes through, since engines differ on tensors with no rows.
            places = true_places(flags | (places == 0))
        results = work(places)
        results = results * flags[places].float().view(-1, *[1] * (results.ndim - 1))
        whole = results.new_zeros(flags.shape[0], *results.shape[1:])
        return whole.index_put((places,), results).view(*valid.shape, *results.shape[1:])
