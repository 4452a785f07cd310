"""How `tune` runs a variant, and what it counts as the variant's cost."""

import importlib.util
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from frcnn.core.settings import Overrides
from frcnn.core.spec import Target
from frcnn.datasets.dataset import Dataset
from frcnn.evaluation.gpu_rounding import detector_rounding_as_gpu
from frcnn.evaluation.latency import median_latency
from frcnn.export.engine import build_engine
from frcnn.models.build import with_settings
from frcnn.models.faster_rcnn import FasterRCNN
from frcnn.runtime.backends.cuda.driver import gpu_names
from frcnn.runtime.backends.cuda.tensorrt import LIBRARIES
from frcnn.runtime.detector import Detector
from frcnn.runtime.model_files import read_onnx
from frcnn.shrinking.work import total_work

_SPEED = {"fp32": 1, "fp16": 4, "int8": 8}
"""Assumed: tensor cores multiply so many times faster than a GPU does in fp32."""
_BYTES = {"fp32": 4, "fp16": 2, "int8": 1}
_COST_OF_A_BYTE = 16
"""Assumed: an edge GPU could do so many fp32 multiply-adds while it moves one byte."""


class Clock:
    """Times a variant as it would run here: for a GPU, as an engine if TensorRT is installed."""

    unit = "ms"

    def __init__(self, target: Target, data: Dataset) -> None:
        self._target, self._images = target, [sample.path for sample in data.samples]

    @contextmanager
    def open(self, path: Path) -> Iterator[Detector]:
        with tempfile.TemporaryDirectory() as folder:
            if self._target == "gpu" and any(map(importlib.util.find_spec, LIBRARIES)):
                build_engine(path, engine := Path(folder, "trial.engine"))
                path = engine
            with Detector(path, "cuda" if self._target == "gpu" else "cpu") as detector:
                yield detector

    def cost(self, detector: Detector, model: FasterRCNN, overrides: Overrides) -> float:
        """`detector` runs `model`, with those settings."""
        return median_latency(detector, self._images)


class WorkCounter(Clock):
    """For a GPU that is not here: the CPU rounds as it would, and work is counted, not timed."""

    unit = "G"

    @contextmanager
    def open(self, path: Path) -> Iterator[Detector]:
        with detector_rounding_as_gpu(read_onnx(path), "cpu") as detector:
            yield detector

    def cost(self, detector: Detector, model: FasterRCNN, overrides: Overrides) -> float:
        work, precision = total_work(with_settings(model, overrides)), detector.spec.precision
        moving = work.values_moved * _BYTES[precision] * _COST_OF_A_BYTE
        return (work.multiply_adds / _SPEED[precision] + moving) / 1e9


def meter_for(target: Target, data: Dataset) -> Clock:
    return (WorkCounter if target == "gpu" and not gpu_names() else Clock)(target, data)
