"""Saves a run as it goes, and picks it up again.

While a run is unfinished, OUTPUT.resume holds its weights and the optimiser's state. The output is
a plain checkpoint. If an earlier run finished it, it is replaced only when this one has too.
"""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from frcnn.core.errors import FrcnnError
from frcnn.core.files import StrPath
from frcnn.core.outputs import Mark, Output, check_outputs
from frcnn.core.records import dump_record, load_record
from frcnn.core.settings import Settings
from frcnn.evaluation.plots import CHART, chart_output
from frcnn.models.faster_rcnn import FasterRCNN
from frcnn.sources.checkpoints import (
    CHECKPOINT,
    HEADER_KEY,
    Configuration,
    Weights,
    read_metadata,
    read_safetensors,
    save_checkpoint,
)
from frcnn.training.batches import Batches

_KEY = "frcnn.progress"
_OPTIMIZER = "optimizer."


@dataclass(frozen=True)
class Epoch:
    """The mean of each loss, and the validation AP at the epoch's end."""

    losses: tuple[float, ...]
    ap: float | None
    ap50: float | None


@dataclass(frozen=True)
class Progress:
    """`run` and `labels` are digests of all that must stay the same for `step` to mean the same."""

    run: str
    step: int = 0
    epochs: tuple[Epoch, ...] = ()
    labels: str | None = None
    finished: bool = True


class RunFiles:
    """A run's checkpoint, its chart, and the file that it resumes from."""

    def __init__(self, path: StrPath, *, resume: bool = False, force: bool = False) -> None:
        path = Path(path)
        if path.suffix != ".safetensors":
            raise FrcnnError(f"A checkpoint's name must end in .safetensors, got {path}.")
        self.resume, self.force = resume, force
        self.output = Output(path, CHECKPOINT, force)
        self.unfinished = Output(path.with_name(f"{path.name}.resume"), CHECKPOINT, force)
        self.chart = chart_output(path.with_suffix(".png"), force)
        stored = _stored_progress(self.unfinished.path) or _stored_progress(path)
        if resume and stored and stored.labels is None:  # Release 0.1.0 did not sign its charts.
            self.chart = replace(self.chart, kind=replace(CHART, recognises=Mark("atplotlib")))

    def check(self, inputs: Iterable[StrPath] = ()) -> None:
        check_outputs([self.output, self.unfinished, self.chart], inputs)
        for path in (self.unfinished.path, self.output.path):
            stored = _stored_progress(path)
            is_stopped = stored and (path == self.unfinished.path or not stored.finished)
            if is_stopped and not (self.resume or self.force):
                raise FrcnnError(
                    f"{path} holds an unfinished run: add --resume to go on with it, or --force to "
                    f"start again."
                )

    def may_publish(self) -> bool:
        """Whether the output can be written before the run is finished."""
        stored = _stored_progress(self.output.path)
        return not stored.finished if stored else not self.output.path.exists()


def _stored_progress(path: Path) -> Progress | None:
    text = read_metadata(path).get(_KEY)
    return load_record(Progress, text, f"The run in {path}") if text else None


class RunState:
    """Moves a model and its optimiser to and from `files`."""

    def __init__(
        self, files: RunFiles, model: FasterRCNN, optimizer: torch.optim.Optimizer, batches: Batches
    ) -> None:
        self._files, self._model, self._optimizer, self._batches = files, model, optimizer, batches
        self._configuration = Configuration(model.design.settings, model.spec.class_names)

    def save(self, progress: Progress) -> None:
        """Enough to resume from."""
        weights = self._model.state_dict()
        for number, state in self._optimizer.state_dict()["state"].items():
            weights |= {f"{_OPTIMIZER}{number}.{name}": value for name, value in state.items()}
        self._write(self._files.unfinished, weights, progress)

    def publish(self, progress: Progress) -> None:
        self._write(self._files.output, self._model.state_dict(), progress)
        if progress.finished:
            self._files.unfinished.path.unlink(missing_ok=True)

    def _write(self, output: Output, weights: Weights, progress: Progress) -> None:
        save_checkpoint(output, weights, self._configuration, **{_KEY: dump_record(progress)})

    def load(self) -> Progress:
        run = self._digest(dump_record(self._configuration))
        start = Progress(run, labels=self._labels_digest(), finished=False)
        paths = [x.path for x in (self._files.unfinished, self._files.output) if x.path.exists()]
        if not (self._files.resume and paths):
            return start
        path = paths[0]
        tensors, metadata = read_safetensors(path)
        progress = load_record(Progress, metadata.get(_KEY, "{}"), f"The run in {path}")
        header = metadata.get(HEADER_KEY, "")
        stored = load_record(Configuration, header, f"The header of {path}")
        is_same = progress.run == self._digest(header) and progress.labels in (None, start.labels)
        if not (is_same and _alike(stored, self._configuration)):
            raise FrcnnError(
                f"{path} is from a run with other data, settings, seed or batch size: resume with "
                f"the command that started it, or start from it with --init."
            )
        state: dict[int, dict[str, torch.Tensor]] = {}
        for key in [key for key in tensors if key.startswith(_OPTIMIZER)]:
            _, number, name = key.split(".")
            state.setdefault(int(number), {})[name] = tensors.pop(key)
        self._model.load_state_dict(tensors)
        self._optimizer.load_state_dict({**self._optimizer.state_dict(), "state": state})
        # The fused optimiser pairs elements by their place in memory.
        for parameter, moments in self._optimizer.state.items():
            for name, value in moments.items():
                if value.shape == parameter.shape:
                    moments[name] = torch.empty_like(parameter).copy_(value)
        return replace(start, step=progress.step, epochs=progress.epochs)

    def _labels_digest(self) -> str:
        """Of the labels, the images' lengths, the flips, and the backbone that the run began
        with."""
        digest = hashlib.sha256(bytes(self._batches.flip))
        for sample in self._batches.dataset.samples:
            facts = (
                sample.boxes,
                sample.labels,
                sample.ignored,
                np.int64(sample.path.stat().st_size),
            )
            digest.update(b"".join(array.tobytes() for array in facts))
        digest.update(next(self._model.backbone.parameters()).detach().cpu().numpy().tobytes())
        return digest.hexdigest()

    def _digest(self, header: str) -> str:
        """Stored runs hold this, so the text that it hashes must never change."""
        fields, batches = json.loads(header), self._batches
        settings = ", ".join(f"{k}={_tuples(v)!r}" for k, v in fields["settings"].items())
        names = tuple(fields["class_names"])
        facts = (
            [(name, tuple(value.shape)) for name, value in self._model.state_dict().items()],
            f"Configuration(settings=Settings({settings}), class_names={names!r})",
            [sample.path.name for sample in batches.dataset.samples],
            batches.seed,
            batches.size * batches.processes,
        )
        return hashlib.sha256(f"({', '.join(map(str, facts))})".encode()).hexdigest()


def _tuples(value: object) -> object:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _alike(a: Configuration, b: Configuration) -> bool:
    """Without a resize, `min_size` means nothing. A missing eps is batch norm's default."""

    def meaning(settings: Settings) -> Settings:
        min_size = settings.min_size if settings.resize else None
        eps = 1e-5 if settings.norm_eps is None else settings.norm_eps
        return replace(settings, min_size=min_size, norm_eps=eps)

    return (meaning(a.settings), a.class_names) == (meaning(b.settings), b.class_names)
