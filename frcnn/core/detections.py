"""What a detector found in one image."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from frcnn.core.errors import FrcnnError
from frcnn.core.spec import Size


class Names(list[str]):
    """A list that compares with one name as an array would, so `found.names == "nut"` is a mask."""

    def __eq__(self, other: object) -> Any:
        if isinstance(other, str):
            return np.array([name == other for name in self], bool)
        return super().__eq__(other)

    def __ne__(self, other: object) -> Any:
        return ~(self == other) if isinstance(other, str) else super().__ne__(other)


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
    def names(self) -> Names:
        return Names(self.class_names[label - 1] for label in self.labels.tolist())

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, which: Any) -> "Detections":
        """Select by index, slice or mask: `found[found.scores > 0.5]`."""
        if isinstance(which, bool | np.bool_ | None):
            raise FrcnnError(
                f"Cannot select by a bare {which}: give an index, a slice or a mask, such as "
                f"np.isin(found.names, ['nut', 'bolt'])."
            )
        index = np.atleast_1d(np.arange(len(self))[which])
        return replace(
            self, boxes=self.boxes[index], scores=self.scores[index], labels=self.labels[index]
        )
