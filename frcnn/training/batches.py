"""Training batches: shuffled, flipped and scaled by the seed and the step alone."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from frcnn.core.boxes import Floats, rescale
from frcnn.core.errors import FrcnnError
from frcnn.core.spec import Size, Transform
from frcnn.datasets import Dataset, Sample
from frcnn.media.images import load_frame
from frcnn.runtime.preprocess import preprocess
from frcnn.training.losses import Truth

SCALES = (0.8, 1.2)


class Batch(NamedTuple):
    images: Tensor
    sizes: Tensor
    targets: list[Truth]

    def to(self, device: torch.device) -> "Batch":
        images = self.images.to(device, memory_format=torch.channels_last, non_blocking=True)
        targets = [Truth(t.boxes.to(device), t.labels.to(device)) for t in self.targets]
        return Batch(images, self.sizes.to(device), targets)


@dataclass(frozen=True)
class Batches(torch.utils.data.Dataset[Batch | FrcnnError]):
    """Item i is step i's batch for process `rank` of `processes`, so a run can resume anywhere."""

    dataset: Dataset
    transform: Transform
    size: int
    seed: int
    flip: bool = True
    rank: int = 0
    processes: int = 1

    @property
    def per_epoch(self) -> int:
        return math.ceil(len(self.dataset) / (self.size * self.processes))

    def __getitem__(self, step: int) -> Batch | FrcnnError:
        epoch, place = divmod(step, self.per_epoch)
        order = np.random.default_rng([self.seed, epoch]).permutation(len(self.dataset))
        first = (place * self.processes + self.rank) * self.size
        chosen = order.take(range(first, first + self.size), mode="wrap")
        rng = np.random.default_rng([self.seed, step, self.rank, 1])
        transform = self.transform
        if transform.min_size:  # One scale for the batch, which keeps its padding small.
            scale = rng.uniform(*SCALES)
            short, long = (math.ceil(scale * n) for n in (transform.min_size, transform.max_size))
            transform = replace(transform, min_size=short, max_size=long)
        try:
            flips = (rng.random(self.size) < 0.5) & self.flip
            items = [
                _prepare(self.dataset.samples[i], transform, bool(flip))
                for i, flip in zip(chosen, flips, strict=True)
            ]
        except FrcnnError as error:
            return error  # Raised in a loader's worker, it would come back wrapped in a traceback.
        tensors, sizes, targets = zip(*items, strict=True)
        images = np.zeros((self.size, *np.max([x.shape for x in tensors], 0)), np.float32)
        for image, tensor in zip(images, tensors, strict=True):
            image[:, : tensor.shape[1], : tensor.shape[2]] = tensor
        return Batch(
            torch.from_numpy(images), torch.tensor(sizes, dtype=torch.int32), list(targets)
        )


def _prepare(sample: Sample, transform: Transform, flip: bool) -> tuple[Floats, Size, Truth]:
    frame = load_frame(sample.path, transform.channels)
    height, width = frame.size
    boxes = sample.boxes.clip(0, np.array([width, height] * 2, np.float32))
    if flip:
        frame = replace(frame, pixels=frame.host_pixels()[:, ::-1])
        boxes[:, [0, 2]] = width - boxes[:, [2, 0]]
    resized = transform.resized(frame.size)
    boxes = rescale(boxes, frame.size, resized)
    keep = ~sample.ignored & (boxes[:, 2:] > boxes[:, :2]).all(1)
    target = Truth(torch.from_numpy(boxes[keep]), torch.from_numpy(sample.labels[keep]))
    return preprocess(frame, transform), resized, target
