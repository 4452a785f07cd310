"""Times frcnn and each installed peer on one model and the same photos.

    python -m benchmarks.compare SOURCE IMAGES --name NAME

Every route has a process of its own, so that its memory is its own. They take turns in short
rounds, so that a change in the machine's speed falls on all alike.
"""

import dataclasses
import functools
import importlib.util
import json
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

from benchmarks import peers
from frcnn import Detections, Detector
from frcnn.cli import options
from frcnn.evaluation.agreement import RULES, Agreement
from frcnn.evaluation.latency import peak_host_memory, percentiles, time_calls, warm_up
from frcnn.runtime.errors import first_line
from frcnn.runtime.files import write_bytes
from frcnn.runtime.images import load_frame
from frcnn.runtime.inputs import find_images
from frcnn.runtime.machine import describe_machine

RESULTS = Path(__file__).with_name("results")
_detect: Any = None


@dataclasses.dataclass(frozen=True)
class Route:
    name: str
    precision: Any
    open: Callable[[], peers.Detect]


@click.command(help=__doc__)
@click.argument("source")
@click.argument("images", type=options.PATH, nargs=-1, required=True)
@click.option("--name", required=True, help="The model's name in the results.")
@click.option("--size", type=options.SIZE, help="Use only the images of this size.")
@click.option("--count", default=6, show_default=True, help="How many images.")
@click.option("--rounds", default=3, show_default=True)
@click.option("--calibration", type=options.PATH, help="Images for an int8 export, to time it too.")
@click.option("--also", type=options.PATH, multiple=True, help="Another export, such as tune's.")
@click.option("--results", type=options.PATH, default=RESULTS, help="The folder to write to.")
def main(
    source: str,
    images: tuple[Path, ...],
    name: str,
    size: tuple[int, int] | None,
    count: int,
    rounds: int,
    calibration: Path | None,
    also: tuple[Path, ...],
    results: Path,
) -> None:
    from frcnn.models.reference import Reference

    frames = (load_frame(file) for file in find_images(images))
    photos = [frame.pixels for frame in frames if size in (None, frame.size)][:count]
    machine, model = describe_machine(), _load(source)
    reference = Reference(model)
    expected = [reference.predict(photo) for photo in photos]
    with tempfile.TemporaryDirectory() as folder:
        make = _gpu_routes if machine.gpus else _cpu_routes
        routes = make(source, model, photos, Path(folder), calibration)
        routes += [_exported(f"frcnn {path.stem}", path, "auto") for path in also]
        rows = _race(routes, photos, expected, rounds)

    device = machine.gpus[0] if machine.gpus else machine.processor
    path = results / (re.sub(r"\W+", "-", device.lower()).strip("-") + ".json")
    content = json.loads(path.read_text()) if path.exists() else {"models": {}}
    content |= {"device": device, "machine": dataclasses.asdict(machine)}
    shapes = sorted({f"{photo.shape[1]}x{photo.shape[0]}" for photo in photos})
    content["models"][name] = {"images": len(photos), "image_sizes": shapes, "routes": rows}
    write_bytes(path, (json.dumps(content, indent=1, sort_keys=True) + "\n").encode())
    for row in rows:
        click.echo(json.dumps(row))


def _cpu_routes(
    source: str, model: Any, photos: list[Any], folder: Path, calibration: Path | None
) -> list[Route]:
    from frcnn.export import export_onnx

    peers.export_old(model, photos[0], old := folder / "old.onnx")
    routes = [
        Route("torchvision", "fp32", functools.partial(_torchvision, source, "cpu")),
        Route("old export, ONNX Runtime", "fp32", functools.partial(peers.onnxruntime, old, "cpu")),
    ]
    engines = {"ONNX Runtime": "cpu:onnxruntime"}
    if importlib.util.find_spec("openvino"):
        engines["OpenVINO"] = "cpu:openvino"
        sizes = {photo.shape[:2] for photo in photos}
        fixed = sizes.pop() if len(sizes) == 1 else None
        routes.append(
            Route("old export, OpenVINO", "fp32", functools.partial(peers.openvino, old, fixed))
        )
    export_onnx(model, portable := folder / "gpu.onnx")
    routes.append(_exported("frcnn, GPU graph on ONNX Runtime", portable, "cpu"))
    for precision, images in {"fp32": None, "int8": calibration}.items():
        if precision == "fp32" or images:
            path = folder / f"{precision}.onnx"
            export_onnx(model, path, precision=precision, target="cpu", calibration=images)
            routes += [
                _exported(f"frcnn, {name}", path, device) for name, device in engines.items()
            ]
    return routes


