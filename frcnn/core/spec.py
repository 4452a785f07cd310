"""The model spec: what a runtime must know to feed an exported graph and read its answers."""

import math
from dataclasses import dataclass
from typing import Literal

from frcnn.core.errors import FrcnnError
from frcnn.core.records import dump_record, load_record

Size = tuple[int, int]
"""(height, width) in pixels."""
Precision = Literal["fp32", "fp16", "int8"]
Target = Literal["gpu", "cpu"]
SizeRounding = Literal["down", "nearest", "nearest, in two steps"]
"""torchvision's, MMDetection's and detectron2's, which scales to the short side first."""
ResizeFilter = Literal["float", "pillow", "opencv"]
"""Bilinear in float, or on bytes as one of those libraries does it."""
Pasting = Literal["resized", "sampled"]

METADATA_KEY = "frcnn.spec"
MAX_SIDE = 8192
"""The longest side of a network's input."""
MAX_IMAGE_SIDE = 16384
"""The longest side of a picture that a standalone engine can be built for."""
MAX_TOP_K = 3840
"""TensorRT's limit on TopK, and so ours on proposals and detections."""
MAX_BATCH = 64
MAX_NMS_BOUNDS = 16
_MAX_MAP_SIDE = 512


def size_text(size: Size) -> str:
    return f"{size[0]}x{size[1]}"


