"""`export_onnx`: convert, trace, check, and only then write."""

import dataclasses
import logging
import os
from collections.abc import Iterable, Sequence
from typing import Any, get_args

import onnx
import torch

from frcnn.evaluation.agreement import measure_agreement
from frcnn.export import probe
from frcnn.export.self_check import Mismatch, check_raw_outputs
from frcnn.export.tidy import keep_outputs, tidy
from frcnn.export.trace import NEEDS_FIXED_SIZE, trace
from frcnn.models import from_torchvision
from frcnn.models.freeze import freeze
from frcnn.models.reference import Reference
from frcnn.runtime.backends.host import HostBackend, Runner
from frcnn.runtime.backends.onnx_runtime import cpu_runner
from frcnn.runtime.contract import OUTPUTS
from frcnn.runtime.detector import Detector
from frcnn.runtime.errors import FrcnnError
from frcnn.runtime.files import StrPath, check_output, write_bytes
from frcnn.runtime.half import widen
from frcnn.runtime.images import ImageLike
from frcnn.runtime.inputs import find_images
from frcnn.runtime.model_files import is_engine
from frcnn.runtime.spec import ModelSpec, Precision, Size, Target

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
    camera. Nothing is written unless the graph's raw outputs match the model's, and its
    detections too on the `check` images (a file, a folder, or a list of images).
    """
    for name, value, kind in (("precision", precision, Precision), ("target", target, Target)):
        if value not in get_args(kind):
            raise FrcnnError(f"{name} must be one of {', '.join(get_args(kind))}, got {value!r}.")
    if is_engine(path):
        raise FrcnnError(f"This writes an ONNX file, not {path}: frcnn build makes the engine.")
    check_images = _images(check)
    check_output(path, [image for image in check_images if isinstance(image, os.PathLike)])

    with torch.random.fork_rng([]), torch.no_grad():
        ours = from_torchvision(model, class_names)
        camera = image_size and (int(image_size[0]), int(image_size[1]))
        ours.spec = dataclasses.replace(ours.spec, target=target, image_size=camera)
        spec = freeze(ours, precision).spec
        traced = trace(ours)
        del ours
        graph = traced.model
        tidy(graph, spec)

        data = graph.SerializeToString()
        run = cpu_runner(widen(data, rounded=True) if precision == "fp16" else data)
        del data
        reference = Reference(model, spec.class_names)
        _check_sizes(run, reference, spec, traced.doubtful)
        backend = HostBackend(spec, "export", run)
        if check_images:
            _check_detections(reference, Detector.from_backend(backend), check_images)

    graph.metadata_props.add(key=probe.METADATA_KEY, value=probe.make_probe(backend).to_json())
    keep_outputs(graph, OUTPUTS)
    data = graph.SerializeToString()
    onnx.checker.check_model(data)
    write_bytes(path, data)
    return spec


def _images(given: Images | None) -> list[ImageLike]:
    if given is None:
        return []
    items = [given] if isinstance(given, str | os.PathLike) else list(given)
    return [
        image
        for item in items
        for image in (find_images(item) if isinstance(item, str | os.PathLike) else [item])
    ]


def _check_sizes(
    run: Runner, reference: Reference, spec: ModelSpec, doubtful: list[tuple[int, Size]]
) -> None:
    usual = spec.typical_input_size()
    try:
        check_raw_outputs(run, reference.model, spec, 1, usual)
    except Mismatch as error:
        advice = " Try --precision fp32." if spec.precision != "fp32" else ""
        raise FrcnnError(f"{error}, so nothing was written.{advice}") from error
    # The narrowest upright size: cheap, and as far as can be from the one that was traced.
    narrow = min(spec.input_sizes(), key=lambda size: (size[1] < 64, size[1], -size[0]))
    for batch, size in dict.fromkeys([(2, narrow), *doubtful]):
        try:
            check_raw_outputs(run, reference.model, spec, batch, size)
        except RuntimeError:
            continue  # torchvision fails at this size too, so there is no answer to differ from.
        except FrcnnError as error:
            advice = "" if spec.image_size else f": {NEEDS_FIXED_SIZE}"
            raise FrcnnError(
                f"The export does not hold for every input shape, so nothing was written{advice}. "
                f"({str(error).rstrip('.')}.)"
            ) from error


def _check_detections(reference: Reference, detector: Detector, images: list[ImageLike]) -> None:
    agreement = measure_agreement(reference, detector, images, detector.spec.precision)
    if agreement.share is not None and not agreement.holds:
        raise FrcnnError(f"Only {agreement.summary()}, so nothing was written.")
    log.info("%s.", agreement.summary())