def _gpu_routes(
    source: str, model: Any, photos: list[Any], folder: Path, calibration: Path | None
) -> list[Route]:
    from frcnn.export import export_onnx
    from frcnn.runtime.backends.onnx_runtime import has_cuda_provider

    size, partial = photos[0].shape[:2], functools.partial
    has_trt = any(map(importlib.util.find_spec, ("tensorrt", "tensorrt_rtx")))
    if has_trt or has_cuda_provider():
        peers.export_old(model, photos[0], folder / "old.onnx")
    compiled = partial(_torchvision, source, "cuda", half=True, compiled=True)
    routes = [Route("torchvision, compiled backbone", "fp16", compiled)]
    for precision in ("fp32", "fp16", *["int8"] * bool(calibration)):
        half, old, path = precision == "fp16", folder / "old.onnx", folder / f"{precision}.onnx"
        opens: dict[str, Any] = {}
        if precision != "int8":
            opens["torchvision"] = partial(_torchvision, source, "cuda", half=half)
            opens["frcnn, PyTorch"] = partial(_ours_in_torch, source, precision)
            if has_cuda_provider():
                opens["old export, ONNX Runtime"] = partial(
                    peers.onnxruntime, old, "cuda", half=half
                )
                opens["frcnn, ONNX Runtime"] = partial(_ours, path, "cuda")
            if has_trt:
                opens["old export, TensorRT"] = partial(peers.tensorrt, old, size, half=half)
        if has_trt:
            opens["frcnn, TensorRT"] = partial(_ours_as_engine, path)
        if has_trt or has_cuda_provider():
            images = calibration if precision == "int8" else None
            export_onnx(model, path, precision=precision, calibration=images)
        routes += [Route(name, precision, function) for name, function in opens.items()]
    return routes


def _race(routes: list[Route], photos: list[Any], expected: list[Any], rounds: int) -> list[Any]:
    rows, running = [], []
    with ExitStack() as stack:
        for route in routes:
            pool = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            rows.append(row := {"route": route.name, "precision": route.precision})
            try:
                found = pool.submit(_start, route, photos).result()
            except Exception as error:  # A peer that fails is a result too.
                row["error"] = first_line(error)
                continue
            agreement = Agreement(RULES[route.precision])
            for wanted, arrays in zip(expected, found, strict=True):
                agreement.add(None, wanted, Detections(*arrays, wanted.image_size, ()))
            row["matched"] = agreement.share and round(agreement.share, 4)
            running.append((pool, row, []))
        for _ in range(rounds):
            for pool, _, times in running:
                time.sleep(0.2)  # The last route's threads spin for a while.
                times += pool.submit(_round, photos).result()
        for pool, row, times in running:
            row["latency_ms"] = {name: round(ms, 2) for name, ms in percentiles(times).items()}
            row |= {
                "runs": len(times),
                "host_mb": round(pool.submit(peak_host_memory).result() / 1e6),
            }
    return rows


def _start(route: Route, photos: list[Any]) -> list[Any]:
    global _detect
    _detect = route.open()
    warm_up(_detect, photos)
    return [_detect(photo) for photo in photos]


def _round(photos: list[Any]) -> list[float]:
    return time_calls(_detect, photos, 1)


def _load(source: str) -> Any:
    from frcnn.models.sources import load_source

    return load_source(source).model


def _torchvision(source: str, device: str, **settings: bool) -> peers.Detect:
    return peers.torchvision(_load(source), device, **settings)


def _exported(name: str, path: Path, device: str) -> Route:
    from frcnn.runtime.model_files import read_model

    return Route(name, read_model(path).spec.precision, functools.partial(_ours, path, device))


def _ours(path: Path, device: str) -> peers.Detect:
    return _arrays(Detector(path, device))


def _ours_as_engine(path: Path) -> peers.Detect:
    from frcnn.export import build_engine

    build_engine(path, engine := path.with_suffix(".engine"))
    return _ours(engine, "cuda")


def _ours_in_torch(source: str, precision: Any) -> peers.Detect:
    from frcnn.models.backend import torch_detector

    return _arrays(torch_detector(_load(source), device="cuda", precision=precision))


def _arrays(detector: Detector) -> peers.Detect:
    def detect(pixels: Any) -> Any:
        found = detector.predict(pixels)
        return found.boxes, found.scores, found.labels

    return detect


if __name__ == "__main__":
    main()
