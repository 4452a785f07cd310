"""Which of a model's detections the user wants: by score, and by class."""

from collections.abc import Iterable, Mapping

import numpy as np

from frcnn.core.boxes import Floats
from frcnn.core.errors import FrcnnError
from frcnn.core.spec import ModelSpec

Conf = float | Mapping[str, float] | None
"""The lowest score to keep, or one for each class by name. The key "*" stands for the others."""
OTHERS = "*"


def thresholds_for(spec: ModelSpec, conf: Conf, only: Iterable[str] | None = None) -> Floats:
    """The lowest score to keep for each label. A class that is not wanted gets infinity."""
    by_name = dict(conf) if isinstance(conf, Mapping) else {} if conf is None else {OTHERS: conf}
    kept = spec.detections.score_threshold
    for value in by_name.values():
        if not isinstance(value, int | float | np.number):
            raise FrcnnError(
                f"conf must be a number from {kept:g} to 1, got {type(value).__name__}."
            )
        if not kept <= value <= 1:
            raise FrcnnError(
                f"conf must be from {kept:g} to 1, got {value!s:.20}: the export kept only scores "
                f"above {kept:g}. For lower ones, export with a lower --score-threshold."
            )
    thresholds = np.full(len(spec.class_names) + 1, by_name.pop(OTHERS, 0), np.float32)
    for name, value in by_name.items():
        thresholds[_labels_named(spec, name)] = value
    if only is None:
        return thresholds
    if not isinstance(only, Iterable):
        raise FrcnnError(f"only must be a list of class names, got {type(only).__name__}.")
    wanted = np.zeros(len(thresholds), bool)
    for name in [only] if isinstance(only, str) else only:
        wanted[_labels_named(spec, name)] = True
    return np.where(wanted, thresholds, np.float32(np.inf))


def _labels_named(spec: ModelSpec, name: str) -> list[int]:
    """Case only breaks ties."""
    names = list(enumerate(spec.class_names, 1))
    exact = [label for label, own in names if own == name]
    labels = exact or [label for label, own in names if own.casefold() == str(name).casefold()]
    if not labels:
        known = ", ".join(spec.class_names[:100])
        raise FrcnnError(f"The model has no class named {name!s:.80}. It has: {known}.")
    return labels
