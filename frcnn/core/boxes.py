"""Box geometry on the host, on float32 xyxy arrays."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from frcnn.core.spec import Size

Floats = NDArray[np.float32]


def box_iou(a: Floats, b: Floats) -> Floats:
    """The (len(a), len(b)) matrix of intersection over union."""
    ax1, ay1, ax2, ay2 = a.T[:, :, None]
    bx1, by1, bx2, by2 = b.T
    width = np.maximum(np.minimum(ax2, bx2) - np.maximum(ax1, bx1), 0)
    height = np.maximum(np.minimum(ay2, by2) - np.maximum(ay1, by1), 0)
    shared = width * height
    union = (ax2 - ax1) * (ay2 - ay1) + (bx2 - bx1) * (by2 - by1) - shared
    return np.asarray(shared / np.maximum(union, np.float32(1e-30)))


def greedy_nms(boxes: Floats, scores: Floats, threshold: float, top_n: int) -> NDArray[np.int64]:
    """NMS within each of G groups of (G, M, 4) boxes. Negative (G, M) scores are no boxes.

    Returns the flat indices of the best `top_n` survivors, best first.
    """
    flat = scores.ravel()
    order = np.flatnonzero(flat >= 0)
    order = order[np.argsort(-flat[order], kind="stable")]
    dropped = np.zeros(scores.shape, bool)
    kept: list[int] = []
    for index in order.tolist():
        group, row = divmod(index, scores.shape[1])
        if not dropped[group, row]:
            kept.append(index)
            if len(kept) == top_n:
                break
            dropped[group] |= box_iou(boxes[group, row, None], boxes[group])[0] > threshold
    return np.array(kept, np.int64)


def rescale(boxes: Floats, old: Size, new: Size) -> Floats:
    """Boxes in an image of size `old`, moved to one of size `new`. Each axis has its own ratio."""
    ratio_y, ratio_x = np.array(new, np.float32) / np.array(old, np.float32)
    return boxes * np.array([ratio_x, ratio_y, ratio_x, ratio_y], np.float32)


def cell_anchors(
    sizes: Sequence[float], ratios: Sequence[float], *, rounded: bool = True
) -> Floats:
    """The (A, 4) anchors of a cell, ratio by ratio. A ratio is height over width."""
    sides, root = np.array(sizes, np.float32), np.sqrt(np.array(ratios, np.float32))[:, None]
    heights, widths = root * sides, 1 / root * sides
    corners = np.stack([-widths, -heights, widths, heights], -1).reshape(-1, 4) / 2
    return np.asarray(corners.round() if rounded else corners, np.float32)
