"""Estimates the AP and latency of many variants of a model from a few exports.

One graph serves every input size, and one run of it every number of proposals, since the best n
proposals are the first n.
"""

import functools
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import onnx

from frcnn.core.boxes import rescale
from frcnn.core.detections import Detections
from frcnn.core.settings import Overrides, as_options
from frcnn.core.spec import Precision
from frcnn.datasets.dataset import Dataset
from frcnn.evaluation.accuracy import average_precision
from frcnn.export.graph import Graph
from frcnn.export.stages import ESTIMATE, Export, run_stages, to_onnx
from frcnn.media.images import load_frame
from frcnn.runtime.backends.cuda.backend import GpuBackend
from frcnn.runtime.detector import Detector
from frcnn.runtime.finish_nms import run_until_settled, select_detections
from frcnn.shrinking.meters import Clock


@dataclass(frozen=True)
class Variant:
    """`overrides` hold only what differs from the source model, or from it once slimmed."""

    precision: Precision
    overrides: Overrides
    slim_factor: float | None = None

    def options(self) -> str:
        slimmed = f"slimmed {self.slim_factor:g} times, " if self.slim_factor else ""
        return f"{slimmed}--precision {self.precision} {as_options(self.overrides)}".strip()


@dataclass(frozen=True)
class Trial:
    """A variant's result on some images. `cost` is in the meter's unit, and in the search an
    estimate."""

    variant: Variant
    cost: float
    ap: float
    found: list[Detections]


class Estimator:
    """Runs variants of `export`'s model on `data`, with the traces that it has made so far."""

    def __init__(self, export: Export, data: Dataset, meter: Clock) -> None:
        self._export, self._data, self._meter = export, data, meter
        self._traces: dict[tuple[str, Precision], Graph] = {}
        self._proposal_costs: dict[Precision, float] = {}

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
        with self._opened(graph.with_spec(replace(graph.spec, transform=transform))) as detector:
            cost = self._meter.cost(detector, self._export.source.model, variant.overrides | sizes)
            results = self._detect(detector, counts)
        most, each = counts[0], self._cost_of_a_proposal(variant.precision, cost, counts)
        trials = []
        for count, found in results.items():
            overrides = variant.overrides | sizes | ({"proposals": count} if count < most else {})
            estimate = max(cost - each * (most - count), cost * count / most)
            ap = average_precision(self._data.samples, found)
            trials.append(Trial(replace(variant, overrides=overrides), estimate, ap, found))
        return trials

    def _cost_of_a_proposal(
        self, precision: Precision, cost: float, counts: Sequence[int]
    ) -> float:
        """It is the same at any input size, so it is measured once, against the first `cost`."""
        if precision not in self._proposal_costs and len(counts) > 1:
            fewest = {"proposals": counts[-1]}
            with self._opened(self.graph(Variant(precision, fewest))) as detector:
                saved = max(cost - self._meter.cost(detector, self._export.source.model, fewest), 0)
            self._proposal_costs[precision] = saved / (counts[0] - counts[-1])
        return self._proposal_costs.get(precision, 0.0)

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
    def _opened(self, graph: Graph) -> Iterator[Detector]:
        with tempfile.TemporaryDirectory() as folder:
            onnx.save(graph.proto, path := Path(folder, "trial.onnx"))
            with self._meter.open(path) as detector:
                yield detector
