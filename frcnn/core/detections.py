"""What a detector found in one image."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from frcnn.core.spec import Size


@dataclass(frozen=True, eq=False)
class Detections:
    """Parallel arrays, best score first.

    `boxes` is float32 (n, 4), xyxy in the upright original image's pixels. `labels` are the
    model's own ids, counted from 1. `image_size` is (height, width).
    """

    boxes: NDArray[np.float32]
    scores: NDArray[np.float32]
    labels: NDArray[np.int64]
    image_size: Size
    class_names: tuple[str, ...] = field(repr=False)

    @property
    def names(self) -> list[str]:
        return [self.class_names[label - 1] for label in self.labels.tolist()]

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, which: Any) -> "Detections":
        """Select by index, slice or mask: `found[found.scores > 0.5]`."""
        index = np.atleast_1d(np.arange(len(self))[which])
        return replace(
            self, boxes=self.boxes[index], scores=self.scores[index], labels=self.labels[index]
        )
