"""The resizes on bytes that detectron2 and MMDetection use: Pillow's and OpenCV's, to the bit.

Each is a table of whole-number weights for either axis. The GPU's kernel reads the same tables.
"""

import functools

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from frcnn.core.spec import ResizeFilter, Size

Bytes = NDArray[np.uint8]
Table = NDArray[np.int32]
PILLOW_BITS, OPENCV_BITS = 22, 11
_BLOCK = 32  # This many rows at a time stay in the cache.


def resize_bytes(pixels: Bytes, size: Size, kind: ResizeFilter) -> Bytes:
    """(height, width, channels) pixels, at the new `size`."""
    if kind == "opencv":
        return _as_opencv(pixels, size)
    # Pillow would take two or four bands to end in alpha, and multiply the others by it.
    parts = [pixels] if pixels.shape[2] == 3 else pixels.transpose(2, 0, 1)
    resized = [_as_pillow(Image.fromarray(part), size) for part in parts]
    return resized[0] if resized[0].ndim == 3 else np.dstack(resized)


def _as_pillow(picture: Image.Image, size: Size) -> Bytes:
    """Across and then down, spelled out, since Pillow 13 takes some tall pictures the other way."""
    for height in (picture.height, size[0]):
        picture = picture.resize((size[1], height), Image.Resampling.BILINEAR)
    return np.asarray(picture)


@functools.lru_cache(maxsize=64)
def tables(old: Size, new: Size, kind: ResizeFilter) -> tuple[Table, Table]:
    """For each new row, and then each new column: the first old one that it reads, and the weights
    of that and those after it. Reading stops at the picture's edges."""
    if kind == "pillow":
        return _pillow_table(old[0], new[0]), _pillow_table(old[1], new[1])
    return _opencv_table(old[0], new[0], is_across=False), _opencv_table(
        old[1], new[1], is_across=True
    )


def _pillow_table(old: int, new: int) -> Table:
    """A triangle that widens as the picture shrinks, which is its antialiasing."""
    scale = old / new
    reach, centres = max(scale, 1.0), (np.arange(new)[:, None] + 0.5) * scale
    first = np.maximum((centres - reach + 0.5).astype(int), 0)
    end = np.minimum((centres + reach + 0.5).astype(int), old)
    cells = first + np.arange((end - first).max())
    weights = np.maximum(1 - np.abs((cells - centres + 0.5) * (1 / reach)), 0) * (cells < end)
    weights /= weights.cumsum(1)[:, -1:]  # Added up in Pillow's order.
    return np.hstack([first, 0.5 + weights * (1 << PILLOW_BITS)]).astype(np.int32)


def _opencv_table(old: int, new: int, *, is_across: bool) -> Table:
    at = ((np.arange(new) + 0.5) * (1 / (new / old)) - 0.5).astype(np.float32)
    if is_across:  # Down the picture it reads the edge twice, which rounds differently.
        at = at.clip(0, old - 1)
    first = np.floor(at)
    weights = np.stack([1 - (at - first), at - first], 1) * (1 << OPENCV_BITS)
    return np.column_stack([first, weights.round()]).astype(np.int32)


def _as_opencv(pixels: Bytes, size: Size) -> Bytes:
    height, width, channels = pixels.shape
    down, across = tables((height, width), size, "opencv")
    columns = np.minimum(across[:, :1] + [0, 1], width - 1)
    left, right = (columns.T[..., None] * channels + np.arange(channels)).reshape(2, -1)
    left_weight, right_weight = across[:, 1:].T.repeat(channels, 1)
    rows, result = pixels.reshape(height, -1), np.empty((size[0], len(left)), np.uint8)
    for start in range(0, size[0], _BLOCK):
        block = down[start : start + _BLOCK]
        wanted, places = np.unique((block[:, :1] + [0, 1]).clip(0, height - 1), return_inverse=True)
        own = rows[wanted]
        wide = (own.take(left, 1) * left_weight + own.take(right, 1) * right_weight) >> 4
        top, bottom = (
            (wide[places.reshape(-1, 2)[:, tap]] * block[:, 1 + tap, None]) >> 16 for tap in (0, 1)
        )
        result[start : start + _BLOCK] = (top + bottom + 2) >> 2
    return result.reshape(*size, channels)
