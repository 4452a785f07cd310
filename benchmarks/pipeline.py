"""Measures all that surrounds the network: streaming, memory, Triton, Ray and a training step.

python -m benchmarks.pipeline --help
"""

import contextlib
import copy
import dataclasses
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import click
import numpy as np
import onnx
from PIL import Image

from frcnn import Detector
from frcnn.cli import options
from frcnn.evaluation.latency import percentiles, time_calls, warm_up
from frcnn.export.graph import Graph
from frcnn.export.passes.standalone import make_standalone
from frcnn.media.images import load_frame
from frcnn.media.inputs import find_images
from frcnn.runtime.model_files import read_onnx

model_and_images = options.stack(
    click.argument("model"), click.argument("images", type=options.PATH)
)


@click.group()
def main() -> None:
    pass


def report(**figures: Any) -> None:
    click.echo(json.dumps(figures, default=float))


def cycled(folder: Path, count: int) -> list[Path]:
    files = find_images(folder)
    return [files[i % len(files)].absolute() for i in range(count)]


def rate(results: Any) -> float:
    start = time.perf_counter()
    return sum(1 for _ in results) / (time.perf_counter() - start)


def resident_mb(pid: object = "self") -> int:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") >> 20


@main.command()
@model_and_images
@click.option("--megapixels", default=170, show_default=True)
def large(model: str, images: Path, megapixels: int) -> None:
    """`frcnn predict --tile` on one JPEG: a mosaic of the images, with tiles of their size."""
    parts = [load_frame(file).to_pil() for file in find_images(images)[:50]]
    (width, height), side = parts[0].size, round(1000 * megapixels**0.5)
    places = itertools.product(range(0, side, width), range(0, side, height))
    with tempfile.TemporaryDirectory() as folder:
        with Image.new("RGB", (side, side)) as mosaic:
            for part, place in zip(itertools.cycle(parts), places):
                mosaic.paste(part, place)
            mosaic.save(file := f"{folder}/large.jpg", quality=90)
        # The child reports its own peak: the system's count for it starts at this process's.
        words = ["predict", model, file, "--tile", f"{height}x{width}", "-o", f"{folder}/out.jsonl"]
        program = (
            "from frcnn.cli import main; from frcnn.evaluation.latency import peak_host_memory; "
            "main(standalone_mode=False); print(peak_host_memory())"
        )
        start = time.perf_counter()
        peak = subprocess.check_output([sys.executable, "-c", program, *words])
        report(seconds=time.perf_counter() - start, peak_mb=int(peak) / 1e6)


@main.command()
@model_and_images
@click.option("--count", default=40, show_default=True)
def stream(model: str, images: Path, count: int) -> None:
    """`stream` on files, against the network alone on prepared images, in alternating rounds."""
    files = cycled(images, count)
    with Detector(model) as detector:
        backend = detector.backend
        prepared = [backend.prepare(load_frame(file)) for file in files]
        detector.predict_batch(files)
        rounds = [
            (rate(backend.run([x], None, None) for x in prepared), rate(detector.stream(files)))
            for _ in range(5)
        ]
    alone, streamed = np.median(rounds, 0)
    report(
        alone_per_s=alone, stream_per_s=streamed, share=statistics.median(b / a for a, b in rounds)
    )


@main.command()
@model_and_images
@click.option("--seconds", default=4.0, show_default=True, help="For each size and backend.")
def standalone(model: str, images: Path, seconds: float) -> None:
    """A --target cpu file against its standalone form, taking turns on each photo."""
    file = read_onnx(model)
    wrapped = make_standalone(Graph(onnx.load_from_string(file.data), file.spec))
    data = wrapped.proto.SerializeToString()
    files = (file, dataclasses.replace(file, data=data, spec=wrapped.spec))
    pictures = [load_frame(path).to_pil() for path in find_images(images)[:3]]
    for device in ("cpu:onnxruntime", "cpu:openvino"):
        detectors = [Detector(each, device) for each in files]
        for size in ((640, 480), (1920, 1080), (3840, 2160)):
            photos = [np.array(picture.resize(size)) for picture in pictures]
            for detector in detectors:
                warm_up(detector.predict, photos)
            pairs, deadline = [], time.perf_counter() + seconds
            while time.perf_counter() < deadline:
                for photo in photos:
                    pairs.append([time_calls(x.predict, [photo], 0, 1)[0] for x in detectors])
            ours, alone = np.median(pairs, 0).round(1)
            ratio = round(statistics.median(b / a for a, b in pairs), 3)
            report(device=device, size=size, runtime_ms=ours, standalone_ms=alone, ratio=ratio)


