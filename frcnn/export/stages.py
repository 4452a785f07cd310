"""An export, as a list of stages. Each takes a value and returns a new one, or raises.

`to_onnx` gives the first `Graph`. `EXPORT` then has what `frcnn export` does to it, and `ESTIMATE`
what is enough to time a variant and measure its AP.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from frcnn.core.contract import output_types
from frcnn.core.errors import FrcnnError
from frcnn.core.records import dump_record
from frcnn.core.settings import SETTINGS_KEY
from frcnn.core.spec import Precision, Size, Target
from frcnn.evaluation.agreement import bounds_report, measure_agreement
from frcnn.export.checks.probe import PROBE_KEY, make_probe
from frcnn.export.checks.raw_outputs import check_raw_outputs, made_up_inputs
from frcnn.export.graph import Graph
from frcnn.export.passes import int8
from frcnn.export.passes.calibration import calibrate
from frcnn.export.passes.channels_last import stay_channels_last
from frcnn.export.passes.clean_up import clean_up
from frcnn.export.passes.lowering import lower
from frcnn.export.passes.shapes import measure_shapes, with_usual_rows
from frcnn.export.passes.standalone import make_standalone
from frcnn.export.passes.trace import trace
from frcnn.export.passes.winograd import use_winograd
from frcnn.media.images import ImageLike
from frcnn.models.freeze import freeze
from frcnn.runtime.detector import Detector
from frcnn.runtime.graphs.editing import keep_outputs, set_metadata
from frcnn.sources.source import Source

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Export:
    """What to export, and how. `export_onnx` explains the options."""

    source: Source
    precision: Precision = "fp32"
    target: Target = "gpu"
    image_size: Size | None = None
    standalone: bool = False
    nms_bounds: int = 1
    calibration: Sequence[ImageLike] = ()
    check: Sequence[ImageLike] = ()

    @property
    def floats(self) -> Precision:
        """The precision of the layers that are not in int8."""
        return "fp16" if self.precision != "fp32" and self.target == "gpu" else "fp32"


GraphStage = Callable[[Graph, Export], Graph]


@torch.no_grad()
def to_onnx(export: Export) -> Graph:
    """The graph in floats. It still has the raw outputs that the checks read."""
    frozen = freeze(export.source.model, export.floats)
    frozen.spec = replace(
        frozen.spec,
        target=export.target,
        image_size=export.image_size,
        nms_bounds=export.nms_bounds,
    )
    return clean_up(trace(lower(frozen)))


def rewrite_for_cpu(graph: Graph, export: Export) -> Graph:
    if (export.target, export.precision) != ("cpu", "fp32"):  # Winograd would overflow int8.
        return graph
    inputs = made_up_inputs(graph.spec, 1, graph.spec.typical_input_size())
    shapes, result = measure_shapes(graph.proto, ("Conv", "Add"), inputs), graph.copy()
    rows = max(graph.spec.detections.top_n // 2, 1)
    use_winograd(result.proto, with_usual_rows(graph.proto, shapes, rows))
    stay_channels_last(result.proto, shapes)
    return result


def check_floats(graph: Graph, export: Export) -> Graph:
    check_raw_outputs(graph, export.source.reference)
    return graph


def quantize_safe_layers(graph: Graph, export: Export) -> Graph:
    return int8.to_int8(graph, export.calibration) if export.precision == "int8" else graph


def quantize_all_layers(graph: Graph, export: Export) -> Graph:
    if export.precision != "int8":
        return graph
    return int8.quantized(graph, calibrate(graph, export.calibration))


def add_outer_stages(graph: Graph, export: Export) -> Graph:
    return make_standalone(graph) if export.standalone else graph


def check_detections(graph: Graph, export: Export) -> Graph:
    if export.check:
        reference, detector = export.source.reference, Detector.from_backend(graph.backend)
        agreement = measure_agreement(reference, detector, export.check, export.precision)
        if report := bounds_report(detector, agreement.images):
            log.info("%s", report)
        if agreement.share is None:
            raise FrcnnError(
                f"{agreement.summary()}, so nothing was written: check on other images."
            )
        if not agreement.holds:
            raise FrcnnError(f"Only {agreement.summary()}, so nothing was written.")
        log.info(
            "%s%s.",
            agreement.summary(),
            ", against the rebuilt model" * bool(export.source.caution),
        )
    return graph


def add_probe(graph: Graph, export: Export) -> Graph:
    if export.target != "gpu":
        return graph
    result = graph.copy()
    set_metadata(result.proto, {PROBE_KEY: make_probe(graph.backend).to_json()})
    return result


def add_settings(graph: Graph, export: Export) -> Graph:
    """So that `frcnn verify` can try others."""
    result = graph.copy()
    set_metadata(result.proto, {SETTINGS_KEY: dump_record(export.source.model.design.settings)})
    return result


def drop_raw_outputs(graph: Graph, export: Export) -> Graph:
    result = graph.copy()
    keep_outputs(result.proto, output_types(graph.spec))
    return result


EXPORT: tuple[GraphStage, ...] = (
    rewrite_for_cpu,
    check_floats,
    quantize_safe_layers,
    add_outer_stages,
    check_detections,
    add_probe,
    add_settings,
    drop_raw_outputs,
)
ESTIMATE: tuple[GraphStage, ...] = (rewrite_for_cpu, quantize_all_layers, drop_raw_outputs)


@torch.no_grad()
def run_stages(stages: Sequence[GraphStage], graph: Graph, export: Export) -> Graph:
    for stage in stages:
        graph = stage(graph, export)
    return graph
