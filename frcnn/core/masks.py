"""Masks that stay small until they are asked for, and are then pasted only inside their boxes."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, overload

import numpy as np
from numpy.typing import NDArray

from frcnn.core.boxes import Floats
from frcnn.core.spec import Pasting, Size

Bitmap = NDArray[np.bool_]
RunLengths = dict[str, Any]
"""COCO's form: {"size": [height, width], "counts": text}."""


class Patch(NamedTuple):
    """Part of a mask, with its top-left corner at (x, y). All of the mask outside it is False."""

    x: int
    y: int
    pixels: Bitmap

    @property
    def region(self) -> tuple[slice, slice]:
        height, width = self.pixels.shape
        return slice(self.y, self.y + height), slice(self.x, self.x + width)


@dataclass(frozen=True)
class _Map:
    """A head's probabilities, for a box in a picture of `size` whose corner lies at `origin`."""

    probabilities: Floats
    box: Floats
    size: Size
    pasting: Pasting
    origin: tuple[int, int] = (0, 0)

    def paste(self) -> Patch:
        """Both rules are bilinear, so each is a matrix on either side of the map."""
        (rows, columns), (x1, y1, x2, y2) = self.probabilities.shape, self.box
        place = _resized if self.pasting == "resized" else _sampled
        y, down = place(y1, y2, rows, columns, self.size[0])
        x, across = place(x1, x2, columns, columns, self.size[1])
        # Column by column, which is how run lengths go.
        values = (across @ (down @ self.probabilities).T).T
        pixels = values > 0.5 if self.pasting == "resized" else values >= 0.5
        return Patch(x + self.origin[0], y + self.origin[1], pixels)


def _resized(start: Any, end: Any, cells: int, width: int, limit: int) -> tuple[int, Floats]:
    """torchvision's rule. The map gets a border of zeros, and is resized to whole pixels."""
    half = np.float32(0.5)
    middle, reach = (end + start) * half, (end - start) * half * np.float32((width + 2) / width)
    first, last = int(middle - reach), int(middle + reach)
    pixels = np.arange(max(first, 0), min(last + 1, limit), dtype=np.float32)
    step = np.float32(cells + 2) / np.float32(max(last - first + 1, 1))
    return max(first, 0), _bilinear((pixels - first + half) * step - half - 1, cells)


def _sampled(start: Any, end: Any, cells: int, width: int, limit: int) -> tuple[int, Floats]:
    """detectron2's and MMDetection's. The map is sampled at each pixel's centre."""
    first, last = max(int(np.floor(start)) - 1, 0), min(int(np.ceil(end)) + 1, limit)
    centres = np.arange(first, last, dtype=np.float32) + np.float32(0.5)
    shares = (centres - start) / (end - start) if end > start else np.full_like(centres, 0.5)
    return first, _bilinear(shares * cells - np.float32(0.5), cells)


def _bilinear(places: Floats, cells: int) -> Floats:
    """The (places, cells) weights that read a row of cells, with zeros beyond its ends."""
    gaps = np.abs(places[:, None] - np.arange(cells, dtype=np.float32))
    return np.asarray(np.maximum(1 - gaps, 0))


@dataclass(frozen=True)
class _Encoded:
    run_lengths: RunLengths

    def paste(self) -> Patch:
        return _tight(coco_masks().decode(dict(self.run_lengths)).view(bool))


_Piece = _Map | _Encoded | Patch


