"""`export_onnx`: checks the options, runs the stages, and only then writes."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

import onnx
import torch
from torch import nn

from frcnn.core.errors import FrcnnError
from frcnn.core.files import StrPath
from frcnn.core.outputs import claim, write_all
from frcnn.core.spec import ModelSpec, Precision, Size, Target
from frcnn.export.checks.rivals import check_against_rivals
from frcnn.export.passes import int8
from frcnn.export.stages import EXPORT, Export, run_stages, to_onnx
from frcnn.media.inputs import Images, gather_images
from frcnn.runtime.model_files import names_beside, onnx_output
from frcnn.sources.source import Source, from_torchvision

log = logging.getLogger(__name__)


def export_onnx(
    model: nn.Module | Source,
    path: StrPath,
    class_names: Sequence[str] | None = None,
    *,
    precision: Precision = "fp32",
    target: Target = "gpu",
    image_size: Size | None = None,
    boxes_only: bool = False,
    standalone: bool = False,
    nms_bounds: int = 1,
    calibration: Images | None = None,
    check: Images | None = None,
    force: bool = False,
) -> ModelSpec:
    """Write a torchvision detector to one ONNX file. `model` itself is left as it is.

    `class_names` leave out the background. `image_size` (height, width) fixes the graph to one
    camera. A `standalone` graph takes the picture itself, and has its class names beside it.
    `nms_bounds` multiplies the work that NMS may do on a GPU. int8 needs `calibration` images.
    `boxes_only` leaves out any mask or keypoint head.

    Nothing is written unless the graph's raw outputs match the model's, and its detections too on
    the `check` images. Images are a file, a folder, a text file of paths, or a list of anything
    that `Detector.predict` takes. `force` lets it replace a file that is not an earlier export.
    """
    output = onnx_output(path, force)
    with torch.random.fork_rng([]):
        export = Export(
            source=model
            if isinstance(model, Source)
            else from_torchvision(model, class_names, boxes_only=boxes_only),
            precision=precision,
            target=target,
            image_size=image_size and (int(image_size[0]), int(image_size[1])),
            standalone=bool(standalone),
            nms_bounds=nms_bounds,
            calibration=gather_images(calibration),
            check=gather_images(check),
        )
        _refuse_bad_options(export)
        files = [x for x in (*export.calibration, *export.check) if isinstance(x, Path)]
        classes = export.source.model.spec.class_names
        names = names_beside(path, classes, force) if standalone else {}
        with claim(output, *names, inputs=files):
            if export.check:
                check_against_rivals(export.source, export.check)
            graph = run_stages(EXPORT, to_onnx(export), export)
            data = graph.proto.SerializeToString()
            onnx.checker.check_model(data)
            with output.writing() as scratch:
                scratch.write_bytes(data)
                write_all(names)  # First, while an earlier model still vouches for its list.
    if export.source.caution:
        log.info("%s", export.source.caution)
    return graph.spec


def _refuse_bad_options(export: Export) -> None:
    precision, target, calibration = export.precision, export.target, export.calibration
    for name, value, kind in (("precision", precision, Precision), ("target", target, Target)):
        if value not in get_args(kind):
            raise FrcnnError(f"{name} must be one of {', '.join(get_args(kind))}, got {value!r}.")
    if (precision, target) == ("fp16", "cpu"):
        raise FrcnnError("A CPU gains nothing from fp16: with --target cpu, use fp32 or int8.")
    if export.nms_bounds != 1 and target == "cpu":
        raise FrcnnError("With --target cpu, NMS has no bounds to raise: leave out --nms-bounds.")
    if precision == "int8" and len(calibration) < int8.MIN_IMAGES:
        raise FrcnnError(
            f"int8 needs --calibration with at least {int8.MIN_IMAGES} typical images "
            f"(100 are better), and got {len(calibration)}."
        )
    if precision != "int8" and calibration:
        raise FrcnnError("--calibration is only for --precision int8.")
