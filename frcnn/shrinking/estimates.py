"""Estimates the AP and latency of many variants of a model from a few exports.

One graph serves every input size, and one run of it every number of proposals, since the best n
proposals are the first n.
"""

import functools
import importlib.util
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import onnx

from frcnn.core.boxes import rescale
from frcnn.core.detections import Detections
from frcnn.core.settings import Overrides, as_options
from frcnn.core.spec import Precision, Target
from frcnn.datasets.dataset import Dataset
from frcnn.evaluation.accuracy import average_precision
from frcnn.evaluation.latency import time_calls, warm_up
from frcnn.export.engine import build_engine
from frcnn.export.graph import Graph
from frcnn.export.stages import ESTIMATE, Export, run_stages, to_onnx
from frcnn.media.images import load_frame
from frcnn.media.inputs import spread
from frcnn.runtime.backends.cuda.backend import GpuBackend
from frcnn.runtime.backends.cuda.tensorrt import LIBRARIES
from frcnn.runtime.detector import Detector
from frcnn.runtime.finish_nms import run_until_settled, select_detections

_TIMED_IMAGES = 4


@dataclass(frozen=True)
class Variant:
    """`overrides` hold only what differs from the source model."""

    precision: Precision
    overrides: Overrides

    def options(self) -> str:
        return f"--precision {self.precision} {as_options(self.overrides)}".strip()


@dataclass(frozen=True)
class Trial:
    """A variant's result on some images. In the search, `ms` is an estimate."""

    variant: Variant
    ms: float
    ap: float
    found: list[Detections]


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
    paths = spread([sample.path for sample in data.samples], _TIMED_IMAGES)
    images = [load_frame(path, detector.spec.transform.channels).pixels for path in paths]
    warm_up(detector.predict, images)
    return statistics.median(time_calls(detector.predict, images, 0.5))


class Estimator:
    """Runs variants of `export`'s model on `data`, with the traces that it has made so far."""

    def __init__(self, export: Export, data: Dataset) -> None:
        self._export, self._data = export, data
        self._traces: dict[tuple[str, Precision], Graph] = {}
        self._ms_a_proposal: dict[Precision, float] = {}

    def graph(self, variant: Variant) -> Graph:
        """Unchecked, which is enough for an estimate. int8 shares a trace with its floats."""
        export = replace(self._export, precision=variant.precision)
        key = (as_options(variant.overrides), export.floats)
        if key not in self._traces:
            changed = export.source.with_settings(variant.overrides)
            self._traces[key] = to_onnx(replace(export, source=changed))
        return run_stages(ESTIMATE, self._traces[key], export)

    def trials(
        self, graph: Graph, variant: Variant, sizes: Overrides, counts: Sequence[int]
    ) -> list[Trial]:
        """`variant`, whose graph this is, at other `sizes`, with each of `counts` proposals.

        The first count is the graph's own.
        """
        transform = replace(graph.spec.transform, **sizes)
        with _opened(graph.with_spec(replace(graph.spec, transform=transform))) as detector:
            ms, results = latency(detector, self._data), self._detect(detector, counts)
        most, each = counts[0], self._cost_of_a_proposal(variant.precision, ms, counts)
        trials = []
        for count, found in results.items():
            overrides = variant.overrides | sizes | ({"proposals": count} if count < most else {})
            estimate = max(ms - each * (most - count), ms * count / most)
            ap = average_precision(self._data.samples, found)
            trials.append(Trial(Variant(variant.precision, overrides), estimate, ap, found))
        return trials

    def _cost_of_a_proposal(self, precision: Precision, ms: float, counts: Sequence[int]) -> float:
        """It is the same at any input size, so it is measured once, against the first `ms`."""
        if precision not in self._ms_a_proposal and len(counts) > 1:
            with _opened(self.graph(Variant(precision, {"proposals": counts[-1]}))) as detector:
                saved = max(ms - latency(detector, self._data), 0)
            self._ms_a_proposal[precision] = saved / (counts[0] - counts[-1])
        return self._ms_a_proposal.get(precision, 0.0)

    def _detect(self, detector: Detector, counts: Sequence[int]) -> dict[int, list[Detections]]:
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


@contextmanager
def _opened(graph: Graph) -> Iterator[Detector]:
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(graph.proto, path := Path(folder, "trial.onnx"))
        with deployed(path, graph.spec.target) as detector:
            yield detector
