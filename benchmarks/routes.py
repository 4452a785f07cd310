"""The routes that `compare` times on a CPU and on a GPU, and the packages that each needs."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from benchmarks import peers
from frcnn import Detector
from frcnn.core.settings import Overrides
from frcnn.core.spec import Precision
from frcnn.media.images import load_frame
from frcnn.media.inputs import gather_images
from frcnn.runtime.backends.cuda.onnx_runtime import has_cuda_provider
from frcnn.runtime.model_files import read_model

if TYPE_CHECKING:
    from frcnn.sources.source import Source

_EXPORT_NEEDS = ("onnxruntime", "msgspec")
"""Every export is run as a check, and read back."""


@dataclass(frozen=True)
class Route:
    """`export` writes the route's file. `open` then runs in the route's own process.

    A route that `is_exact` runs the model as it is, in fp32, and must give the same detections.
    """

    name: str
    precision: Precision
    open: Callable[[], peers.Detect]
    export: Callable[[], object] | None = None
    needs: tuple[str, ...] = ()
    is_changed: bool = False

    @property
    def is_exact(self) -> bool:
        return self.precision == "fp32" and not self.is_changed

    def missing_packages(self) -> list[str]:
        return [package for package in self.needs if not _is_installed(package)]


@dataclass(frozen=True)
class Workload:
    """A model, the photos to time it on, and a folder for its exports."""

    source: str
    photos: list[Any]
    folder: Path
    calibration: Path | None
    fewer_proposals: Overrides = field(default_factory=dict)
    """What the peer is given, to match the best of frcnn's tuned files."""

    @property
    def sizes(self) -> list[tuple[int, int]]:
        return list(dict.fromkeys(photo.shape[:2] for photo in self.photos))

    @property
    def old_file(self) -> Path:
        return self.folder / "old.onnx"

    def file(self, precision: Precision, target: str) -> Path:
        return self.folder / f"{precision}-{target}.onnx"

    def precisions(self, *floats: Precision) -> list[Precision]:
        return [*floats, "int8"] if self.calibration else [*floats]

    def export_old(self) -> None:
        if not self.old_file.exists():
            peers.export_old(load(self.source).reference.model, self.photos[0], self.old_file)

    def export_unpasted(self, output: Path) -> None:
        peers.export_old(load(self.source).reference.model, self.photos[0], output, pastes=False)

    def quantize_old(self, output: Path, overrides: Overrides) -> None:
        model = load(self.source).with_settings(overrides).reference.model
        peers.export_old(model, self.photos[0], floats := output.with_suffix(".onnx"))
        images = [load_frame(image).pixels for image in gather_images(self.calibration)]
        peers.quantize_with_nncf(floats, images, output)

    def export(self, precision: Precision, target: Any) -> None:
        from frcnn.export import export_onnx

        path, images = self.file(precision, target), self.calibration
        if not path.exists():
            options = {"calibration": images} if precision == "int8" else {}
            export_onnx(load(self.source), path, precision=precision, target=target, **options)


def cpu_routes(work: Workload) -> list[Route]:
    on_onnxruntime = partial(peers.onnxruntime, work.old_file, "cpu")
    on_openvino = partial(peers.openvino, work.old_file, work.sizes)
    routes = [
        Route("torchvision", "fp32", partial(_torchvision, work.source, "cpu")),
        Route(
            "old export, ONNX Runtime", "fp32", on_onnxruntime, work.export_old, ("onnxruntime",)
        ),
        Route("old export, OpenVINO", "fp32", on_openvino, work.export_old, ("openvino",)),
    ]
    if load(work.source).model.spec.masks:
        small = work.folder / "small-masks.onnx"
        opener = partial(peers.pasting_on_the_host, partial(peers.openvino, small, work.sizes))
        name, export = (
            "old export, OpenVINO, pasted in PyTorch",
            partial(work.export_unpasted, small),
        )
        routes.append(Route(name, "fp32", opener, export, ("openvino",)))
    helped = {"old export, NNCF": {}}
    if fewer := work.fewer_proposals:
        helped[f"old export, NNCF, {fewer['proposals']} proposals"] = fewer
    for number, (name, overrides) in enumerate(helped.items() if work.calibration else ()):
        path = work.folder / f"nncf-{number}.xml"
        opener, export = (
            partial(peers.openvino, path, work.sizes),
            partial(work.quantize_old, path, overrides),
        )
        routes.append(Route(name, "int8", opener, export, ("openvino", "nncf")))
    for precision in work.precisions("fp32"):
        routes.append(_ours(work, "ONNX Runtime", precision, "cpu", "cpu:onnxruntime"))
        routes.append(_ours(work, "OpenVINO", precision, "cpu", "cpu:openvino", "openvino"))
    return routes


