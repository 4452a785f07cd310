"""How well a model's anchors cover a dataset's boxes, and which anchors would do better."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from torch import Tensor

from frcnn.core.boxes import cell_anchors, rescale
from frcnn.core.errors import FrcnnError
from frcnn.core.settings import Groups, Overrides, Settings
from frcnn.core.spec import Transform
from frcnn.datasets import Dataset, Sample
from frcnn.media.drawing import label_colour
from frcnn.media.images import load_frame
from frcnn.models.boxes import box_area, box_iou
from frcnn.models.build import make_transform
from frcnn.models.design import Design
from frcnn.models.faster_rcnn import FasterRCNN
from frcnn.sources.pretrained import deal_new_sizes

COVERED = 0.5
"""The IoU with its best anchor at which a box counts as covered."""
SIZE_BANDS = {"under 16": 16, "16 to 32": 32, "32 to 96": 96, "96 and over": np.inf}
_SEARCH_BOXES = 2000


@dataclass(frozen=True)
class AnchorGrid:
    """Where a model puts anchors: (L, A, 4) `cells`, every `strides` pixels on each map."""

    transform: Transform
    cells: Tensor
    strides: tuple[int, ...]

    def with_anchors(self, anchor_sizes: Groups, aspect_ratios: Sequence[float]) -> "AnchorGrid":
        cells = [cell_anchors(sizes, aspect_ratios) for sizes in anchor_sizes]
        return replace(self, cells=torch.from_numpy(np.stack(cells)))

    def best_iou(self, boxes: Tensor) -> Tensor:
        """Each box's IoU with its best anchor. Of each shape, only the nearest can be."""
        strides = torch.tensor(self.strides)[:, None, None]
        boxes = boxes[:, None, None]
        centres = ((boxes[..., :2] + boxes[..., 2:]) / 2 / strides).round() * strides
        anchors = centres.repeat(1, 1, 1, 2) + self.cells
        return box_iou(boxes[:, 0], anchors.flatten(1, 2)).amax((1, 2))


def default_grid(settings: Settings) -> AnchorGrid:
    """That of a new model from `frcnn train`, or of a stock one whose settings these are."""
    groups, transform = deal_new_sizes(settings), make_transform(Design(settings=settings))
    strides = {5: (4, 8, 16, 32, 64), 3: (32, 32, 64)}.get(len(groups))  # ResNets and MobileNets.
    if strides is None or len(set(map(len, groups))) > 1:
        raise FrcnnError("Give --anchor-sizes for five maps, as many on each, or name the --model.")
    empty = AnchorGrid(transform, torch.zeros(0), strides)
    return empty.with_anchors(groups, settings.aspect_ratios)


def grid_of(model: FasterRCNN) -> AnchorGrid:
    transform = model.spec.transform
    maps = model.features(torch.zeros(1, transform.channels, 256, 256))
    return AnchorGrid(
        transform, model.rpn.anchors.cell_anchors, tuple(256 // x.shape[-1] for x in maps)
    )


def resized_boxes(dataset: Dataset, transform: Transform) -> tuple[Tensor, NDArray[np.int64]]:
    """Every labelled box at the model's input size, and its label."""
    kept = [(s, ~s.ignored) for s in dataset.samples]
    boxes = np.concatenate(
        [rescale(s.boxes[k], s.size, transform.resized(s.size)) for s, k in kept]
    )
    if not len(boxes):
        raise FrcnnError("The dataset has no labelled boxes.")
    return torch.from_numpy(boxes), np.concatenate([s.labels[k] for s, k in kept])


def coverage(dataset: Dataset, grid: AnchorGrid) -> dict[str, Any]:
    """The count, the share covered and the mean best IoU: in all, by size and by class."""
    boxes, labels = resized_boxes(dataset, grid.transform)
    best = torch.cat([grid.best_iou(part) for part in boxes.split(10_000)]).numpy()
    bands = np.digitize(box_area(boxes).sqrt().numpy(), list(SIZE_BANDS.values()))

    def summarise(values: NDArray[np.float32]) -> dict[str, float]:
        share, mean = float((values >= COVERED).mean()), float(values.mean())
        return {"boxes": len(values), "covered": share, "mean_iou": mean}

    def by(groups: NDArray[Any], names: Any) -> dict[str, Any]:
        return {name: summarise(best[groups == i]) for i, name in enumerate(names) if i in groups}

    return {
        **summarise(best),
        "by_size": by(bands, SIZE_BANDS),
        "by_class": by(labels - 1, dataset.class_names),
    }


def suggest(dataset: Dataset, grid: AnchorGrid) -> Overrides:
    """A size for each map and three ratios. Every class has the same say, however rare."""
    boxes, labels = resized_boxes(dataset, grid.transform)
    weights = torch.from_numpy(1 / np.bincount(labels)[labels])
    chosen = torch.multinomial(
        weights, _SEARCH_BOXES, True, generator=torch.Generator().manual_seed(0)
    )
    boxes = boxes[chosen]
    levels = len(grid.strides)
    sides = box_area(boxes).sqrt().quantile((torch.arange(levels) + 0.5) / levels)
    shapes = (boxes[:, 3] - boxes[:, 1]) / (boxes[:, 2] - boxes[:, 0])
    values = [*sides.tolist(), *shapes.quantile(torch.tensor([0.15, 0.5, 0.85])).tolist()]

    def settings(numbers: list[float]) -> Overrides:
        sizes = tuple((float(max(round(x), 2)),) for x in sorted(numbers[:levels]))
        ratios = tuple(float(f"{x:.2g}") for x in sorted(numbers[levels:]))
        return {"anchor_sizes": sizes, "aspect_ratios": ratios}

    def score(numbers: list[float]) -> float:
        best = grid.with_anchors(**settings(numbers)).best_iou(boxes)
        return float(best.mean() + (best >= COVERED).float().mean())

    best = score(values)
    for step in (1.5, 1.5, 1.25, 1.25, 1.1, 1.1, 1.05):
        for i, factor in itertools.product(range(len(values)), (step, 1 / step)):
            trial = [x * factor if j == i else x for j, x in enumerate(values)]
            if (result := score(trial)) > best:
                best, values = result, trial
    return settings(values)


def draw_anchors(
    sample: Sample, grid: AnchorGrid, point: tuple[float, float] | None
) -> Image.Image:
    """The labelled boxes in white, and each map's anchors nearest `point` (x, y) in its colour.

    By default the point is the centre of the first box.
    """
    image = load_frame(sample.path).to_pil()
    resized = grid.transform.resized(sample.size)
    first = sample.boxes[0] if len(sample.boxes) else np.array([0, 0, *image.size])
    centre = np.array([point or (first[:2] + first[2:]) / 2] * 2, np.float32).ravel()
    pen, line = ImageDraw.Draw(image), max(min(image.size) // 240, 1)
    for box in sample.boxes.tolist():
        pen.rectangle(box, outline="black", width=2 * line)
        pen.rectangle(box, outline="white", width=line)
    for level, (cell, stride) in enumerate(zip(grid.cells.numpy(), grid.strides, strict=True)):
        nearest = (rescale(centre, sample.size, resized) / stride).round() * stride
        for box in rescale(cell + nearest, resized, sample.size).tolist():
            pen.rectangle(box, outline=label_colour(level + 1), width=line)
    return image
