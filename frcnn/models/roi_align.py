"""RoIAlign over a feature pyramid, with no branch on the level.

The maps are flattened into one table with a row for each cell. A bin is then a weighted sum of
rows, and an RoI's level only changes which rows.

With an adaptive sampling ratio, the list of rows grows with the RoI. Its level bounds its area, so
only a long, thin one needs a long list. All get a short list, and the thin ones the rest too.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from frcnn.core.spec import Size
from frcnn.models.barrier import FusionBarrier
from frcnn.models.boxes import box_area
from frcnn.models.ranking import ParallelRanking
from frcnn.models.rows import true_places
from frcnn.models.taps import Axis, SumBins, Taps, adaptive_taps, fixed_taps

_THIN = 4
"""An RoI is thin if it has over this many times the samples along one side as along the other."""


@dataclass(frozen=True, kw_only=True)
class Pooling:
    """The settings of torchvision's `MultiScaleRoIAlign`, and the scale of each map it reads.

    A `sampling_ratio` of 0 is adaptive. `largest` has the largest input's short and long sides.
    """

    maps: tuple[int, ...]
    scales: tuple[float, ...]
    output_size: tuple[int, int]
    sampling_ratio: int
    canonical_scale: float
    canonical_level: int
    aligned: bool = False
    largest: Size = (800, 1333)

    def level_areas(self) -> list[float]:
        """The areas at which an RoI moves up a level: the FPN paper's formula, inverted."""
        finest, coarsest = (round(-math.log2(self.scales[i])) for i in (0, -1))
        return [
            (self.canonical_scale * 2 ** (level - self.canonical_level - 1e-6)) ** 2
            for level in range(finest + 1, coarsest + 1)
        ]

    def list_lengths(self) -> tuple[int, int]:
        """The most rows that an adaptive bin reads: if its RoI is not thin, and for any RoI."""
        lengths = {(y, x): (y + 1) * (x + 1) for y, x in self._samples()}
        stout = (n for (y, x), n in lengths.items() if max(y, x) <= _THIN * min(y, x))
        return max(stout), max(lengths.values())

    def _samples(self) -> Iterator[tuple[int, int]]:
        """Each number of samples, down and across, that an RoI within an input can have."""
        for scale, area in zip(self.scales, [*self.level_areas(), math.inf], strict=False):
            down, across = (bins / scale for bins in self.output_size)  # Pixels for each sample.
            for height, width in (self.largest, self.largest[::-1]):
                counts = range(math.floor(height / down) + 1), range(math.floor(width / across) + 1)
                pairs = itertools.product(*counts)
                yield from ((y + 1, x + 1) for y, x in pairs if y * down * x * across <= area)


class _Placed(NamedTuple):
    """V RoIs on their maps. `first_row` (V, 1) is where each one's map starts in the table."""

    y: Axis
    x: Axis
    first_row: Tensor
    has_map: Tensor

    @property
    def needs(self) -> Tensor:
        """(V,): how many rows each of an adaptive RoI's bins reads."""
        return ((self.y.samples + 1) * (self.x.samples + 1)).squeeze(-1)

    def pick(self, rois: Tensor) -> "_Placed":
        first_row, has_map = (x.int().index_select(0, rois) for x in self[2:])
        return _Placed(self.y.pick(rois), self.x.pick(rois), first_row, has_map > 0)


