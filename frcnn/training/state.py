"""Saves a run as it goes, and picks it up again.

While a run is unfinished, OUTPUT.resume holds its weights and the optimiser's state. The output is
a plain checkpoint. If an earlier run finished it, it is replaced only when this one has too.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from frcnn.core.errors import FrcnnError
from frcnn.core.files import StrPath
from frcnn.core.outputs import Mark, Output, check_outputs
from frcnn.core.records import dump_record, load_record
from frcnn.evaluation.plots import CHART, chart_output
from frcnn.models.faster_rcnn import FasterRCNN
from frcnn.sources.checkpoints import (
    CHECKPOINT,
    Configuration,
    Weights,
    read_metadata,
    read_safetensors,
    save_checkpoint,
)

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
        stored = stored_progress(self.unfinished.path) or stored_progress(path)
        if resume and stored and stored.labels is None:  # Release 0.1.0 did not sign its charts.
            self.chart = replace(self.chart, kind=replace(CHART, recognises=Mark("atplotlib")))

    def check(self, inputs: Iterable[StrPath] = ()) -> None:
        check_outputs([self.output, self.unfinished, self.chart], inputs)
        for path in (self.unfinished.path, self.output.path):
            stored = stored_progress(path)
            is_stopped = stored and (path == self.unfinished.path or not stored.finished)
            if is_stopped and not (self.resume or self.force):
                raise FrcnnError(
                    f"{path} holds an unfinished run: add --resume to go on with it, or --force to "
                    f"start again."
                )

    def to_resume_from(self) -> Path | None:
        paths = (x.path for x in (self.unfinished, self.output) if self.resume and x.path.exists())
        return next(paths, None)

    def may_publish(self) -> bool:
        """Whether the output can be written before the run is finished."""
        stored = stored_progress(self.output.path)
        return not stored.finished if stored else not self.output.path.exists()


def stored_progress(path: Path) -> Progress | None:
    text = read_metadata(path).get(_KEY)
    return load_record(Progress, text, f"The run in {path}") if text else None


class RunState:
    """Moves a model and its optimiser to and from `files`."""

    def __init__(
        self, files: RunFiles, model: FasterRCNN, optimizer: torch.optim.Optimizer
    ) -> None:
        self._files, self._model, self._optimizer = files, model, optimizer
        self._configuration = Configuration.of(model)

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

    def load(self, path: Path) -> None:
        """The weights, and the optimiser's state if the file has it."""
        tensors = read_safetensors(path)[0]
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