@main.command()
@click.argument("model")
@click.option("--device", default="auto")
def memory(model: str, device: str) -> None:
    """Resident MB at each fifth of 500 sizes, 500 twelve-megapixel photos and 10,000 frames."""
    from PIL import Image

    from frcnn.datasets.scenes import made_up_image

    pixels = made_up_image(0, (3000, 4000), 3)
    sizes = np.random.default_rng(0).integers(100, 2000, (500, 2))
    with Detector(model, device) as detector, tempfile.TemporaryDirectory() as folder:
        Image.fromarray(pixels).save(photo := Path(folder, "photo.jpg"))
        frame = made_up_image(0, (480, 640), 3)
        jobs = {
            "sizes": [pixels[:height, :width] for height, width in sizes],
            "photos": [photo] * 500,
            "frames": [frame] * 10_000,
        }
        for name, images in jobs.items():
            results = enumerate(detector.stream(iter(images)), 1)
            report(job=name, mb=[resident_mb() for i, _ in results if i % (len(images) // 5) == 0])


@main.command()
@model_and_images
def triton(model: str, images: Path) -> None:
    """200 requests from 8 clients, one in 20 broken. Run it in the environment of test-triton."""
    from frcnn.export.triton import write_repository
    from tests.serving.triton import ask, grpc, serve

    requests = [
        b"broken" if i % 20 == 19 else f.read_bytes() for i, f in enumerate(cycled(images, 200))
    ]
    with tempfile.TemporaryDirectory() as folder, Detector(model) as detector:
        write_repository(model, repository := Path(folder, "repository"))
        with serve(repository, Path(folder)) as (address, _), ThreadPoolExecutor(8) as pool:
            client = grpc.InferenceServerClient(address)

            def timed(image: bytes) -> float:
                start = time.perf_counter()
                with contextlib.suppress(grpc.InferenceServerException):
                    ask(client, image)
                return 1000 * (time.perf_counter() - start)

            list(pool.map(timed, requests[:16]))
            detector.predict(requests[0])
            start = time.perf_counter()
            times = list(pool.map(timed, requests))
            served = len(times) / (time.perf_counter() - start)
        streamed = rate(detector.stream(requests, return_errors=True))
    report(
        triton_per_s=served, stream_per_s=streamed, share=served / streamed, **percentiles(times)
    )


@main.command()
@model_and_images
@click.option("--count", default=2000, show_default=True)
def ray(model: str, images: Path, count: int) -> None:
    """The command without Ray, and on two local nodes with one worker killed midway."""
    from frcnn.jobs.cluster import LOOPBACK
    from tests.serving.test_ray import assert_same_records, two_nodes, workers_of

    with tempfile.TemporaryDirectory() as folder:
        for i, file in enumerate(cycled(images, count)):
            Path(folder, f"{i:06}{file.suffix}").symlink_to(file)
        command = [sys.executable, "-m", "frcnn", "predict", model, folder]

        def lines(process: Any) -> Iterator[tuple[float, Any]]:
            start = time.perf_counter()
            return ((time.perf_counter() - start, json.loads(line)) for line in process.stdout)

        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            alone = list(lines(process))
        with two_nodes() as (nodes, address):
            environment = os.environ | LOOPBACK | {"RAY_ADDRESS": address}
            spread, driver = [], []
            with subprocess.Popen(
                [*command, "--ray"], stdout=subprocess.PIPE, env=environment
            ) as process:
                for i, line in enumerate(lines(process)):
                    spread.append(line)
                    if i % (count // 5) == 0:
                        driver.append(resident_mb(process.pid))
                    if i == count // 2:
                        os.kill(workers_of(nodes)[0], 9)
    assert_same_records(*([record for _, record in run] for run in (spread, alone)))
    report(
        alone_per_s=count / alone[-1][0],
        ray_per_s=count / spread[-1][0],
        first_result_s=[alone[0][0], spread[0][0]],
        driver_mb=driver,
    )


@main.command()
@click.option("--images", default=20_000, show_default=True)
@click.option("--classes", default=1200, show_default=True)
def accuracy(images: int, classes: int) -> None:
    """What `eval` does with its detections: 5 labelled boxes an image, and 100 found."""
    from frcnn import Detections
    from frcnn.datasets import Dataset, Sample
    from frcnn.evaluation.accuracy import measure_accuracy
    from frcnn.evaluation.class_order import order_that_fits
    from frcnn.evaluation.latency import peak_host_memory
    from tests.helpers import random_boxes

    rng, names, samples, results = np.random.default_rng(0), tuple(map(str, range(classes))), [], []
    for _ in range(images):
        boxes, labels = random_boxes(rng, 100), rng.integers(1, classes + 1, 100)
        areas, scores = np.ones(5, np.float32), np.sort(rng.random(100, np.float32))[::-1]
        samples.append(Sample(Path(), (300, 300), boxes[:5], labels[:5], np.zeros(5, bool), areas))
        results.append(Detections(boxes, scores, labels, (300, 300), names))
    data, start = Dataset(tuple(samples), names), time.perf_counter()
    measure_accuracy(data, results)
    order_that_fits(data, results)
    report(seconds=time.perf_counter() - start, peak_mb=peak_host_memory() / 1e6)


@main.command()
def masks() -> None:
    """The memory that 100 masks on a 4K frame take, with boxes of up to the whole frame."""
    import tracemalloc

    from frcnn import Detections
    from frcnn.core.masks import Masks
    from frcnn.jobs.running import _describe

    rng, size = np.random.default_rng(0), (2160, 3840)
    boxes = np.sort(rng.random((100, 2, 2)) * size[::-1], 1).reshape(-1, 4).astype(np.float32)
    boxes[0] = 0, 0, *size[::-1]
    radii = np.hypot(*np.mgrid[-1:1:28j, -1:1:28j])
    maps = (1.3 - radii + rng.normal(0, 0.05, (100, 28, 28))).astype(np.float32)
    ones = np.ones(100, np.float32)
    tracemalloc.start()
    own = Masks.from_maps(maps, boxes, size, "resized")
    figures = {"held_mb": tracemalloc.get_traced_memory()[0] / 1e6}
    found = Detections(boxes, ones, ones.astype(int), size, ("a",), own)
    jobs = {"each_mask": lambda: [mask.any() for mask in own], "json": lambda: _describe(found)}
    for name, job in jobs.items():
        job()
        tracemalloc.reset_peak()
        (ms,) = time_calls(lambda job: job(), [job], 0, 1)
        figures |= {f"{name}_ms": ms, f"{name}_peak_mb": tracemalloc.get_traced_memory()[1] / 1e6}
    report(**figures)


@main.command()
@click.argument("source")
@click.argument("dataset", type=options.PATH)
def train(source: str, dataset: Path) -> None:
    """A forward and backward pass on two images, ours against torchvision's, both channels-last."""
    import torch

    from frcnn.datasets import load_dataset
    from frcnn.sources.load import load_source
    from frcnn.sources.reference import to_tensor
    from frcnn.training.losses import Losses, Truth

    loaded = load_source(source)
    theirs = copy.deepcopy(loaded.reference.model).train().to(memory_format=torch.channels_last)
    ours = Losses(loaded.model.to(memory_format=torch.channels_last).requires_grad_())
    theirs.requires_grad_()
    samples = load_dataset(dataset).samples[:2]
    images = [to_tensor(load_frame(sample.path)) for sample in samples]
    targets = [{"boxes": torch.tensor(s.boxes), "labels": torch.tensor(s.labels)} for s in samples]

    def our_losses() -> Any:
        batch, resized = theirs.transform(images, targets)
        return ours(batch.tensors, torch.tensor(batch.image_sizes), [Truth(**t) for t in resized])

    times: dict[str, list[float]] = {"frcnn": [], "torchvision": []}
    for _ in range(8):
        for name, losses in (
            ("frcnn", our_losses),
            ("torchvision", lambda: theirs(images, targets)),
        ):
            start = time.perf_counter()
            sum(losses().values()).backward()
            times[name].append(1000 * (time.perf_counter() - start))
    report(**{f"{name}_ms": statistics.median(values[1:]) for name, values in times.items()})


if __name__ == "__main__":
    main()