class Masks(Sequence[Bitmap]):
    """`masks[i]` is a boolean (height, width) array, made when it is asked for.

    `patch` and `run_lengths` give a mask without making a whole image. `np.array(masks)` has all.
    """

    def __init__(self, pieces: Iterable[tuple[_Piece, ...]], image_size: Size) -> None:
        self._pieces, self.image_size = list(pieces), image_size

    @classmethod
    def from_maps(cls, maps: Floats, boxes: Floats, size: Size, pasting: Pasting) -> "Masks":
        pairs = zip(maps.copy(), boxes.copy(), strict=True)
        return cls(((_Map(values, box, size, pasting),) for values, box in pairs), size)

    @classmethod
    def from_bitmaps(cls, bitmaps: Iterable[Bitmap], size: Size) -> "Masks":
        return cls(((_tight(bitmap),) for bitmap in bitmaps), size)

    @classmethod
    def from_run_lengths(cls, masks: Iterable[RunLengths], size: Size) -> "Masks":
        return cls(((_Encoded(mask),) for mask in masks), size)

    @classmethod
    def from_tiles(
        cls, tiles: Sequence["Masks"], corners: Sequence[tuple[int, int]], size: Size
    ) -> "Masks":
        """All the masks that a network gave for some tiles, whose `corners` are (x, y)."""
        own = (
            (piece, corner)
            for tile, corner in zip(tiles, corners, strict=True)
            for (piece,) in tile._pieces
        )
        return cls(((replace(piece, origin=corner),) for piece, corner in own), size)  # type: ignore[type-var]

    def unions(self, groups: Iterable[Iterable[int]]) -> "Masks":
        joined = (tuple(x for i in group for x in self._pieces[i]) for group in groups)
        return Masks(joined, self.image_size)

    def patch(self, i: int) -> Patch:
        patches = [x if isinstance(x, Patch) else x.paste() for x in self._pieces[i]]
        return patches[0] if len(patches) == 1 else _union(patches)

    def run_lengths(self, i: int) -> RunLengths:
        first, *others = self._pieces[i]
        if isinstance(first, _Encoded) and not others:
            return first.run_lengths
        (x, y, pixels), (height, width) = self.patch(i), self.image_size
        columns = np.zeros((pixels.shape[1], pixels.shape[0] + 2), bool)
        columns[:, 1:-1] = pixels.T
        column, row = np.divmod(np.flatnonzero(columns[:, 1:] != columns[:, :-1]), len(pixels) + 1)
        # A run that goes on from the foot of one column to the top of the next has no edge there.
        edges, times = np.unique((x + column) * height + y + row, return_counts=True)
        edges = edges[(times == 1) & (edges < height * width)]
        counts = np.diff(edges, prepend=0, append=height * width).tolist()
        return compressed({"size": [height, width], "counts": counts})

    def __len__(self) -> int:
        return len(self._pieces)

    @overload
    def __getitem__(self, which: int) -> Bitmap: ...

    @overload
    def __getitem__(self, which: slice | NDArray[Any]) -> "Masks": ...

    def __getitem__(self, which: Any) -> "Bitmap | Masks":
        if not isinstance(which, int | np.integer):
            return self.unions([i] for i in np.arange(len(self))[which])
        patch, bitmap = self.patch(int(which)), np.zeros(self.image_size, bool)
        bitmap[patch.region] = patch.pixels
        return bitmap

    def __iter__(self) -> Iterator[Bitmap]:
        return map(self.__getitem__, range(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        bitmaps = np.zeros((len(self), *self.image_size), dtype or bool)
        for i, patch in enumerate(map(self.patch, range(len(self)))):
            bitmaps[i][patch.region] = patch.pixels
        return bitmaps

    def __repr__(self) -> str:
        return f"Masks({len(self)} of {self.image_size[0]}x{self.image_size[1]})"


def difference(a: Patch, b: Patch) -> float:
    """The share of their union that only one of them has. Two empty masks do not differ."""
    union, first, second = (int(np.count_nonzero(x.pixels)) for x in (_union([a, b]), a, b))
    return (2 * union - first - second) / max(union, 1)


def compressed(mask: dict[str, Any]) -> RunLengths:
    """From COCO's other form, in which `counts` is a list."""
    counts = coco_masks().frPyObjects(mask, *mask["size"])["counts"]
    return {"size": list(mask["size"]), "counts": counts.decode()}


def checked_run_lengths(mask: Any) -> RunLengths:
    """From a file, in either form. Raises ValueError unless the runs fill the size, since the
    library that decodes them would trust them."""
    height, width = map(int, mask["size"])
    counts = mask["counts"]
    runs = _runs_in(counts) if isinstance(counts, str) else [int(run) for run in counts]
    if min(height, width) < 1 or min(runs) < 0 or not sum(runs) == height * width < 2**31:
        raise ValueError("a mask's run lengths do not fill its size")
    return compressed({"size": [height, width], "counts": runs})


def _runs_in(text: str) -> list[int]:
    """A number takes five bits of each letter, lowest first, and the sixth says that more follow.
    From the fourth on, each is the change since the last run of the same kind."""
    runs: list[int] = []
    value = shift = 0
    for code in (ord(letter) - ord("0") for letter in text):
        value, shift = value | (code & 31) << shift, shift + 5
        if not code & 32 or shift > 35:
            value -= (1 << shift) * bool(code & 16)
            runs.append(value + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    return runs


def coco_masks() -> Any:
    from faster_coco_eval.core import mask

    return mask


def _tight(bitmap: Bitmap) -> Patch:
    rows, columns = np.flatnonzero(bitmap.any(1)), np.flatnonzero(bitmap.any(0))
    if not len(rows):
        return Patch(0, 0, np.zeros((0, 0), bool))
    x, y = int(columns[0]), int(rows[0])
    return Patch(x, y, bitmap[y : rows[-1] + 1, x : columns[-1] + 1].copy())


def _union(patches: Sequence[Patch]) -> Patch:
    x, y = min(patch.x for patch in patches), min(patch.y for patch in patches)
    moved = [Patch(patch.x - x, patch.y - y, patch.pixels) for patch in patches]
    pixels = np.zeros([max(patch.region[axis].stop for patch in moved) for axis in (0, 1)], bool)
    for patch in moved:
        pixels[patch.region] |= patch.pixels
    return Patch(x, y, pixels)
