"""Estimates the AP and latency of many variants of a model from a few exports.

One graph serves every input size, and one run of it every number of proposals, since the best n
proposals are the first n.
"""

import copy
import dataclasses
import functools
import importlib.util
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from frcnn.core.boxes import rescale
from frcnn.core.contract import OUTPUTS
from frcnn.core.detections import Detections
from frcnn.core.spec import ModelSpec, Precision, Target
from frcnn.datasets import Dataset
from frcnn.evaluation.latency import time_calls, warm_up
from frcnn.export.checks.probe import METADATA_KEY as PROBE_KEY
from frcnn.export.checks.probe import Probe
from frcnn.export.engine import build_engine
from frcnn.export.onnx_file import float_graph, needs_halves, rewrite_for_cpu
from frcnn.export.passes import int8
from frcnn.export.passes.calibration import calibrate
from frcnn.export.passes.clean_up import set_spec
from frcnn.media.images import load_frame
from frcnn.models.settings import Settings, apply_settings
from frcnn.runtime.backends.cuda.backend import GpuBackend
from frcnn.runtime.backends.cuda.tensorrt import LIBRARIES
from frcnn.runtime.detector import Detector
from frcnn.runtime.finish_nms import run_until_settled, select_detections
from frcnn.runtime.graphs.editing import keep_outputs

_TIMED_IMAGES = 4


@dataclass(frozen=True)
class Variant:
    """`settings` hold only what differs from the source model."""

    precision: Precision
    settings: Settings

    def options(self) -> str:
        return f"--precision {self.precision} {self.settings.as_options()}".strip()


def with_settings(model: Any, settings: Settings) -> Any:
    changed = copy.deepcopy(model)
    apply_settings(changed, settings)
    return changed


@contextmanager
def deployed(path: Path, target: Target) -> Iterator[Detector]:
    """The model as it would run here: for a GPU, as an engine if TensorRT is installed."""
    with tempfile.TemporaryDirectory() as folder:
        if target == "gpu" and any(map(importlib.util.find_spec, LIBRARIES)):
            build_engine(path, engine := Path(folder, "trial.engine"))
            path = engine
        with Detector(path, "cuda" if target == "gpu" else "cpu") as detector:
            yield detector


def latency(detector: Detector, data: Dataset) -> float:
    paths = int8.spread([sample.path for sample in data.samples], _TIMED_IMAGES)
    images = [load_frame(path, detector.spec.transform.channels).pixels for path in paths]
    warm_up(detector.predict, images)
    return statistics.median(time_calls(detector.predict, images, 0.5))


class Trials:
    """Runs variants of `model` on `data`, with the graphs that it has made so far."""

    def __init__(self, model: Any, data: Dataset, target: Target, calibration: list[Path]) -> None:
        self._model, self._data, self._target, self._calibration = model, data, target, calibration
        self._traces: dict[Any, tuple[onnx.ModelProto, ModelSpec]] = {}

    def graph(self, variant: Variant) -> tuple[onnx.ModelProto, ModelSpec]:
        """Unchecked, which is enough for an estimate. int8 shares a trace with its floats."""
        half = needs_halves(variant.precision, self._target)
        if (key := (variant.settings, half)) not in self._traces:
            model = with_settings(self._model, variant.settings)
            self._traces[key] = float_graph(
                model, self._data.class_names, half, self._target, None
            )[:2]
        graph, spec = copy.deepcopy(self._traces[key])
        if variant.precision == "int8":
            calibration = calibrate(graph, int8.graph_inputs(spec, self._calibration))
            graph = int8.quantized(graph, calibration, self._target)
        elif self._target == "cpu":
            rewrite_for_cpu(graph, spec)
        keep_outputs(graph, OUTPUTS)
        graph.metadata_props.add(key=PROBE_KEY, value=Probe("", ()).to_json())
        return graph, dataclasses.replace(spec, precision=variant.precision)

    @contextmanager
    def open(self, graph: onnx.ModelProto, spec: ModelSpec, sizes: Settings) -> Iterator[Detector]:
        transform = dataclasses.replace(spec.transform, **sizes.given())
        set_spec(graph, dataclasses.replace(spec, transform=transform))
        with tempfile.TemporaryDirectory() as folder:
            onnx.save(graph, path := Path(folder, "trial.onnx"))
            with deployed(path, self._target) as detector:
                yield detector

    def detect(self, detector: Detector, counts: Sequence[int]) -> dict[int, list[Detections]]:
        """Each image's detections from each of `counts` proposals."""
        backend, spec = detector.backend, detector.spec
        if isinstance(backend, GpuBackend):
            backend.always_details = True
        results: dict[int, list[Detections]] = {count: [] for count in counts}
        for sample in self._data.samples:
            batch = [backend.prepare(load_frame(sample.path, spec.transform.channels))]
            outputs = run_until_settled(functools.partial(backend.run, batch, stages=None), spec)
            for count, found in results.items():
                boxes, scores = (outputs[f"candidate_{x}"][0, :count] for x in ("boxes", "scores"))
                boxes, scores, labels = select_detections(boxes, scores, spec)
                boxes = rescale(boxes, spec.transform.resized(sample.size), sample.size)
                found.append(Detections(boxes, scores, labels, sample.size, spec.class_names))
        return results
