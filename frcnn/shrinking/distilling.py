"""Trains a narrowed model to give the original's raw answers, on unlabelled images."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from frcnn.core.errors import FrcnnError
from frcnn.core.spec import Size, Transform
from frcnn.media.images import ImageLike, load_frame
from frcnn.models.faster_rcnn import FasterRCNN
from frcnn.runtime.backends.base import usable_cores
from frcnn.runtime.preprocess import preprocess
from frcnn.shrinking.raw_answers import Pass, difference
from frcnn.training.recipe import Recipe

_RATE = 0.012
"""Adam's peak, as a share of each tensor's root mean square. Folded layers differ in scale."""
_SCALES = (0.8, 1.25)
_STUDENTS_ROIS = 48


@dataclass(frozen=True)
class Views(torch.utils.data.Dataset[tuple[Tensor, Size] | FrcnnError]):
    """Item i is step i's image, flipped and scaled by the seed and i alone, so a run can resume."""

    images: Sequence[ImageLike]
    transform: Transform
    seed: int

    def __getitem__(self, step: int) -> tuple[Tensor, Size] | FrcnnError:
        epoch, place = divmod(step, len(self.images))
        order = np.random.default_rng([self.seed, epoch]).permutation(len(self.images))
        rng, transform = np.random.default_rng([self.seed, step, 1]), self.transform
        if transform.min_size:
            scale = math.exp(rng.uniform(*np.log(_SCALES)))
            short, long = (math.ceil(scale * n) for n in (transform.min_size, transform.max_size))
            transform = replace(transform, min_size=short, max_size=long)
        try:
            frame = load_frame(self.images[order[place]], transform.channels)
            pixels = frame.host_pixels()[:, :: rng.choice([1, -1])]
            return prepared(replace(frame, pixels=pixels), transform)
        except FrcnnError as error:
            return error  # Raised in a loader's worker, it would come back wrapped in a traceback.


def prepared(image: ImageLike, transform: Transform) -> tuple[Tensor, Size]:
    frame = load_frame(image, transform.channels)
    return torch.from_numpy(preprocess(frame, transform)), transform.resized(frame.size)


def make_optimizer(student: FasterRCNN) -> torch.optim.Optimizer:
    """Makes `student` trainable. Each tensor is a group, so that it can have its own rate."""
    student.requires_grad_().to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    groups = [{"params": [tensor]} for tensor in student.parameters()]
    return torch.optim.Adam(groups, betas=(0.9, 0.98), fused=True)


def distil(
    student: FasterRCNN,
    teacher: FasterRCNN,
    optimizer: torch.optim.Optimizer,
    views: Views,
    steps: range,
) -> Iterator[list[float]]:
    """Takes each step, and yields its losses."""
    device = next(teacher.parameters()).device
    workers = min(usable_cores(), 8) if device.type == "cuda" else 0
    loader = torch.utils.data.DataLoader(views, None, sampler=steps, num_workers=workers)
    schedule = Recipe(learning_rate=_RATE)
    for step, view in zip(steps, loader, strict=True):
        if isinstance(view, FrcnnError):
            raise view
        image, size = view[0].to(device), view[1]
        ours = Pass(student, image, size)
        with torch.no_grad():
            theirs = Pass(teacher, image, size)
            # The student's own proposals too: those are the ones that it will have to judge.
            rois = torch.cat([theirs.proposals(), ours.proposals(_STUDENTS_ROIS)])
            wanted = theirs.finish(rois)
        losses = difference(ours.finish(rois, wanted), wanted)
        if not losses.isfinite().all():
            raise FrcnnError(f"The loss is not finite at step {step}: try a smaller --factor.")
        for group, scale in zip(optimizer.param_groups, _scales(student), strict=True):
            group["lr"] = scale * schedule.rate(step, steps.stop)
        optimizer.zero_grad()
        losses.sum().backward()
        optimizer.step()
        yield losses.tolist()


@torch.no_grad()
def _scales(student: FasterRCNN) -> list[float]:
    """Each tensor's root mean square. A bias may start at nothing, and must still move."""
    tensors = list(student.parameters())
    norms = torch.stack([x.norm() for x in tensors]).tolist()
    floors = [0.1 if x.ndim == 1 else 1e-4 for x in tensors]
    return [max(n / x.numel() ** 0.5, f) for x, n, f in zip(tensors, norms, floors, strict=True)]
