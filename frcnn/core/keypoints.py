"""Finds keypoints in their heat maps as torchvision does: at the peak of each map, once it has been
resized bicubically to its box."""

import functools

import numpy as np

from frcnn.core.boxes import Floats

_OVERSHOOT = 0.1876
"""The most that bicubic interpolation passes the values around it, as a share of their range."""


def find_keypoints(maps: Floats, boxes: Floats) -> Floats:
    """(n, K, 3) x, y and score, from (n, K, rows, columns) maps. All are in resized pixels."""
    points = np.empty((*maps.shape[:2], 3), np.float32)
    sides = np.maximum(boxes[:, 2:] - boxes[:, :2], 1)
    pixels = np.ceil(sides)
    for i, (width, height) in enumerate(pixels.astype(int).tolist()):
        points[i] = _peaks(maps[i], height, width)
    points[..., :2] = (points[..., :2] + 0.5) * (sides / pixels)[:, None] + boxes[:, None, :2]
    return points


def _peaks(maps: Floats, height: int, width: int) -> Floats:
    """Each map's column, row and value. Only the rows that could hold its peak are ever widened."""
    count, rows, columns = maps.shape
    each, across = np.arange(count), _bicubic(columns, width)
    tall = maps.transpose(0, 2, 1) @ _bicubic(rows, height)  # (K, columns, height)
    highest, lowest = tall.max(1), tall.min(1)
    reached = (tall[each, :, highest.argmax(1)] @ across).max(1, keepdims=True)
    bounds = highest + _OVERSHOOT * (highest - lowest) + 1e-4 * np.abs(highest)
    which, row = np.nonzero(bounds >= reached)
    best = np.full((count, height), -np.inf, np.float32)
    best[which, row] = (tall[which, :, row] @ across).max(1)
    row = best.argmax(1)
    values = tall[each, :, row] @ across
    return np.stack([values.argmax(1), row, values.max(1)], 1).astype(np.float32)


@functools.lru_cache(maxsize=256)
def _bicubic(old: int, new: int) -> Floats:
    """The (old, new) weights of PyTorch's resize, with half-pixel centres and repeated edges."""
    at = (np.arange(new) + 0.5) * old / new - 0.5
    cells = np.floor(at).astype(int) + np.arange(-1, 3)[:, None]
    gap, a = np.abs(at - cells), -0.75
    near, far = ((a + 2) * gap - a - 3) * gap**2 + 1, a * (((gap - 5) * gap + 8) * gap - 4)
    places = cells.clip(0, old - 1) * new + np.arange(new)
    weights = np.bincount(places.ravel(), np.where(gap <= 1, near, far).ravel(), old * new)
    return weights.reshape(old, new).astype(np.float32)
