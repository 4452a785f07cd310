"""Unmodified torchvision behind `Detector`'s `predict`: the answer that exports must give."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from frcnn.core.detections import Detections
from frcnn.media.images import Frame, ImageLike, load_frame
from frcnn.sources.from_torchvision import read_transform, reference_copy


def to_tensor(frame: Frame) -> Tensor:
    """The (channels, height, width) floats from 0 to 1 that torchvision takes."""
    pixels = frame.host_pixels().transpose(2, 0, 1)[list(frame.bands)]
    return torch.from_numpy(np.ascontiguousarray(pixels, np.float32)).div_(frame.white)


class Reference:
    """Runs a copy of `model` on the CPU, in fp32, on one image at a time."""

    def __init__(self, model: Any, class_names: Sequence[str] | None = None) -> None:
        self.model = reference_copy(model)
        self.transform = read_transform(self.model)
        self._class_names = tuple(class_names or ())
        # Fixes the scales of the maps, which an odd first image would get wrong for good.
        self.model([torch.zeros(self.transform.channels, *self.transform.photo_size())])

    def predict(self, image: ImageLike) -> Detections:
        frame = load_frame(image, self.transform.channels)
        self.transform.resized(frame.size)  # Raises a clear error where torchvision would crash.
        found = self.model([to_tensor(frame)])[0]
        boxes, scores, labels = (found[key].numpy() for key in ("boxes", "scores", "labels"))
        names = self._class_names or tuple(map(str, range(1, labels.max(initial=0) + 1)))
        return Detections(boxes, scores, labels, frame.size, names)