@dataclass(frozen=True, kw_only=True)
class Transform:
    """How an image becomes the network's input. `mean` and `std` are per channel, from 0 to 1.

    With no `min_size`, images keep their size, and `max_size` is the longest side accepted.
    """

    min_size: int | None
    max_size: int
    fixed_size: Size | None
    size_divisible: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    rounding: SizeRounding = "down"
    filter: ResizeFilter = "float"

    def __post_init__(self) -> None:
        limits = [side for side in (self.min_size, self.max_size) if side is not None]
        sides = (self.size_divisible, *(self.fixed_size or limits))
        if not all(1 <= side <= MAX_SIDE for side in sides):
            raise FrcnnError(
                f"The model's input sizes {sides[1:]} and padding step {sides[0]} "
                f"must be from 1 to {MAX_SIDE}."
            )
        if not 1 <= len(self.mean) == len(self.std) <= 4 or 0 in self.std:
            raise FrcnnError(
                f"Expected a mean and a non-zero std for each of 1 to 4 channels, "
                f"got {self.mean} and {self.std}."
            )

    @property
    def channels(self) -> int:
        return len(self.mean)

    def resized(self, original: Size) -> Size:
        """The size that the framework gives the image, down to its rounding."""
        if self.fixed_size:
            return self.fixed_size
        if self.min_size is None:
            if max(original) > self.max_size:
                raise FrcnnError(
                    f"This model does not resize, and takes sides of up to {self.max_size}: "
                    f"for a {size_text(original)} image, export it with a larger --max-size."
                )
            return original
        height, width = self._scaled(original, self.min_size)
        if min(height, width) < 1:
            raise FrcnnError(
                f"A {size_text(original)} image (height x width) is too thin for this model: "
                f"it would be resized to {height}x{width}."
            )
        return height, width

    def _scaled(self, original: Size, min_size: int) -> list[int]:
        short, long = sorted(original)
        if self.rounding == "nearest, in two steps":
            sides = [min_size, min_size / short * long]
            sides = sides if original[0] < original[1] else sides[::-1]
            scale = min(self.max_size / max(sides), 1)
        else:
            sides, scale = list(original), min(min_size / short, self.max_size / long)
        return [math.floor(side * scale + 0.5 * (self.rounding != "down")) for side in sides]

    def padded(self, resized: Size) -> Size:
        height, width = (side + -side % self.size_divisible for side in resized)
        return height, width

    def input_size(self, original: Size) -> Size:
        """The height and width of the tensor that the network gets for this image."""
        return self.padded(self.resized(original))

    def photo_size(self) -> Size:
        """The size of a 4:3 photo that this transform accepts."""
        width = 640 if self.min_size else min(self.max_size, 640)
        return max(width * 3 // 4, 1), width

    def input_sizes(self) -> list[Size]:
        """Every size that `input_size` can return."""
        if self.fixed_size:
            return [self.padded(self.fixed_size)]
        if self.min_size is None:
            sides = range(1, self.max_size + 1, self.size_divisible)
            return [self.padded((h, w)) for h in sides for w in sides]
        short, long = min(self.min_size, self.max_size), self.max_size
        # One side always meets its limit, or falls a pixel short of it in the rounding.
        shorts, longs = (range(max(side - 1, 1), side + 1) for side in (short, long))
        wide = {self.padded((h, w)) for h in shorts for w in range(h, long + 1)}
        wide |= {self.padded((h, w)) for w in longs for h in range(1, min(short, w) + 1)}
        return sorted(wide | {(w, h) for h, w in wide})


@dataclass(frozen=True, kw_only=True)
class Selection:
    """How one stage picks its boxes: a score threshold, NMS, and then the best `top_n`."""

    score_threshold: float
    nms_threshold: float
    top_n: int
    drops_empty: bool = False
    """Whether boxes with no area are left out of those best ones."""

    def __post_init__(self) -> None:
        if not 1 <= self.top_n <= MAX_TOP_K:
            raise FrcnnError(
                f"A model may keep 1 to {MAX_TOP_K} proposals or detections an image "
                f"(TensorRT's limit on TopK), and this one keeps {self.top_n}."
            )


@dataclass(frozen=True, kw_only=True)
class MaskMaps:
    """The small map that a mask head gives for each box. `frcnn.core.masks` has the rules."""

    size: Size
    pasting: Pasting = "resized"


@dataclass(frozen=True, kw_only=True)
class KeypointMaps:
    """The `count` heat maps that a keypoint head gives for each box."""

    size: Size
    count: int


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """Travels with every exported model.

    `class_names[i]` names label `i + 1`. `image_size` is the camera's, if the graph was fixed to
    one. Before the RPN's NMS, each of `levels` feature maps offers `level_top_n` boxes.
    """

    transform: Transform
    class_names: tuple[str, ...]
    levels: int
    level_top_n: int
    proposals: Selection
    detections: Selection
    precision: Precision = "fp32"
    target: Target = "gpu"
    image_size: Size | None = None
    trained_on: Size | None = None
    """The usual size of the images that it was trained or slimmed on, if frcnn did that."""
    nms_bounds: int = 1
    """How many times the usual rounds, candidates and thin RoIs a GPU graph has."""
    standalone: bool = False
    """Whether the graph takes the picture itself, and gives boxes in its pixels."""
    max_image_side: int = 4096
    """The longest side of a picture for which a standalone graph has room on a GPU."""
    masks: MaskMaps | None = None
    keypoints: KeypointMaps | None = None
    thin_rois: int = 0
    """If RoIAlign is adaptive and has a bound: how many long, thin proposals it has room for."""

    def __post_init__(self) -> None:
        if not 1 <= self.level_top_n <= MAX_TOP_K:
            raise FrcnnError(
                f"rpn_pre_nms_top_n_test is {self.level_top_n}, and must be from 1 to "
                f"{MAX_TOP_K} (TensorRT's limit on TopK)."
            )
        if not (self.class_names and 1 <= self.levels <= 16):
            raise FrcnnError("A model needs at least one class, and 1 to 16 feature maps.")
        if self.nms_bounds not in range(1, MAX_NMS_BOUNDS + 1):
            raise FrcnnError(
                f"nms_bounds must be a whole number from 1 to {MAX_NMS_BOUNDS}, got "
                f"{self.nms_bounds!r:.20}."
            )
        sides = [side for head in (self.masks, self.keypoints) if head for side in head.size]
        sides += [self.keypoints.count] if self.keypoints else []
        if not all(1 <= side <= _MAX_MAP_SIDE for side in sides):
            raise FrcnnError(
                f"The sides of a head's maps, and its number of keypoints, must be from 1 to "
                f"{_MAX_MAP_SIDE}, got {sides}."
            )
        if not 0 <= self.thin_rois <= self.proposals.top_n:
            raise FrcnnError(
                f"thin_rois must be from 0 to the number of proposals, got {self.thin_rois}."
            )
        if not 1 <= self.max_image_side <= MAX_IMAGE_SIDE:
            raise FrcnnError(
                f"The longest side must be from 1 to {MAX_IMAGE_SIDE}, got {self.max_image_side}."
            )
        if self.image_size and min(self.image_size) < 1:
            raise FrcnnError(f"The image size must be positive, got {size_text(self.image_size)}.")

    @property
    def format_needed(self) -> int:
        transform = self.transform
        is_plain = (transform.rounding, transform.filter) == ("down", "float")
        return 1 if is_plain and not (self.standalone or self.has_maps or self.thin_rois) else 2

    @property
    def has_maps(self) -> bool:
        """Whether some head gives a map for each detection."""
        return bool(self.masks or self.keypoints)

    def input_size(self, original: Size) -> Size:
        """The padded size for an image, which must be the camera's if there is one."""
        padded, camera = self.transform.input_size(original), self.image_size
        if camera and padded != (fixed := self.transform.input_size(camera)):
            raise FrcnnError(
                f"The model is fixed to {size_text(camera)} images (height x width), padded to "
                f"{size_text(fixed)}, and this {size_text(original)} one needs "
                f"{size_text(padded)}: export and build without --image-size."
            )
        return padded

    def input_sizes(self) -> list[Size]:
        """Every padded size that the graph must accept."""
        if self.image_size:
            return [self.transform.input_size(self.image_size)]
        return self.transform.input_sizes()

    def typical_image_size(self) -> Size:
        """That of the camera's frames, or else of a 4:3 photo."""
        return self.image_size or self.transform.photo_size()

    def typical_input_size(self) -> Size:
        return self.transform.input_size(self.typical_image_size())

    def fed_size(self, original: Size) -> Size:
        """The height and width of the graph's first input, for an image of this size."""
        if not self.standalone:
            return self.input_size(original)
        self.transform.resized(original)  # Refuses what the graph could only get wrong.
        if self.image_size not in (None, original):
            raise FrcnnError(
                f"The model is fixed to {size_text(self.typical_image_size())} images (height x "
                f"width), and this one is {size_text(original)}: export and build without "
                f"--image-size."
            )
        return original

    def largest_fed_size(self) -> Size:
        """The one that takes the most room on a GPU."""
        if not self.standalone:
            return max(self.input_sizes(), key=math.prod)
        transform, side = self.transform, self.max_image_side
        if not (transform.min_size or transform.fixed_size):
            side = min(side, transform.max_size)
        return self.image_size or (side, side)

    def to_json(self) -> str:
        return dump_record(self)

    @classmethod
    def from_json(cls, text: str, source: object) -> "ModelSpec":
        return load_record(cls, text, f"The model spec in {source}")
