"""Anchors worked out from their indices, so that only those in use ever exist."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


def measure(maps: Sequence[Tensor]) -> Tensor:
    """The height and width of each (N, F, H, W) tensor, as int32 (len(maps), 2) on its device.

    Each is made there, as a range of one number. A number read from a shape lives on the host,
    and the copy that would bring it over stops ONNX Runtime from capturing a CUDA graph.
    """
    sides = [torch.arange(n, n + 1, device=x.device) for x in maps for n in x.shape[2:]]
    return torch.cat(sides).int().view(-1, 2)


class Anchors(nn.Module):
    """The anchors of L maps. `cell_anchors` (L, A, 4) are centred on a cell's top-left corner.

    With no `strides`, each is the input's side divided by the map's, as torchvision has them.
    """

    cell_anchors: Tensor
    strides: Tensor | None

    def __init__(self, cell_anchors: Tensor, strides: Sequence[int] | None = None) -> None:
        super().__init__()
        self.register_buffer("cell_anchors", cell_anchors, persistent=False)
        pairs = strides and torch.tensor([(x, x) for x in strides], dtype=torch.int32)
        self.register_buffer("strides", pairs, persistent=False)  # type: ignore[arg-type]

    def forward(self, index: Tensor, grids: Tensor, padded: Tensor) -> Tensor:
        """The (N, L, K, 4) anchors at `index` (N, L, K), counted by row, column and then anchor.

        `grids` (L, 2) holds the maps' sizes, and `padded` (1, 2) the input's.
        """
        levels, per_cell, _ = self.cell_anchors.shape
        strides = quotient(padded, grids) if self.strides is None else self.strides
        stride_y, stride_x = strides.split(1, -1)
        width = grids[:, 1:]
        index = index.int()
        cell = quotient(index, index.new_full((), per_cell))
        row = quotient(cell, width)
        x, y = (cell - row * width) * stride_x, row * stride_y
        first = torch.arange(0, levels * per_cell, per_cell, device=index.device).int()
        shape = index - cell * per_cell + first[:, None]
        base = nn.functional.embedding(shape, self.cell_anchors.flatten(0, 1))
        return torch.stack([x, y, x, y], -1).float() + base

    def everywhere(self, grids: Tensor, padded: Tensor) -> Tensor:
        """Every anchor, map after map, as (ΣHWA, 4)."""
        counts = grids.prod(1) * self.cell_anchors.shape[1]
        index = torch.arange(int(counts.max()), device=grids.device).expand(1, len(grids), -1)
        return self.forward(index, grids, padded)[index < counts[:, None]]


@torch.library.custom_op("frcnn::quotient", mutates_args=())
def quotient(a: Tensor, b: Tensor) -> Tensor:
    """Whole-number division. This exports as one Div, where PyTorch's own goes through floats."""
    return torch.div(a, b, rounding_mode="trunc")


quotient.register_fake(lambda a, b: a * b)