def gpu_routes(work: Workload) -> list[Route]:
    """The quickest to start come first, so that a short run still gives a table."""
    routes = []
    for precision in ("fp32", "fp16"):
        theirs = partial(_torchvision, work.source, "cuda", half=precision == "fp16")
        routes.append(Route("torchvision", precision, theirs))
        routes.append(
            Route("frcnn, PyTorch", precision, partial(_in_torch, work.source, precision))
        )
    for precision in ("fp32", "fp16"):
        half = precision == "fp16"
        on_onnxruntime = partial(peers.onnxruntime, work.old_file, "cuda", half=half)
        on_tensorrt = partial(peers.tensorrt, work.old_file, work.sizes, half=half)
        for name, opener, needs in (
            ("ONNX Runtime", on_onnxruntime, ("onnxruntime-gpu",)),
            ("TensorRT", on_tensorrt, ("tensorrt", "polygraphy", "onnxruntime")),
        ):
            routes.append(Route(f"old export, {name}", precision, opener, work.export_old, needs))
        routes.append(_ours(work, "ONNX Runtime", precision, "gpu", "cuda", "onnxruntime-gpu"))
    for precision in work.precisions("fp32", "fp16"):
        opener = partial(_as_engine, work.file(precision, "gpu"))
        export = partial(work.export, precision, "gpu")
        routes.append(
            Route("frcnn, TensorRT", precision, opener, export, ("tensorrt", *_EXPORT_NEEDS))
        )
    compiled = partial(_torchvision, work.source, "cuda", half=True, compiled=True)
    return [*routes, Route("torchvision, compiled backbone", "fp16", compiled, needs=("triton",))]


def route_for_file(path: Path) -> Route:
    precision = read_model(path).spec.precision
    opener = partial(_from_file, path, "auto")
    return Route(f"frcnn {path.stem.replace('-', ' ')}", precision, opener, is_changed=True)


def load(source: str) -> "Source":
    from frcnn.sources.load import load_source

    return load_source(source)


def _ours(
    work: Workload, name: str, precision: Precision, target: str, device: str, *needs: str
) -> Route:
    opener = partial(_from_file, work.file(precision, target), device)
    export = partial(work.export, precision, target)
    return Route(f"frcnn, {name}", precision, opener, export, (*_EXPORT_NEEDS, *needs))


def _is_installed(package: str) -> bool:
    if package == "onnxruntime-gpu":
        return has_cuda_provider()
    modules = ("tensorrt", "tensorrt_rtx") if package == "tensorrt" else (package,)
    return any(map(importlib.util.find_spec, modules))


def _torchvision(source: str, device: str, **settings: bool) -> peers.Detect:
    return peers.torchvision(load(source).reference.model, device, **settings)


def _from_file(path: Path, device: str) -> peers.Detect:
    return _giving_arrays(Detector(path, device))


def _as_engine(path: Path) -> peers.Detect:
    from frcnn.export import build_engine

    build_engine(path, engine := path.with_suffix(".engine"))
    return _from_file(engine, "cuda")


def _in_torch(source: str, precision: Precision) -> peers.Detect:
    from frcnn.sources.torch_detector import torch_detector

    return _giving_arrays(torch_detector(load(source).model, device="cuda", precision=precision))


def _giving_arrays(detector: Detector) -> peers.Detect:
    def detect(pixels: Any) -> Any:
        found = detector.predict(pixels)
        masks = [] if found.masks is None else [list(found.masks)]
        return found.boxes, found.scores, found.labels, *masks

    return detect
