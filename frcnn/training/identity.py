"""What makes a training run the same one, so that only that run can be resumed."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path

import numpy as np

from frcnn.core.errors import FrcnnError
from frcnn.core.records import dump_record, load_record
from frcnn.core.settings import Settings
from frcnn.models.faster_rcnn import FasterRCNN
from frcnn.sources.checkpoints import HEADER_KEY, Configuration, read_metadata
from frcnn.training.batches import Batches
from frcnn.training.state import Progress, stored_progress


def starting_point(model: FasterRCNN, batches: Batches, resumed: Path | None) -> Progress:
    """The first step, or else the one at which the same run stopped in `resumed`."""
    configuration = Configuration.of(model)
    run = _digest(dump_record(configuration), model, batches)
    start = Progress(run, labels=_labels_digest(model, batches), finished=False)
    if resumed is None:
        return start
    header, stored = read_metadata(resumed).get(HEADER_KEY, ""), stored_progress(resumed)
    if not (
        stored
        and _alike(load_record(Configuration, header, f"The header of {resumed}"), configuration)
        and stored.run == _digest(header, model, batches)
        and stored.labels in (None, start.labels)
    ):
        raise FrcnnError(
            f"{resumed} is from a run with other data, settings, seed or batch size: resume with "
            f"the command that started it, or start from it with --init."
        )
    return replace(start, step=stored.step, epochs=stored.epochs)


def _labels_digest(model: FasterRCNN, batches: Batches) -> str:
    """Of the labels, the images' lengths, the flips, and the backbone that the run began
    with."""
    digest = hashlib.sha256(bytes(batches.flip))
    for sample in batches.dataset.samples:
        facts = (
            sample.boxes,
            sample.labels,
            sample.ignored,
            np.int64(sample.path.stat().st_size),
        )
        digest.update(b"".join(array.tobytes() for array in facts))
    digest.update(next(model.backbone.parameters()).detach().cpu().numpy().tobytes())
    return digest.hexdigest()


def _digest(header: str, model: FasterRCNN, batches: Batches) -> str:
    """Stored runs hold this, so the text that it hashes must never change."""
    fields = json.loads(header)
    settings = ", ".join(f"{k}={_tuples(v)!r}" for k, v in fields["settings"].items())
    names = tuple(fields["class_names"])
    facts = (
        [(name, tuple(value.shape)) for name, value in model.state_dict().items()],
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
