"""Saves a run as it goes, and picks it up again.

The output is always a plain checkpoint. While the run is unfinished, OUTPUT.resume also holds
the optimiser's state.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from frcnn.core.errors import FrcnnError
from frcnn.core.records import dump_record, load_record
from frcnn.sources.checkpoints import FORMAT, Configuration, read_safetensors, save_checkpoint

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
    """`run` is a digest of all that must stay the same for `step` to mean the same."""

    run: str
    step: int = 0
    epochs: tuple[Epoch, ...] = ()


class RunFiles:
    def __init__(
        self,
        output: Path,
        model: Any,
        optimizer: torch.optim.Optimizer,
        configuration: Configuration,
    ) -> None:
        self.output, self.unfinished = output, output.with_name(f"{output.name}.resume")
        self._model, self._optimizer, self._configuration = model, optimizer, configuration

    def save(self, progress: Progress, *, publish: bool, finished: bool = False) -> None:
        weights, metadata = self._model.state_dict(), {_KEY: dump_record(progress, FORMAT)}
        if publish:
            save_checkpoint(self.output, weights, self._configuration, **metadata)
        if finished:
            self.unfinished.unlink(missing_ok=True)
            return
        for number, state in self._optimizer.state_dict()["state"].items():
            weights |= {f"{_OPTIMIZER}{number}.{name}": value for name, value in state.items()}
        save_checkpoint(self.unfinished, weights, self._configuration, **metadata)

    def load(self, run: str, *, resume: bool) -> Progress:
        if self.unfinished.exists() and not resume:
            raise FrcnnError(
                f"{self.unfinished} holds an unfinished run: add --resume, or delete it to start "
                "again."
            )
        path = self.unfinished if self.unfinished.exists() else self.output
        if not (resume and path.exists()):
            return Progress(run)
        tensors, metadata = read_safetensors(path)
        progress = load_record(Progress, metadata.get(_KEY, "{}"), FORMAT, f"The run in {path}")
        if progress.run != run:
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
        return progress
