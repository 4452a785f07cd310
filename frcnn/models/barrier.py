"""Marks the values that an engine must compute once and store."""

import torch
from torch import Tensor, nn


class FusionBarrier(nn.Module):
    """Returns its input. While `active`, it also writes the first row over itself.

    TensorRT fuses all that it can into one kernel, where each thread works out its own inputs from
    scratch: it would decode two boxes for each pair in NMS, and a box for each pooled feature.
    It cannot fuse through a scatter, and does this one in place.
    """

    def __init__(self) -> None:
        super().__init__()
        self.active = False

    def forward(self, x: Tensor) -> Tensor:
        if not self.active:
            return x
        return x.index_put((torch.zeros(1, dtype=torch.int64, device=x.device),), x[:1])
