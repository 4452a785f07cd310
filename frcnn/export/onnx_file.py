"""`export_onnx`: convert, trace, check, and only then write."""

import dataclasses
import logging
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, get_args

import onnx
import torch

from frcnn.core.contract import OUTPUTS
from frcnn.core.errors import FrcnnError
from frcnn.core.files import StrPath, check_output, read_text, write_bytes
from frcnn.core.spec import ModelSpec, Precision, Size, Target
from frcnn.evaluation.agreement import measure_agreement
from frcnn.evaluation.gpu_rounding import backend_rounding_as_gpu
from frcnn.export.checks import probe
from frcnn.export.checks.anchors import check_anchors
from frcnn.export.checks.raw_outputs import check_graph, made_up_inputs
from frcnn.export.passes import int8
from frcnn.export.passes.channels_last import stay_channels_last
from frcnn.export.passes.clean_up import set_spec, tidy
from frcnn.export.passes.shapes import measure_shapes
from frcnn.export.passes.trace import trace
from frcnn.export.passes.winograd import use_winograd
from frcnn.media.images import ImageLike
from frcnn.media.inputs import find_images
from frcnn.models.freeze import freeze
from frcnn.runtime.detector import Detector
from frcnn.runtime.graphs.editing import keep_outputs
from frcnn.runtime.model_files import is_engine
from frcnn.sources.from_torchvision import from_torchvision
from frcnn.sources.reference import Reference

Images = StrPath | Iterable[ImageLike]
log = logging.getLogger(__name__)


def export_onnx(
    model: Any,
    path: StrPath,
    class_names: Sequence[str] | None = None,
    *,
    precision: Precision = "fp32",
    target: Target = "gpu",
    image_size: Size | None = None,
    calibration: Images | None = None,
    check: Images | None = None,
) -> ModelSpec:
    """Write a torchvision Faster R-CNN to one ONNX file. `model` itself is left as it is.

    `class_names` leave out the background. `image_size` (height, width) fixes the graph to one
    camera. int8 needs `calibration` images. Nothing is written unless the graph's raw outputs
    match the model's, and its detections too on the `check` images. Images are a file, a folder,
    a text file of paths, or a list of anything that `Detector.predict` takes.
    """
    calibration, check = _images(calibration), _images(check)
    _refuse_bad_options(precision, target, calibration)
    if is_engine(path):
        raise FrcnnError(f"This writes an ONNX file, not {path}: frcnn build makes the engine.")
    check_output(path, [image for image in (*calibration, *check) if isinstance(image, Path)])

    with torch.random.fork_rng([]), torch.no_grad():
        if check:
            check_anchors(model, check)
        graph, spec, unproven = float_graph(
            model, class_names, needs_halves(precision, target), target, image_size
        )
        if target == "cpu" and precision == "fp32":  # Winograd's transforms would overflow int8.
            rewrite_for_cpu(graph, spec)
        backend = backend_rounding_as_gpu(graph, spec)
        reference = Reference(model, spec.class_names)
        check_graph(backend.runner, reference.model, spec, unproven)
        if precision == "int8":
            del backend
            graph = int8.to_int8(graph, spec, calibration)
            spec = dataclasses.replace(spec, precision="int8")
            set_spec(graph, spec)
            backend = backend_rounding_as_gpu(graph, spec)
        if check:
            _check_detections(reference, Detector.from_backend(backend), check)

    if target == "gpu":
        graph.metadata_props.add(key=probe.METADATA_KEY, value=probe.make_probe(backend).to_json())
    keep_outputs(graph, OUTPUTS)
    data = graph.SerializeToString()
    onnx.checker.check_model(data)
    write_bytes(path, data)
    return spec


def float_graph(
    model: Any,
    class_names: Sequence[str] | None,
    half: bool,
    target: Target,
    image_size: Size | None,
) -> tuple[onnx.ModelProto, ModelSpec, list[tuple[int, Size]]]:
    """The unchecked graph, and the shapes that need checking."""
    ours = from_torchvision(model, class_names)
    camera = image_size and (int(image_size[0]), int(image_size[1]))
    ours.spec = dataclasses.replace(ours.spec, target=target, image_size=camera)
    spec = freeze(ours, "fp16" if half else "fp32").spec
    graph, unproven = trace(ours)
    tidy(graph, spec)
    return graph, spec, unproven


def rewrite_for_cpu(graph: onnx.ModelProto, spec: ModelSpec) -> None:
    inputs = made_up_inputs(spec, 1, spec.typical_input_size())
    shapes = measure_shapes(graph, ("Conv", "Add"), inputs)
    use_winograd(graph, shapes)
    stay_channels_last(graph, shapes)


def needs_halves(precision: Precision, target: Target) -> bool:
    """On a GPU, the layers that are not in int8 are in fp16."""
    return precision != "fp32" and target == "gpu"


def _refuse_bad_options(precision: Precision, target: Target, calibration: list[ImageLike]) -> None:
    for name, value, kind in (("precision", precision, Precision), ("target", target, Target)):
        if value not in get_args(kind):
            raise FrcnnError(f"{name} must be one of {', '.join(get_args(kind))}, got {value!r}.")
    if (precision, target) == ("fp16", "cpu"):
        raise FrcnnError("A CPU gains nothing from fp16: with --target cpu, use fp32 or int8.")
    if precision == "int8" and len(calibration) < int8.MIN_IMAGES:
        raise FrcnnError(
            f"int8 needs --calibration with at least {int8.MIN_IMAGES} typical images "
            f"(100 are better), and got {len(calibration)}."
        )
    if precision != "int8" and calibration:
        raise FrcnnError("--calibration is only for --precision int8.")


def _images(given: Images | None) -> list[ImageLike]:
    images: list[ImageLike] = []
    for item in [given] if isinstance(given, str | os.PathLike) else () if given is None else given:
        if not isinstance(item, str | os.PathLike):
            images.append(item)
        elif Path(item).suffix.lower() == ".txt":
            lines = filter(None, map(str.strip, read_text(item).splitlines()))
            images += find_images([Path(item).parent / line for line in lines])
        else:
            images += find_images(item)
    return images


def _check_detections(reference: Reference, detector: Detector, images: list[ImageLike]) -> None:
    agreement = measure_agreement(reference, detector, images, detector.spec.precision)
    if agreement.share is not None and not agreement.holds:
        raise FrcnnError(f"Only {agreement.summary()}, so nothing was written.")
    log.info("%s.", agreement.summary())
