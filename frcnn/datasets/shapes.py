"""Labelled masks and keypoints. They stay as the file has them until they are asked for, so a
fault in them never stops work on the boxes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from frcnn.core.boxes import Floats
from frcnn.core.errors import FrcnnError, first_line
from frcnn.core.masks import RunLengths, checked_run_lengths, coco_masks
from frcnn.core.spec import Size
from frcnn.media.images import orientation_steps


@dataclass(frozen=True)
class Placement:
    """From a picture of the `labelled` size, by an EXIF `orientation`, to the `upright` image."""

    labelled: Size
    orientation: int
    upright: Size

    @property
    def before_turning(self) -> Size:
        return self.upright[::-1] if orientation_steps(self.orientation)[0] else self.upright

    def points(self, points: Floats) -> Floats:
        """For (..., 2) x and y."""
        swap, *flips = orientation_steps(self.orientation)
        old, new = (np.array(x[::-1], points.dtype) for x in (self.labelled, self.before_turning))
        scaled = points * (new / old)
        turned = scaled[..., ::-1] if swap else scaled
        return np.where(flips, np.array(self.upright[::-1], points.dtype) - turned, turned)

    def mask(self, mask: RunLengths) -> RunLengths:
        if self.orientation == 1 and tuple(mask["size"]) == self.upright:
            return mask
        if tuple(mask["size"]) != self.labelled:
            raise ValueError("a mask is not of its image's size")
        swap, flip_x, flip_y = orientation_steps(self.orientation)
        picture = Image.fromarray(coco_masks().decode(mask))
        pixels = np.asarray(picture.resize(self.before_turning[::-1], Image.Resampling.NEAREST))
        pixels = (pixels.T if swap else pixels)[:: -1 if flip_y else 1, :: -1 if flip_x else 1]
        return _as_text(coco_masks().encode(np.asfortranarray(pixels)))


@dataclass(frozen=True)
class Shapes:
    """For each of an image's boxes, COCO's `segmentation` and `keypoints`, or None."""

    segmentations: tuple[Any, ...]
    keypoint_lists: tuple[Any, ...]
    placement: Placement
    origin: str

    def mask(self, i: int) -> RunLengths | None:
        given = self.segmentations[i]
        try:
            if isinstance(given, dict):
                return self.placement.mask(checked_run_lengths(given))
            outlines = (self._points(outline, 2) for outline in given or ())
            polygons = [points.ravel().tolist() for points in outlines if len(points) >= 3]
            if not polygons:
                return None
            parts = coco_masks().frPyObjects(polygons, *self.placement.upright)
            return _as_text(coco_masks().merge(parts))
        except (ValueError, TypeError, LookupError, OverflowError) as error:
            raise FrcnnError(
                f"{self.origin} has a bad segmentation: {first_line(error)}."
            ) from error

    def keypoints(self, i: int, count: int) -> Floats:
        """(count, 3): x, y and visibility, which is 0 for a point with no label."""
        try:
            points = self._points(self.keypoint_lists[i] or [0] * 3 * count, 3)
        except (ValueError, TypeError, OverflowError) as error:
            raise FrcnnError(f"{self.origin} has bad keypoints: {first_line(error)}.") from error
        if len(points) != count:
            raise FrcnnError(
                f"{self.origin} has {len(points)} keypoints for an object, and the model {count}."
            )
        return points

    def _points(self, numbers: Any, columns: int) -> Floats:
        points: Any = np.array(numbers, float).reshape(-1, columns)
        if not (np.abs(points) < 1e6).all():
            raise ValueError("a point is not a number, or lies far outside the image")
        points[:, :2] = self.placement.points(points[:, :2])
        return points  # type: ignore[no-any-return]


def _as_text(mask: dict[str, Any]) -> RunLengths:
    return {"size": list(mask["size"]), "counts": mask["counts"].decode()}
