"""The training loop, in one process or under torchrun."""

import logging
import math
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import torch
from torch import distributed, nn
from tqdm import tqdm

from frcnn.core.errors import FrcnnError
from frcnn.core.outputs import Output, locked
from frcnn.datasets import Dataset
from frcnn.evaluation.accuracy import measure_accuracy
from frcnn.evaluation.plots import chart
from frcnn.models.faster_rcnn import FasterRCNN
from frcnn.runtime.backends.base import usable_cores
from frcnn.sources.torch_detector import torch_detector
from frcnn.training.batches import Batches
from frcnn.training.identity import starting_point
from frcnn.training.losses import Losses
from frcnn.training.preflight import choose_device, refuse_broken_images
from frcnn.training.recipe import Recipe
from frcnn.training.state import Epoch, Progress, RunFiles, RunState

LOSS_NAMES = ("objectness", "proposal boxes", "classes", "boxes")
_SAVE_EVERY_S = 300
log = logging.getLogger(__name__)


def train(
    model: FasterRCNN,
    dataset: Dataset,
    files: RunFiles,
    *,
    validation: Dataset | None = None,
    recipe: Recipe | None = None,
    device: str = "auto",
) -> tuple[Epoch, ...]:
    """Train `model`, from `start_model`, in place, and save it to `files` after every epoch."""
    recipe = recipe or Recipe()
    if not any((~sample.ignored).any() for sample in dataset.samples):
        raise FrcnnError("The dataset has no labelled boxes to train on.")
    validation = validation and validation.for_classes(dataset.class_names)
    every_file = [*dataset.files(), *(validation.files() if validation else ())]
    with _processes(device) as (where, rank, processes), ExitStack() as lock:
        if rank == 0:
            lock.enter_context(locked(files.output))
            files.check(every_file)
            samples = (*dataset.samples, *(validation.samples if validation else ()))
            refuse_broken_images(sample.path for sample in samples)
        _make_trainable(model, where)
        model.note_training_sizes(sample.size for sample in dataset.samples)
        batches = Batches(
            dataset,
            model.spec.transform,
            recipe.batch_size,
            recipe.seed,
            recipe.flip,
            rank,
            processes,
        )
        optimizer = torch.optim.AdamW(
            [p for p in model.parameters() if p.requires_grad], weight_decay=0.05, fused=True
        )
        state, resumed = RunState(files, model, optimizer), files.to_resume_from()
        progress = starting_point(model, batches, resumed)
        if resumed:
            state.load(resumed)
        steps = recipe.epochs * batches.per_epoch
        if progress.step >= steps and rank == 0:  # Resumed with no epochs left to do.
            state.publish(replace(progress, finished=True))
        losses: list[list[float]] = []
        saved = time.monotonic()
        stepping = _steps(model, optimizer, batches, recipe, range(progress.step, steps), where)
        hidden = True if rank else None
        with tqdm(stepping, initial=progress.step, total=steps, leave=False, disable=hidden) as bar:
            for values in bar:
                losses.append(values)
                progress = replace(progress, step=progress.step + 1)
                bar.set_postfix(loss=f"{sum(values):.3f}", refresh=False)
                if rank == 0 and progress.step % batches.per_epoch == 0:
                    progress = _end_epoch(progress, losses, model, validation, str(where))
                    progress = replace(progress, finished=progress.step == steps)
                    if not progress.finished:
                        state.save(progress)
                    if progress.finished or files.may_publish():
                        _plot(files.chart, progress.epochs)
                        state.publish(progress)
                    losses, saved = [], time.monotonic()
                elif rank == 0 and time.monotonic() > saved + _SAVE_EVERY_S:
                    state.save(progress)
                    saved = time.monotonic()
    return progress.epochs


@contextmanager
def _processes(device: str) -> Iterator[tuple[torch.device, int, int]]:
    """This process's device, its rank, and how many there are."""
    count = int(os.environ.get("WORLD_SIZE", 1))
    where = choose_device(device, int(os.environ.get("LOCAL_RANK", 0)) if count > 1 else None)
    if count == 1:
        yield where, 0, 1
        return
    distributed.init_process_group("nccl" if where.type == "cuda" else "gloo")
    try:
        yield where, distributed.get_rank(), count
    finally:
        distributed.destroy_process_group()


def _make_trainable(model: FasterRCNN, device: torch.device) -> None:
    """Batch norm stays frozen, since batches are small, and so do a ResNet's first layers."""
    frozen = ("backbone.body.conv1.", "backbone.body.layer1.")
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not name.startswith(frozen))
    model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def _steps(
    model: FasterRCNN,
    optimizer: torch.optim.Optimizer,
    batches: Batches,
    recipe: Recipe,
    steps: range,
    device: torch.device,
) -> Iterator[list[float]]:
    """Takes each step, and yields its four losses."""
    on_gpu = device.type == "cuda"
    network: nn.Module = Losses(model)
    if batches.processes > 1:
        network = nn.parallel.DistributedDataParallel(network, broadcast_buffers=False)
    scaler = torch.GradScaler(device.type, enabled=on_gpu)
    workers = min(usable_cores() // batches.processes, 8) if on_gpu else 0
    loader = torch.utils.data.DataLoader(batches, None, sampler=steps, num_workers=workers)
    for step, batch in zip(steps, loader, strict=True):
        if isinstance(batch, FrcnnError):
            raise batch
        torch.manual_seed(hash((recipe.seed, step, batches.rank)))
        with torch.autocast(device.type, enabled=on_gpu):
            losses = torch.stack(list(network(*batch.to(device)).values()))
        values = losses.tolist()
        if not math.isfinite(sum(values)):
            raise FrcnnError(f"The loss is not finite at step {step}: try a lower --learning-rate.")
        optimizer.param_groups[0]["lr"] = recipe.rate(step, steps.stop)
        optimizer.zero_grad()
        scaler.scale(losses.sum()).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 10)
        scaler.step(optimizer)
        scaler.update()
        yield values


def _end_epoch(
    progress: Progress,
    losses: list[list[float]],
    model: FasterRCNN,
    validation: Dataset | None,
    device: str,
) -> Progress:
    epoch = Epoch(tuple(torch.tensor(losses).mean(0).tolist()), None, None)
    report = f"Epoch {len(progress.epochs) + 1}: loss {sum(epoch.losses):.3f}"
    if validation and any((~sample.ignored).any() for sample in validation.samples):
        with torch_detector(model, device=device) as detector:
            results = detector.predict_batch([sample.path for sample in validation.samples])
        ap = measure_accuracy(validation, results).ap
        epoch = replace(epoch, ap=ap["AP"], ap50=ap["AP50"])
        report += f", AP {epoch.ap:.1f}, AP50 {epoch.ap50:.1f}"
    log.info("%s", report)
    return replace(progress, epochs=(*progress.epochs, epoch))


def _plot(output: Output, epochs: tuple[Epoch, ...]) -> None:
    numbers = range(1, len(epochs) + 1)
    with chart(output, panels=2, size=(5, 3.5)) as (left, right):
        left.plot(numbers, [epoch.losses for epoch in epochs], ".-", label=LOSS_NAMES)
        right.plot(numbers, [(e.ap, e.ap50) for e in epochs], ".-", label=("AP", "AP50"))
        for axes, title in ((left, "Training loss"), (right, "Validation")):
            axes.set(title=title, xlabel="Epoch", ylim=(0, None))
            axes.locator_params("x", integer=True)
            axes.legend()
