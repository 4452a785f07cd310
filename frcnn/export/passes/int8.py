"""Decides which layers go to int8, and measures the result on images held out for that."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from frcnn.core.detections import Detections
from frcnn.core.errors import FrcnnError
from frcnn.evaluation.agreement import RULES, Agreement, distance
from frcnn.export.graph import Graph
from frcnn.export.passes.calibration import calibrate
from frcnn.media.images import ImageLike
from frcnn.media.inputs import spread
from frcnn.runtime.detector import Detector
from frcnn.runtime.graphs.quantize import Calibration, quantize_for_cpu, quantize_for_gpu

MIN_IMAGES, MOST_IMAGES = 4, 256
_MOST_JUDGED = 32
_GROUPS = 8
log = logging.getLogger(__name__)


def to_int8(floats: Graph, images: Sequence[ImageLike]) -> Graph:
    """Calibrates on three quarters of `images`, and reports on the rest."""
    images = spread(images, MOST_IMAGES)
    held_out = spread(images[3::4], _MOST_JUDGED)
    typical = [image for i, image in enumerate(images) if i % 4 != 3]
    calibration = calibrate(floats, typical)
    trial = spread(typical, _MOST_JUDGED)
    expected = _detect(floats, [*trial, *held_out])

    result = quantized(floats, calibration)
    if _falls_short(_agreement(result, trial, expected)):
        groups = _by_sensitivity(floats, calibration, trial[:4], expected)
        for count in range(1, len(groups)):
            chosen = tuple(name for group in groups[count:] for name in group)
            result = quantized(floats, replace(calibration, layers=chosen))
            if not _falls_short(_agreement(result, trial, expected)):
                break
        total = len(calibration.layers)
        log.info("%d of %d layers proved sensitive, and stay in float.", total - len(chosen), total)

    agreement = _agreement(result, held_out, expected[len(trial) :])
    report = f"Against floats, on images that it was not calibrated on: {agreement.summary()}"
    if _falls_short(agreement, standard_errors=2):
        raise FrcnnError(f"{report}. Nothing was written: try more images, or fp16.")
    log.info("%s.", report)
    return result


def quantized(floats: Graph, calibration: Calibration) -> Graph:
    result = floats.with_spec(replace(floats.spec, precision="int8"))
    quantize = quantize_for_gpu if result.spec.target == "gpu" else quantize_for_cpu
    quantize(result.proto, calibration)
    return result


def _detect(graph: Graph, images: Sequence[ImageLike]) -> list[Detections]:
    return Detector.from_backend(graph.backend).predict_batch(images)


def _agreement(graph: Graph, images: Sequence[ImageLike], expected: list[Detections]) -> Agreement:
    agreement = Agreement(RULES["int8"])
    for comparison in zip(images, expected, _detect(graph, images), strict=False):
        agreement.add(*comparison)
    return agreement


def _falls_short(agreement: Agreement, standard_errors: float = 0) -> bool:
    """A few images hold few detections, so a refusal should ask for more than bad luck."""
    if agreement.share is None:
        return False
    need = agreement.rule.min_share
    return agreement.share < need - standard_errors * math.sqrt(
        need * (1 - need) / agreement.counted
    )


def _by_sensitivity(
    floats: Graph,
    calibration: Calibration,
    images: Sequence[ImageLike],
    expected: list[Detections],
) -> list[list[str]]:
    """Runs of consecutive layers, those that do the most harm by themselves first."""

    def harm(group: list[str]) -> float:
        only_these = replace(calibration, layers=tuple(group))
        found = _detect(quantized(floats, only_these), images)
        return sum(map(distance, expected, found))

    layers = calibration.layers
    groups = [part.tolist() for part in np.array_split(layers, min(_GROUPS, len(layers)))]
    return sorted(groups, key=harm, reverse=True)
