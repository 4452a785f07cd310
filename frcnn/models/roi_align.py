"""RoIAlign over a feature pyramid, with no branch on the level.

The maps are flattened into one table with a row for each cell. A bin is then a weighted sum of
(2S)² rows, where S is the sampling ratio, and an RoI's level only changes which rows.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from frcnn.models.boxes import box_area


@dataclass(frozen=True, kw_only=True)
class Pooling:
    """The settings of torchvision's `MultiScaleRoIAlign`, and the scale of each map it reads."""

    maps: tuple[int, ...]
    scales: tuple[float, ...]
    output_size: tuple[int, int]
    sampling_ratio: int
    canonical_scale: float
    canonical_level: int

    def level_areas(self) -> list[float]:
        """The areas at which an RoI moves up a level: the FPN paper's formula, inverted."""
        finest, coarsest = (round(-math.log2(self.scales[i])) for i in (0, -1))
        return [
            (self.canonical_scale * 2 ** (level - self.canonical_level - 1e-6)) ** 2
            for level in range(finest + 1, coarsest + 1)
        ]


class Taps(NamedTuple):
    """Along one axis, the (V, bins, 2S) steps into the table that each bin takes, and weights."""

    rows: Tensor
    weights: Tensor


class SumBins(nn.Module):
    def forward(self, table: Tensor, y: Taps, x: Taps) -> Tensor:
        """Each bin's weighted sum of rows of the (cells, F) `table`, as (V, bins_y, bins_x, F)."""
        rows = y.rows[:, :, None, :, None] + x.rows[:, None, :, None]
        weights = y.weights[:, :, None, :, None] * x.weights[:, None, :, None]
        sums = nn.functional.embedding_bag(
            rows.flatten(0, 2).flatten(1),
            table,
            per_sample_weights=weights.flatten(0, 2).flatten(1).to(table.dtype),
            mode="sum",
        )
        return sums.view(*rows.shape[:3], table.shape[1])


class RoIAlign(nn.Module):
    areas: Tensor
    scales: Tensor

    def __init__(self, pooling: Pooling) -> None:
        super().__init__()
        self.pooling = pooling
        areas = pooling.level_areas()
        # Maps that share a stride leave some that no RoI reaches.
        self.maps = pooling.maps[: len(areas) + 1]
        self.register_buffer("areas", torch.tensor([*areas, math.inf]), persistent=False)
        self.register_buffer("scales", torch.tensor(pooling.scales), persistent=False)
        self.sum_bins: nn.Module = SumBins()

    def levels(self, boxes: Tensor) -> Tensor:
        """The place in `pooling.maps` of the map that each box pools from."""
        reached = box_area(boxes).unsqueeze(-1) >= self.areas
        return reached.int().sum(-1)

    def forward(
        self, features: Sequence[Tensor], grids: Tensor, boxes: Tensor, image: Tensor
    ) -> Tensor:
        """Pool V `boxes`, each from its `image` of the batch, to (V, height, width, F).

        `grids` (L, 2) holds the maps' sizes.
        """
        table = torch.cat([features[i].permute(0, 2, 3, 1).flatten(1, 2) for i in self.maps], 1)
        grids = torch.cat([grids[i : i + 1] for i in self.maps])
        cells = grids[:, 0] * grids[:, 1]

        level = self.levels(boxes)
        # A pyramid that skips a stride has levels with no map, and torchvision pools zeros there.
        has_map = (level < len(self.maps)).unsqueeze(-1)
        level = level.clamp(max=len(self.maps) - 1)
        earlier = torch.arange(len(self.maps), device=boxes.device) < level.unsqueeze(-1)
        first_row = ((earlier.int() * cells).sum(-1) + image * cells.sum()).int()

        height, width = nn.functional.embedding(level, grids).split(1, -1)
        scale = nn.functional.embedding(level, self.scales[:, None])
        x1, y1, x2, y2 = (boxes * scale).split(1, -1)
        bins_y, bins_x = self.pooling.output_size
        y = self._taps(y1, y2, height, bins_y, has_map)
        x = self._taps(x1, x2, width, bins_x, has_map)
        y = Taps(y.rows * width.unsqueeze(-1) + first_row[:, None, None], y.weights)
        pooled: Tensor = self.sum_bins(table.flatten(0, 1), y, x)
        return pooled

    def _taps(self, start: Tensor, end: Tensor, size: Tensor, bins: int, has_map: Tensor) -> Taps:
        samples = self.pooling.sampling_ratio
        steps = (torch.arange(bins * samples, device=start.device).float() + 0.5) / samples
        at = start + steps * ((end - start).clamp(min=1) / bins)
        size = size.float()
        share = (has_map & (at >= -1) & (at <= size)).float() / samples
        at = torch.minimum(at.relu(), size - 1)
        low = at.floor()
        # Converting NaN to an index is undefined, and an overflowed network must not crash.
        cells = torch.stack([low, torch.minimum(low + 1, size - 1)], -1)
        cells = torch.where(cells >= 0, cells, 0.0).int()
        weights = torch.stack([(1 - (at - low)) * share, (at - low) * share], -1)
        return Taps(cells.view(-1, bins, 2 * samples), weights.view(-1, bins, 2 * samples))
