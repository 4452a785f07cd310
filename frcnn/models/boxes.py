"""Box geometry on (..., 4) xyxy tensors: overlap, clipping and coding."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


def box_area(boxes: Tensor) -> Tensor:
    x1, y1, x2, y2 = boxes.unbind(-1)
    return (x2 - x1) * (y2 - y1)


def box_intersection(a: Tensor, b: Tensor) -> Tensor:
    """The area shared by each pair from (..., M, 4) and (..., P, 4), as (..., M, P)."""
    ax1, ay1, ax2, ay2 = a.split(1, -1)
    bx1, by1, bx2, by2 = b.transpose(-1, -2).split(1, -2)
    width = torch.minimum(ax2, bx2) - torch.maximum(ax1, bx1)
    height = torch.minimum(ay2, by2) - torch.maximum(ay1, by1)
    return width.relu() * height.relu()


def box_iou(a: Tensor, b: Tensor) -> Tensor:
    """Intersection over union of each pair from (..., M, 4) and (..., P, 4), as (..., M, P)."""
    shared = box_intersection(a, b)
    return shared / (box_area(a).unsqueeze(-1) + box_area(b).unsqueeze(-2) - shared)


def clip_boxes(boxes: Tensor, sizes: Tensor) -> Tensor:
    """Clip (N, X, Y, 4) boxes to their images, whose `sizes` are (N, 2)."""
    height, width = sizes.float().split(1, -1)
    limits = torch.cat([width, height, width, height], -1)
    return torch.minimum(boxes.relu(), limits[:, None, None])


def has_sides(boxes: Tensor, min_side: float) -> Tensor:
    x1, y1, x2, y2 = boxes.unbind(-1)
    return torch.minimum(x2 - x1, y2 - y1) >= min_side


def take_boxes(boxes: Tensor, index: Tensor) -> Tensor:
    """Rows `index` (N, P) of (N, M, 4) `boxes`."""
    return boxes.gather(1, index.unsqueeze(-1).expand(-1, -1, 4))


@dataclass(frozen=True)
class BoxCoder:
    """Converts between boxes and their (dx, dy, dw, dh) offsets from reference boxes."""

    weights: tuple[float, float, float, float]
    max_log_growth: float = math.log(1000 / 16)
    limits_shrinking: bool = False

    def encode(self, boxes: Tensor, references: Tensor) -> Tensor:
        centre, size = _centre_and_size(boxes)
        reference_centre, reference_size = _centre_and_size(references)
        shift = (centre - reference_centre) / reference_size
        deltas = torch.cat([shift, torch.log(size / reference_size)], -1)
        return deltas * deltas.new_tensor(self.weights)

    def decode(self, deltas: Tensor, references: Tensor) -> Tensor:
        centre, size = _centre_and_size(references)
        # Scalars, not a tensor of weights: making one would be a copy inside a CUDA graph.
        dx, dy, dw, dh = (d / w for d, w in zip(deltas.split(1, -1), self.weights, strict=True))
        centre = torch.cat([dx, dy], -1) * size + centre
        least = -self.max_log_growth if self.limits_shrinking else None
        half = torch.cat([dw, dh], -1).clamp(least, self.max_log_growth).exp() * size * 0.5
        return torch.cat([centre - half, centre + half], -1)


def _centre_and_size(boxes: Tensor) -> tuple[Tensor, Tensor]:
    low, high = boxes.split(2, -1)
    size = high - low
    return low + 0.5 * size, size
