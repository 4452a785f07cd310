"""Which cells each of RoIAlign's bins reads along one axis, and with what weights.

A bin is the mean of S x S bilinear samples. With a fixed S, each sample reads two cells an axis.
An adaptive S keeps the samples at most a cell apart, so they touch at most S + 1 cells in a row.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn


class Taps(NamedTuple):
    """(V, bins, taps) steps into a table of cells, and their weights."""

    rows: Tensor
    weights: Tensor


class Axis(NamedTuple):
    """For V RoIs, each (V, 1), in cells: where the first bin starts, a bin's length, the map's."""

    start: Tensor
    bin_length: Tensor
    size: Tensor

    @property
    def samples(self) -> Tensor:
        """The adaptive number. An RoI with no length has none, and pools zeros."""
        return self.bin_length.ceil()

    def pick(self, rois: Tensor) -> "Axis":
        return Axis(*(values.index_select(0, rois) for values in self))


class SumBins(nn.Module):
    def forward(self, table: Tensor, y: Taps, x: Taps, paired: bool) -> Tensor:
        """Each bin's weighted sum of rows of the (cells, F) `table`, as (V, bins_y, bins_x, F).

        Each tap along y goes with each along x, or, if they are `paired`, only with its own.
        """
        if paired:
            rows, weights = (a[:, :, None] for a in y)
            rows, weights = rows + x.rows[:, None], weights * x.weights[:, None]
        else:
            rows = y.rows[:, :, None, :, None] + x.rows[:, None, :, None]
            weights = y.weights[:, :, None, :, None] * x.weights[:, None, :, None]
        sums = nn.functional.embedding_bag(
            rows.flatten(0, 2).flatten(1),
            table,
            per_sample_weights=weights.flatten(0, 2).flatten(1).to(table.dtype),
            mode="sum",
        )
        return sums.view(*rows.shape[:3], table.shape[1])


def fixed_taps(axis: Axis, bins: int, samples: int, has_map: Tensor) -> Taps:
    steps = (torch.arange(bins * samples, device=axis.start.device).float() + 0.5) / samples
    at, size = axis.start + steps * axis.bin_length, axis.size
    share = (has_map & (at >= -1) & (at <= size)).float() / samples
    at = torch.minimum(at.relu(), size - 1)
    low = at.floor()
    cells = _as_index(torch.stack([low, torch.minimum(low + 1, size - 1)], -1))
    weights = torch.stack([(1 - (at - low)) * share, (at - low) * share], -1)
    return Taps(cells.view(-1, bins, 2 * samples), weights.view(-1, bins, 2 * samples))


def adaptive_taps(axis: Axis, bins: int, offsets: Tensor) -> Taps:
    """`offsets` (V, taps) count the cells from the first that a bin touches."""
    start, length, size, samples = (x.unsqueeze(-1) for x in (*axis, axis.samples))
    count = samples.clamp(min=1)
    step = length / count
    first = start + torch.arange(bins, device=start.device).float()[:, None] * length + 0.5 * step
    cells = torch.minimum(first.relu(), size - 1).floor() + offsets.unsqueeze(1)
    # At most three samples lie within a cell's reach: more than three are over 3/4 apart.
    nearest = ((cells - 1 - first) / step.clamp(min=0.5)).ceil().relu()
    weights = torch.zeros_like(cells)
    for sample in (nearest, nearest + 1, nearest + 2):
        at = first + sample * step
        is_real = (sample < samples) & (at >= -1) & (at <= size)
        gap = (torch.minimum(at.relu(), size - 1) - cells).abs()
        weights = weights + torch.where(is_real, (1 - gap).relu(), 0.0)
    return Taps(_as_index(torch.minimum(cells, size - 1)), weights / count)


def _as_index(cells: Tensor) -> Tensor:
    """Converting NaN to an index is undefined, and an overflowed network must not crash."""
    return torch.where(cells >= 0, cells, 0.0).int()
