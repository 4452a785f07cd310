"""Looks for the settings that would make a model give the answers that were saved for it."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from frcnn.core.detections import Detections
from frcnn.core.errors import FrcnnError
from frcnn.core.settings import Overrides, Settings, as_options, scaled
from frcnn.core.spec import Precision
from frcnn.evaluation.agreement import RULES, Agreement, Predictor, distance

WithSettings = Callable[[Overrides], Predictor]
"""The model with other settings. Raises `FrcnnError` for those that it cannot take."""
NORMALISATIONS: list[Overrides] = [
    {"image_mean": Settings().image_mean, "image_std": Settings().image_std},
    {"image_mean": (0,), "image_std": (1,)},
    {"image_mean": (0.5,), "image_std": (0.5,)},
]
_SHORT_SIDES = sorted(
    {*range(128, 1345, 32), *range(200, 1300, 100), 250, 360, 540, 720, 750, 1080}
)
_LONG_SIDES = (512, 533, 600, 640, 800, 1000, 1024, 1280, 1333, 1536, 1920, 2000, 2048)
_RATIOS = [
    *((1 / x, 1, x) for x in (2, 3, 4, 1.25, 4 / 3, 1.5)),
    *((0.33, 1, 3), (0.75, 1, 1.25), (0.7, 1, 1.4), (0.5, 1, 1.5), (0.25, 0.5, 1), (2, 1, 0.5)),
    *((1, 1.5, 2), (1, 2, 3), (1, 2, 4), (1, 0.5, 2), (1,), (0.5, 1), (1, 2), (0.5, 2)),
    *((0.25, 0.5, 1, 2), (0.5, 1, 2, 3), (0.25, 0.5, 1, 2, 4), (0.5, 0.75, 1, 1.5, 2)),
]
_ROUNDS = 4


def find_settings(
    settings: Settings,
    with_settings: WithSettings,
    answers: Mapping[Path, Detections],
    precision: Precision,
) -> Overrides | None:
    """Changes that make every image match. It mends one suspect at a time, on two images."""
    rule, with_objects = RULES[precision], [image for image in answers if len(answers[image])]
    if not with_objects:
        return None
    fullest = max(with_objects, key=lambda image: (answers[image].scores ** 2).sum())
    thinnest = max(with_objects, key=lambda image: np.ptp(np.log(answers[image].image_size)))
    few = {fullest, thinnest}
    tried: dict[str, float] = {}

    def gap(overrides: Overrides) -> float:
        if (key := as_options(overrides)) not in tried:
            try:
                model = with_settings(overrides)
                pairs = [(answers[image], model.predict(image)) for image in few]
                tried[key] = sum(distance(a, b) + distance(b, a) for a, b in pairs)
            except FrcnnError:
                tried[key] = math.inf
        return tried[key]

    def matches(overrides: Overrides, images: Collection[Path]) -> bool:
        model, agreement = with_settings(overrides), Agreement(rule)
        for image in images:
            agreement.add(image, answers[image], model.predict(image))
        return agreement.holds

    best: Overrides = {}
    for _ in range(_ROUNDS):
        start = best
        for suspect in _SUSPECTS:
            rivals = [
                _changes(settings, best | x) for x in suspect(replace(settings, **best), answers)
            ]
            chosen = min([best, *rivals], key=gap)
            if chosen != best and matches(chosen, few) and matches(chosen, answers):
                return chosen
            best = chosen
        if best == start:
            break
    return None


def _changes(settings: Settings, overrides: Overrides) -> Overrides:
    return {name: value for name, value in overrides.items() if value != getattr(settings, name)}


def _normalisations(settings: Settings, answers: Mapping[Path, Detections]) -> list[Overrides]:
    return NORMALISATIONS


def _short_sides(settings: Settings, answers: Mapping[Path, Detections]) -> list[Overrides]:
    """Each with room for the long side, which is the next suspect."""
    longest = max(max(found.image_size) for found in answers.values())
    thinnest = max(max(x.image_size) / min(x.image_size) for x in answers.values())
    sizes: list[Overrides] = [{"resize": False, "max_size": max(settings.max_size, longest)}]
    for side in _SHORT_SIDES:
        room = max(settings.max_size, math.ceil(side * thinnest))
        sizes.append({"resize": True, "min_size": side, "max_size": room})
    return sizes


def _long_sides(settings: Settings, answers: Mapping[Path, Detections]) -> list[Overrides]:
    """Where the long side is what limits the size, the short one may be allowed any length."""
    short = settings.min_size or 0
    limits: list[Overrides] = [{"max_size": side} for side in (short, *_LONG_SIDES)]
    squares = [
        {"min_size": side, "max_size": side} for side in _LONG_SIDES if short <= side <= 2 * short
    ]
    return [*limits, *squares] if settings.resize else []


def _anchors(settings: Settings, answers: Mapping[Path, Detections]) -> list[Overrides]:
    count = len(settings.aspect_ratios)
    ratios: list[Overrides] = [{"aspect_ratios": x} for x in _RATIOS if len(x) == count]
    return ratios + [{"anchor_sizes": scaled(settings.anchor_sizes, x)} for x in (0.25, 0.5, 2, 4)]


def _eps(settings: Settings, answers: Mapping[Path, Detections]) -> list[Overrides]:
    return [] if settings.norm_eps is None else [{"norm_eps": eps} for eps in (1e-5, 0, 1e-3)]


def _score_threshold(settings: Settings, answers: Mapping[Path, Detections]) -> list[Overrides]:
    lowest = min(float(found.scores.min(initial=1)) for found in answers.values())
    threshold = math.floor(100 * lowest) / 100
    return [{"score_threshold": threshold}] if threshold > settings.score_threshold else []


_SUSPECTS = (_normalisations, _anchors, _eps, _short_sides, _long_sides, _score_threshold)
