"""Times frcnn and each installed peer on one model and the same photos.

    python -m benchmarks.compare SOURCE IMAGES --name NAME

Every route has a process of its own, so that its memory is its own. They take turns in short
rounds, so that a change in the machine's speed falls on all alike.
"""

import dataclasses
import itertools
import json
import multiprocessing
import os
import re
import signal
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click
import numpy as np
from PIL import ImageOps

from benchmarks import report
from benchmarks.routes import Route, Workload, cpu_routes, gpu_routes, load, route_for_file
from frcnn import Detections
from frcnn.cli import options
from frcnn.core.errors import first_line
from frcnn.core.files import write_bytes
from frcnn.core.masks import Masks
from frcnn.datasets import Dataset, load_dataset
from frcnn.evaluation.agreement import RULES, Agreement
from frcnn.evaluation.latency import peak_host_memory, percentiles, time_calls, warm_up
from frcnn.media.images import load_frame
from frcnn.media.inputs import find_images
from frcnn.runtime.machine import describe_machine
from frcnn.runtime.model_files import read_model

RESULTS = Path(__file__).with_name("results")
SHAPES = {"4:3": (640, 480), "16:9": (1280, 720), "tall": (480, 640), "1080p": (1920, 1080)}
"""Each photo is cropped and scaled to these widths and heights."""
_detect: Any = None


@dataclasses.dataclass(frozen=True)
class Course:
    """The photos of each shape, torchvision's detections in them, and labelled images for AP."""

    photos: dict[str, list[Any]]
    expected: list[Detections]
    data: Dataset | None

    def average_precision(self, found: list[Detections]) -> float:
        from frcnn.evaluation.accuracy import average_precision

        assert self.data
        return round(average_precision(self.data.samples, found), 2)


@click.command(help=__doc__)
@click.argument("source")
@click.argument("images", type=options.PATH, nargs=-1, required=True)
@click.option("--name", required=True, help="The model's name in the results.")
@click.option("--count", default=4, show_default=True, help="How many photos of each shape.")
@click.option(
    "--shape", "shapes", type=click.Choice(SHAPES), multiple=True, help="[default: all but 1080p]"
)
@click.option("--val", type=options.PATH, help="Labelled images, for the AP of inexact routes.")
@click.option("--split", help="Of those.")
@click.option("--classes", help="The model's, as for frcnn export.")
@click.option("--skip", metavar="REGEX", help="Leave out the routes with such names.")
@click.option("--rounds", default=3, show_default=True)
@click.option("--calibration", type=options.PATH, help="Images for an int8 export, to time it too.")
@click.option("--also", type=options.PATH, multiple=True, help="Another export, such as tune's.")
@click.option("--start-seconds", default=3600, help="Give up on routes not started by then.")
@click.option("--results", type=options.PATH, default=RESULTS, help="The folder to write to.")
def main(
    source: str,
    images: tuple[Path, ...],
    name: str,
    count: int,
    shapes: tuple[str, ...],
    val: Path | None,
    split: str | None,
    classes: str | None,
    skip: str | None,
    rounds: int,
    calibration: Path | None,
    also: tuple[Path, ...],
    start_seconds: int,
    results: Path,
) -> None:
    pictures = [load_frame(file).to_pil() for file in find_images(images)[:count]]
    photos = {
        shape: [np.array(ImageOps.fit(picture, SHAPES[shape])) for picture in pictures]
        for shape in shapes or list(SHAPES)[:3]
    }
    machine, loaded = describe_machine(), load(source)
    every_photo = [photo for alike in photos.values() for photo in alike]
    names = options.class_names(classes) or loaded.model.spec.class_names
    data = load_dataset(val, split).for_classes(names) if val else None
    course = Course(photos, list(map(loaded.reference.predict, every_photo)), data)
    specs = sorted((read_model(path).spec for path in also), key=lambda spec: spec.proposals.top_n)
    fewer = (
        {"proposals": specs[0].proposals.top_n, "level_proposals": specs[0].level_top_n}
        if also
        else {}
    )
    with tempfile.TemporaryDirectory() as folder:
        work = Workload(source, every_photo, Path(folder), calibration, fewer)
        routes = [*(gpu_routes if machine.gpus else cpu_routes)(work), *map(route_for_file, also)]
        routes = [route for route in routes if not (skip and re.search(skip, route.name))]
        rows = _race(routes, course, rounds, time.monotonic() + start_seconds)

    device = machine.gpus[0] if machine.gpus else machine.processor
    path = results / (re.sub(r"\W+", "-", device.lower()).strip("-") + ".json")
    content = json.loads(path.read_text()) if path.exists() else {"models": {}}
    content |= {"device": device, "machine": dataclasses.asdict(machine)}
    entry = {"images": len(every_photo), "shapes": list(photos), "routes": rows}
    if data:
        found = [loaded.reference.predict(sample.path) for sample in data.samples]
        entry |= {"ap_images": len(data), "ap": course.average_precision(found)}
    content["models"][name] = entry
    write_bytes(path, (json.dumps(content, indent=1) + "\n").encode())
    click.echo(report.table(content | {"models": {name: content["models"][name]}}, full=True))
    for row in rows:
        if "error" in row:
            click.echo(f"No figure for {row['route']} in {row['precision']}: {row['error']}.")


