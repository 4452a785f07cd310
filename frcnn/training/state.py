"""Saves a run as it goes, and picks it up again.

The output is always a plain checkpoint. While the run is unfinished, OUTPUT.resume also holds
the optimiser's state.
"""

import hashlib
import json
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from frcnn.core.errors import FrcnnError
from frcnn.core.records import dump_record, load_record
from frcnn.core.settings import Settings
from frcnn.models.faster_rcnn import FasterRCNN
from frcnn.sources.checkpoints import HEADER_KEY, Configuration, read_safetensors, save_checkpoint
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
    """`run` is a digest of all that must stay the same for `step` to mean the same."""

    run: str
    step: int = 0
    epochs: tuple[Epoch, ...] = ()


class RunFiles:
    def __init__(
        self,
        output: Path,
        model: FasterRCNN,
        optimizer: torch.optim.Optimizer,
        batches: Batches,
    ) -> None:
        self.output, self.unfinished = output, output.with_name(f"{output.name}.resume")
        self._model, self._optimizer, self._batches = model, optimizer, batches
        self._configuration = Configuration(model.design.settings, model.spec.class_names)

    def save(self, progress: Progress, *, publish: bool, finished: bool = False) -> None:
        weights, metadata = self._model.state_dict(), {_KEY: dump_record(progress)}
        if publish:
            save_checkpoint(self.output, weights, self._configuration, **metadata)
        if finished:
            self.unfinished.unlink(missing_ok=True)
            return
        for number, state in self._optimizer.state_dict()["state"].items():
            weights |= {f"{_OPTIMIZER}{number}.{name}": value for name, value in state.items()}
        save_checkpoint(self.unfinished, weights, self._configuration, **metadata)

    def load(self, *, resume: bool) -> Progress:
        start = Progress(self._digest(dump_record(self._configuration)))
        if self.unfinished.exists() and not resume:
            raise FrcnnError(
                f"{self.unfinished} holds an unfinished run: add --resume, or delete it to start "
                "again."
            )
        path = self.unfinished if self.unfinished.exists() else self.output
        if not (resume and path.exists()):
            return start
        tensors, metadata = read_safetensors(path)
        progress = load_record(Progress, metadata.get(_KEY, "{}"), f"The run in {path}")
        header = metadata.get(HEADER_KEY, "")
        stored = load_record(Configuration, header, f"The header of {path}")
        if progress.run != self._digest(header) or not _alike(stored, self._configuration):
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
        return replace(progress, run=start.run)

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
