"""The textbook anchor-box toolkit, on the detector's own IoU, coding and NMS.

Boxes here are xyxy from 0 to 1, and a ratio is width over height (torchvision's is the inverse).
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from frcnn.models.boxes import BoxCoder, box_iou, take_boxes
from frcnn.models.nms import GreedyNms

__all__ = ["box_iou", "multibox_detection", "multibox_prior", "multibox_target"]
_CODER = BoxCoder((10, 10, 5, 5), max_log_growth=math.inf)


def multibox_prior(data: Tensor, sizes: Sequence[float], ratios: Sequence[float]) -> Tensor:
    """(1, H·W·(n + m - 1), 4) anchors on the pixel centres of (..., H, W) `data`.

    Each size comes with the first ratio, and then the first size with each other ratio.
    """
    height, width = data.shape[-2:]
    pairs = [(size, ratios[0]) for size in sizes] + [(sizes[0], ratio) for ratio in ratios[1:]]
    sides = [(s * math.sqrt(r) * height / width, s / math.sqrt(r)) for s, r in pairs]
    half = torch.tensor(sides, device=data.device) / 2
    x, y = ((torch.arange(n, device=data.device) + 0.5) / n for n in (width, height))
    centres = torch.stack(torch.meshgrid(x, y, indexing="xy"), -1).repeat(1, 1, 2)
    return (centres[:, :, None] + torch.cat([-half, half], 1)).view(1, -1, 4)


def multibox_target(
    anchors: Tensor, labels: Tensor, iou_threshold: float = 0.5
) -> tuple[Tensor, Tensor, Tensor]:
    """Offsets (B, 4A), their mask (B, 4A) and classes (B, A), with 0 for the background.

    `anchors` is (1, A, 4), and `labels` (B, G, 5): a class, or -1 for padding, and a box.
    """
    batch, count = len(labels), anchors.shape[1]
    # One row of padding gives an image with no boxes something to index.
    labels = torch.cat([labels, labels.new_full((batch, 1, 5), -1)], 1)
    classes, boxes = labels[..., 0].long(), labels[..., 1:]
    overlaps = box_iou(boxes, anchors).nan_to_num().masked_fill(classes[..., None] < 0, -1)
    best, box = overlaps.max(1)
    box[best < iou_threshold] = -1
    images = torch.arange(batch, device=anchors.device)
    for _ in range(labels.shape[1] - 1):
        largest, place = overlaps.flatten(1).max(1)
        row, column = place // count, place % count
        box[images, column] = torch.where(largest >= 0, row, box[images, column])
        overlaps[images, row] = overlaps[images, :, column] = -1
    mask = (box >= 0)[..., None].expand(-1, -1, 4)
    offsets = _CODER.encode(take_boxes(boxes, box.relu()), anchors).masked_fill(~mask, 0)
    return (
        offsets.flatten(1),
        mask.flatten(1).float(),
        (classes.gather(1, box.relu()) + 1) * (box >= 0),
    )


def multibox_detection(
    cls_probs: Tensor,
    offset_preds: Tensor,
    anchors: Tensor,
    nms_threshold: float = 0.5,
    pos_threshold: float = 0.01,
) -> Tensor:
    """(B, A, 6) rows of class, confidence and box, from (B, C + 1, A) probabilities.

    Kept rows come first, best first. A suppressed row has class -1, and so has one under
    `pos_threshold`, whose confidence is the background's: one minus its own.
    """
    confidence, classes = cls_probs[:, 1:].max(1)
    confidence, order = confidence.sort(dim=1, descending=True, stable=True)
    boxes = take_boxes(_CODER.decode(offset_preds.reshape(len(order), -1, 4), anchors), order)
    confident = confidence >= pos_threshold
    keep, _ = GreedyNms(nms_threshold)(boxes.detach(), confident)
    classes = torch.where(keep, classes.gather(1, order), -1).to(boxes.dtype)
    confidence = torch.where(confident, confidence, 1 - confidence)
    rows = torch.cat([classes[..., None], confidence[..., None], boxes], -1)
    return rows.take_along_dim((~keep).int().argsort(dim=1, stable=True)[..., None], 1)
