"""`slim`: narrows a model, distils it, and saves it as it goes. It needs no labels."""

import hashlib
import logging
import os
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from tqdm import tqdm

from frcnn.core.errors import FrcnnError
from frcnn.core.records import dump_record
from frcnn.media.images import read_header
from frcnn.media.inputs import spread
from frcnn.models.faster_rcnn import FasterRCNN
from frcnn.shrinking.distilling import Views, distil, make_optimizer
from frcnn.shrinking.plan import Plan
from frcnn.shrinking.student import folded_copy, make_student
from frcnn.shrinking.work import total_work
from frcnn.sources.checkpoints import Configuration
from frcnn.sources.reading import read_checkpoint
from frcnn.sources.rebuild import rebuild
from frcnn.training.preflight import choose_device, refuse_broken_images
from frcnn.training.state import Epoch, Progress, RunFiles, RunState, stored_progress

MIN_SLIM_IMAGES = 16
_MOST_HELD_OUT = 32
_STEPS_A_POINT = 25
"""The chart has a point for each stretch of this many steps, and a run resumes from one's end."""
_SAVE_EVERY_S = 20
log = logging.getLogger(__name__)


class Slimmed(NamedTuple):
    """`held_out` are the images that it never saw. `losses` has the means of each stretch."""

    model: FasterRCNN
    held_out: list[Path]
    losses: dict[int, tuple[float, ...]]


def slim(
    model: FasterRCNN, images: Sequence[Path], files: RunFiles, plan: Plan, device: str = "auto"
) -> Slimmed:
    """Write the smaller model to `files`. The caller holds their lock."""
    images = list({os.path.realpath(image): image for image in images}.values())
    if len(images) < MIN_SLIM_IMAGES:
        raise FrcnnError(
            f"{len(images)} images are too few to slim on: give at least {MIN_SLIM_IMAGES} typical "
            f"ones. A few hundred are better."
        )
    if not plan.factor > 1:
        raise FrcnnError(f"--factor must be more than 1, got {plan.factor:g}.")
    files.check(images)
    refuse_broken_images(images)
    held_out = spread(images[4::8], _MOST_HELD_OUT)
    seen = [image for image in images if image not in held_out]
    where = choose_device(device)
    teacher = folded_copy(model).to(where, memory_format=torch.channels_last)  # type: ignore[call-overload]
    progress = Progress(_digest(model, images, plan), labels="", finished=False)

    if resumed := files.to_resume_from():
        stored = stored_progress(resumed)
        if not stored or stored.run != progress.run:
            raise FrcnnError(
                f"{resumed} is from a run with another model, images, factor, steps or seed: "
                f"resume with the command that started it."
            )
        student, progress = rebuild(resumed, read_checkpoint(resumed), {}).to(where), stored
    else:
        with torch.random.fork_rng([]):
            torch.manual_seed(plan.seed)
            budget = total_work(teacher).multiply_adds / plan.factor
            student = make_student(teacher, seen, budget, keep_proposals=plan.keep_proposals)
    student.note_training_sizes(read_header(image)[0] for image in spread(seen, 100))
    optimizer = make_optimizer(student)
    state = RunState(files, student, optimizer)
    if resumed:
        state.load(resumed)
    elif plan.steps:
        state.save(progress)

    views, steps = Views(seen, teacher.spec.transform, plan.seed), range(progress.step, plan.steps)
    stepping = distil(student, teacher, optimizer, views, steps)
    progress = _follow(stepping, progress, plan.steps, state)
    state.publish(replace(progress, finished=True))
    ends = [min(n * _STEPS_A_POINT, plan.steps) for n in range(1, len(progress.epochs) + 1)]
    losses = {end: stretch.losses for end, stretch in zip(ends, progress.epochs, strict=True)}
    return Slimmed(student.requires_grad_(False).cpu(), held_out, losses)


def _follow(
    stepping: Iterable[list[float]], progress: Progress, steps: int, state: RunState
) -> Progress:
    """Takes the steps under a progress bar, and saves the run now and then."""
    saved, losses = time.monotonic(), []
    with tqdm(
        stepping, "Distilling", steps, initial=progress.step, leave=False, disable=None
    ) as bar:
        for step, values in enumerate(bar, progress.step + 1):
            losses.append(values)
            if step % _STEPS_A_POINT and step < steps:
                continue
            stretch, losses = Epoch(tuple(np.mean(losses, 0).tolist()), None, None), []
            progress = replace(progress, step=step, epochs=(*progress.epochs, stretch))
            bar.set_postfix(loss=f"{sum(stretch.losses):.3f}", refresh=False)
            if time.monotonic() >= saved + _SAVE_EVERY_S:
                state.save(progress)
                saved = time.monotonic()
    return progress


def _digest(model: FasterRCNN, images: Sequence[Path], plan: Plan) -> str:
    files = [(image.name, image.stat().st_size) for image in images]
    digest = hashlib.sha256(repr((dump_record(Configuration.of(model)), files, plan)).encode())
    for tensor in model.state_dict().values():
        digest.update(tensor.cpu().numpy().tobytes())
    return digest.hexdigest()