def _race(routes: list[Route], course: Course, rounds: int, deadline: float) -> list[Any]:
    rows, running = [], []
    photos = [photo for alike in course.photos.values() for photo in alike]
    with ExitStack() as stack:
        for route in routes:
            pool = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            rows.append(row := {"route": route.name, "precision": route.precision})
            try:
                found = _start_in(pool, route, photos, deadline)
            except Exception as error:  # A route that fails is a result too.
                row["error"] = first_line(error)
                continue
            if route.is_exact:
                agreement = Agreement(RULES["fp32"])
                for wanted, own in zip(course.expected, found, strict=True):
                    agreement.add(None, wanted, own)
                row["matched"] = agreement.share and round(agreement.share, 4)
            running.append((route, pool, row, defaultdict(list)))
        for _, (shape, alike) in itertools.product(range(rounds), course.photos.items()):
            for _, pool, _, times in running:
                time.sleep(0.2)  # The last route's threads spin for a while.
                times[shape] += pool.submit(_round, alike).result()
        for route, pool, row, times in running:
            row["latency_ms"] = {
                shape: {name: round(ms, 2) for name, ms in percentiles(own).items()}
                for shape, own in times.items()
            }
            row["host_mb"] = round(pool.submit(peak_host_memory).result() / 1e6)
            if course.data and not route.is_exact:
                files = [sample.path for sample in course.data.samples]
                found = list(pool.map(_detect_in, files))
                row["ap"] = course.average_precision(found)
    return rows


def _start_in(pool: ProcessPoolExecutor, route: Route, photos: list[Any], deadline: float) -> Any:
    """Opens the route in the pool's one process, and returns its detections."""
    if missing := route.missing_packages():
        raise RuntimeError(f"it needs {' and '.join(missing)}")
    if time.monotonic() < deadline:
        if route.export:
            route.export()
        process = pool.submit(os.getpid).result()
        started = pool.submit(_start, route, photos)
        if wait([started], deadline - time.monotonic()).done:
            return started.result()
        os.kill(process, signal.SIGKILL)
    raise RuntimeError("the time for starting routes ran out")


def _start(route: Route, photos: list[Any]) -> list[Any]:
    global _detect
    _detect = route.open()
    warm_up(_detect, photos)
    return list(map(_detections, photos))


def _round(photos: list[Any]) -> list[float]:
    return time_calls(_detect, photos, 0.5, least=len(photos))


def _detect_in(file: Path) -> Any:
    return _detections(np.array(load_frame(file).to_pil()))


def _detections(photo: Any) -> Detections:
    (boxes, scores, labels, *masks), size = _detect(photo), photo.shape[:2]
    found = Detections(boxes, scores, labels, size, ())
    if masks:
        bitmaps = (mask.reshape(size) > 0.5 for mask in masks[0])
        found = dataclasses.replace(found, masks=Masks.from_bitmaps(bitmaps, size))
    return found


if __name__ == "__main__":
    main()