class Room(NamedTuple):
    """For fixed shapes: of the `rois` in each image, how many may be `thin`."""

    rois: int
    thin: int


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
        self.short_list, self.long_list = (
            (0, 0) if pooling.sampling_ratio else pooling.list_lengths()
        )
        self.room: Room | None = None
        """With none, the thin RoIs are as many as there are."""
        self.has_fixed_lists = False
        self.barrier = FusionBarrier()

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
        table, placed = table.flatten(0, 1), self._place(grids, boxes, image)
        if samples := self.pooling.sampling_ratio:
            axes = zip(placed[:2], self.pooling.output_size, strict=True)
            y, x = (fixed_taps(axis, bins, samples, placed.has_map) for axis, bins in axes)
            return self._sum(table, placed, y, x, paired=False)
        pooled = self._sum_adaptive(table, placed, range(self.short_list))
        rest = range(self.short_list, self._longest_list(placed))
        if not rest:
            return pooled
        rois, is_thin = self._thin_rois(placed)
        more: Tensor = self.barrier(self._sum_adaptive(table, placed.pick(rois), rest))
        order = torch.arange(rois.shape[0], device=rois.device)
        place = torch.zeros_like(image).index_put((rois,), order)
        return pooled + more.index_select(0, place) * is_thin.to(more.dtype).view(-1, 1, 1, 1)

    def count_thin(self, grids: Tensor, boxes: Tensor, image: Tensor) -> Tensor:
        """In each image, as (N, 1)."""
        assert self.room
        is_thin = self._place(grids, boxes, image).needs > self.short_list
        return is_thin.float().view(-1, self.room.rois).sum(1, keepdim=True)

    def _place(self, grids: Tensor, boxes: Tensor, image: Tensor) -> _Placed:
        grids = torch.cat([grids[i : i + 1] for i in self.maps])
        cells = grids[:, 0] * grids[:, 1]

        level = self.levels(boxes)
        # A pyramid that skips a stride has levels with no map, and torchvision pools zeros there.
        has_map = (level < len(self.maps)).unsqueeze(-1)
        level = level.clamp(max=len(self.maps) - 1)
        earlier = torch.arange(len(self.maps), device=boxes.device) < level.unsqueeze(-1)
        first_row = ((earlier.int() * cells).sum(-1) + image * cells.sum()).int()

        height, width = nn.functional.embedding(level, grids).float().split(1, -1)
        scaled = boxes * nn.functional.embedding(level, self.scales[:, None])
        x1, y1, x2, y2 = (scaled - 0.5 if self.pooling.aligned else scaled).split(1, -1)
        shortest, (bins_y, bins_x) = 0 if self.pooling.aligned else 1, self.pooling.output_size
        y = Axis(y1, (y2 - y1).clamp(min=shortest) / bins_y, height)
        x = Axis(x1, (x2 - x1).clamp(min=shortest) / bins_x, width)
        return _Placed(y, x, first_row.unsqueeze(-1), has_map)

    def _sum(self, table: Tensor, placed: _Placed, y: Taps, x: Taps, *, paired: bool) -> Tensor:
        rows = y.rows * placed.x.size.int().unsqueeze(-1) + placed.first_row.unsqueeze(-1)
        pooled: Tensor = self.sum_bins(table, Taps(rows, y.weights), x, paired)
        return pooled

    def _sum_adaptive(self, table: Tensor, placed: _Placed, part: range) -> Tensor:
        """That `part` of each bin's list, which goes through its cells row by row."""
        places = torch.arange(part.start, part.stop, device=table.device).float()
        across = placed.x.samples + 1
        down = ((places + 0.5) / across).floor()
        y = adaptive_taps(placed.y, self.pooling.output_size[0], down)
        x = adaptive_taps(placed.x, self.pooling.output_size[1], places - down * across)
        y = Taps(y.rows, y.weights * placed.has_map.float().unsqueeze(-1))
        return self._sum(table, placed, y, x, paired=True)

    def _longest_list(self, placed: _Placed) -> int:
        """Training and slimming use larger inputs than the model's own, and any shapes."""
        if self.has_fixed_lists:
            return self.long_list
        return int(torch.cat([placed.needs, placed.needs.new_zeros(1)]).nan_to_num().max())

    def _thin_rois(self, placed: _Placed) -> tuple[Tensor, Tensor]:
        """The places of at least one RoI, among them the thin ones, and which RoIs are thin."""
        is_thin = placed.needs > self.short_list
        places = torch.arange(is_thin.shape[0], device=is_thin.device)
        if self.room is None:
            return true_places(is_thin | (places == 0)), is_thin
        _, chosen = ParallelRanking()(is_thin.float().view(-1, self.room.rois), self.room.thin)
        return places.view(-1, self.room.rois).gather(1, chosen).flatten(), is_thin
