"""What a detector found in one image."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from frcnn.core.errors import FrcnnError, require
from frcnn.core.masks import Masks
from frcnn.core.spec import Size

if TYPE_CHECKING:
    from PIL import Image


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

    `masks[i]` is a boolean (height, width) array, and `keypoints` is float32 (n, K, 3): x, y and
    score. Each is None if the model has no such head.
    """

    boxes: NDArray[np.float32]
    scores: NDArray[np.float32]
    labels: NDArray[np.int64]
    image_size: Size
    class_names: tuple[str, ...] = field(repr=False)
    masks: Masks | None = None
    keypoints: NDArray[np.float32] | None = None

    @property
    def names(self) -> Names:
        return Names(self.class_names[label - 1] for label in self.labels.tolist())

    def draw(self, image: Any, **options: Any) -> "Image.Image":
        """`frcnn.draw(image, self)`: an upright RGB copy of the image, with these on it."""
        import frcnn  # Drawing builds on this package, so it is reached by its public name.

        return frcnn.draw(image, self, **options)

    def to_supervision(self) -> Any:
        """As `supervision.Detections`. `class_id` counts from 0, as its datasets' classes do.

        It holds masks as whole images, and keypoints in `data`.
        """
        points = {} if self.keypoints is None else {"keypoints": self.keypoints.copy()}
        return require("supervision", "supervision").Detections(
            xyxy=self.boxes.copy(),
            mask=None if self.masks is None else np.array(self.masks),
            confidence=self.scores.copy(),
            class_id=self.labels - 1,
            data={"class_name": np.array(self.names, str), **points},
        )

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
        columns = ("boxes", "scores", "labels", "masks", "keypoints")
        present = {name: x for name in columns if (x := getattr(self, name)) is not None}
        return replace(self, **{name: values[index] for name, values in present.items()})
