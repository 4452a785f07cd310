"""Cuts a large image into overlapping tiles of one shape, and joins their detections.

Two detections from neighbouring tiles are one object if they agree in the area that both tiles
show. The object's box is that of a tile that saw it whole, or else the union of its parts,
and so is its mask.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from frcnn.core.boxes import Floats, box_iou
from frcnn.core.detections import Detections
from frcnn.core.errors import FrcnnError
from frcnn.core.masks import Masks
from frcnn.core.spec import Size

_EDGE = 0.015
"""A box that comes within this share of a tile's side of its edge may go on beyond it."""
_AGREEMENT = 0.5
_MOST_TILES = 100_000


@dataclass(frozen=True)
class Tiling:
    """`overlap` is the least that neighbours share, in pixels: by default a fifth of a tile."""

    size: Size
    overlap: int

    @classmethod
    def of(cls, size: Size, overlap: int | None = None) -> "Tiling":
        is_pair = isinstance(size, tuple | list) and len(size) == 2
        if not (is_pair and all(isinstance(n, int | np.integer) and n >= 32 for n in size)):
            raise FrcnnError(f"A tile is (height, width), each at least 32, got {size!r:.40}.")
        overlap = min(size) // 5 if overlap is None else overlap
        if not (isinstance(overlap, int | np.integer) and 0 < overlap <= min(size) * 3 // 4):
            raise FrcnnError(
                f"The overlap must be from 1 to {min(size) * 3 // 4} pixels, got {overlap!r:.40}."
            )
        return cls((int(size[0]), int(size[1])), int(overlap))

    def windows(self, image: Size) -> NDArray[np.int64]:
        """The tiles, as (rows, columns, 4) xyxy boxes, spread evenly from edge to edge."""
        height, width = map(min, self.size, image)
        ys, xs = (
            np.linspace(
                0, length - side, math.ceil((length - side) / (tile - self.overlap)) + 1
            ).round()
            for length, side, tile in zip(image, (height, width), self.size, strict=True)
        )
        if len(ys) * len(xs) > _MOST_TILES:
            raise FrcnnError(f"That would be over {_MOST_TILES:,} tiles: use larger ones.")
        x, y = np.meshgrid(xs, ys)
        return np.stack([x, y, x + width, y + height], -1).astype(np.int64)


class _Seen(NamedTuple):
    """A tile's detections, in the whole image's pixels, and their numbers among all tiles'."""

    window: Floats
    boxes: Floats
    labels: NDArray[np.int64]
    numbers: NDArray[np.int64]


def join_tiles(windows: NDArray[np.int64], results: Sequence[Detections], size: Size) -> Detections:
    """`results` are those of `windows`, row by row. Time grows only with the number of tiles."""
    counts = list(map(len, results))
    tile_of = np.repeat(np.arange(len(results)), counts)
    own_window = windows.reshape(-1, 4).astype(np.float32)[tile_of]
    boxes = np.concatenate([found.boxes for found in results]) + own_window[:, [0, 1, 0, 1]]
    scores, labels = (
        np.concatenate([getattr(x, name) for x in results]) for name in ("scores", "labels")
    )
    cut = _cut_sides(boxes, own_window, size)
    seen = [
        _Seen(window.astype(np.float32), boxes[numbers], labels[numbers], numbers)
        for window, numbers in zip(
            windows.reshape(-1, 4),
            np.split(np.arange(len(boxes)), np.cumsum(counts)[:-1]),
            strict=True,
        )
    ]
    redundant, links = np.zeros(len(boxes), bool), []
    for first, second in _neighbours(windows):
        a, b = seen[first], seen[second]
        links += _links(a, b)
        for one, other in ((a, b), (b, a)):
            # A part, where the other tile shows all of that and what lies beyond it too.
            is_inside = ~_cut_sides(one.boxes, other.window, size).any(1)
            redundant[one.numbers] |= cut[one.numbers].any(1) & is_inside

    chosen, sources, is_whole = [], [], np.asarray(~cut.any(1))
    for members in _objects(links, tile_of, redundant):
        whole = [i for i in members if is_whole[i]]
        best = max(whole or members, key=scores.item)
        if not whole:
            boxes[best] = [*boxes[members, :2].min(0), *boxes[members, 2:].max(0)]
        chosen.append(best)
        sources.append([best] if whole else members)
    joined = Detections(boxes, scores, labels, size, results[0].class_names)
    joined = joined[np.array(chosen, np.int64)]
    corners = windows.reshape(-1, 4)[:, :2]
    joined = replace(
        joined,
        masks=_joined_masks(results, corners, sources, size),
        keypoints=_joined_keypoints(results, corners[tile_of], sources),
    )
    return joined[np.argsort(-joined.scores, kind="stable")]


def _joined_masks(
    results: Sequence[Detections], corners: NDArray[np.int64], sources: list[list[int]], size: Size
) -> Masks | None:
    """`sources` has the detections that each object is made from."""
    tiles = [found.masks for found in results if found.masks is not None]
    return Masks.from_tiles(tiles, corners.tolist(), size).unions(sources) if tiles else None


def _joined_keypoints(
    results: Sequence[Detections], corners: NDArray[np.int64], sources: list[list[int]]
) -> Floats | None:
    """An object in parts gets each point from the part that is surest of it."""
    tiles = [found.keypoints for found in results if found.keypoints is not None]
    if not tiles:
        return None
    points, each = np.concatenate(tiles), np.arange(tiles[0].shape[1])
    points[..., :2] += corners[:, None]
    best = [points[parts][points[parts, :, 2].argmax(0), each] for parts in sources]
    return np.array(best, np.float32).reshape(-1, *points.shape[1:])


def _cut_sides(boxes: Floats, windows: Floats, size: Size) -> NDArray[np.bool_]:
    """(n, 4): which sides of each box reach an edge of its window that is not the image's."""
    margin = _EDGE * (windows[..., 2:] - windows[..., :2]).min(-1, keepdims=True)
    room = (boxes - windows) * np.array([1, 1, -1, -1], np.float32)
    return np.asarray((room < margin) & (windows != np.array([0, 0, size[1], size[0]])))


def _neighbours(windows: NDArray[np.int64]) -> Iterator[tuple[int, int]]:
    """Each pair of tiles that overlap, once, by their places in the list."""
    rows, columns, _ = windows.shape

    def overlapping(starts: NDArray[np.int64], ends: NDArray[np.int64]) -> list[range]:
        firsts, lasts = np.searchsorted(ends, starts, "right"), np.searchsorted(starts, ends)
        return list(map(range, firsts, lasts))

    down, across = (
        overlapping(windows[:, 0, 1], windows[:, 0, 3]),
        overlapping(windows[0, :, 0], windows[0, :, 2]),
    )
    for row, column in np.ndindex(rows, columns):
        for other in itertools.product(down[row], across[column]):
            if other > (row, column):
                yield row * columns + column, other[0] * columns + other[1]


def _links(a: _Seen, b: _Seen) -> list[tuple[float, int, int]]:
    """The agreement and the numbers of the pairs that may be one object."""
    low, high = np.maximum(a.window[:2], b.window[:2]), np.minimum(a.window[2:], b.window[2:])
    clipped = (x.boxes.clip(np.tile(low, 2), np.tile(high, 2)) for x in (a, b))
    agreement = box_iou(*clipped) * (a.labels[:, None] == b.labels)
    pairs = np.argwhere(agreement > _AGREEMENT).tolist()
    return [(float(agreement[i, j]), int(a.numbers[i]), int(b.numbers[j])) for i, j in pairs]


def _objects(
    links: list[tuple[float, int, int]], tile_of: NDArray[np.int64], redundant: NDArray[np.bool_]
) -> Iterator[list[int]]:
    """Groups of detections, the closest links first. Two from one tile are never grouped."""
    groups = {number: [number] for number in np.flatnonzero(~redundant).tolist()}
    for _, a, b in sorted(links, reverse=True):
        if a in groups and b in groups and set(tile_of[groups[a]]).isdisjoint(tile_of[groups[b]]):
            merged = groups[a] + groups[b]
            groups.update(dict.fromkeys(merged, merged))
    return (members for number, members in groups.items() if members[0] == number)
