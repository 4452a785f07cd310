"""Times frcnn and each installed peer on one model and the same photos.

    python -m benchmarks.compare SOURCE IMAGES --name NAME

Every route has a process of its own, so that its memory is its own. They take turns in short
rounds, so that a change in the machine's speed falls on all alike.
"""

import dataclasses
import json
import multiprocessing
import os
import re
import signal
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

from benchmarks import report
from benchmarks.routes import Route, Workload, cpu_routes, gpu_routes, load, route_for_file
from frcnn import Detections
from frcnn.cli import options
from frcnn.core.errors import first_line
from frcnn.core.files import write_bytes
from frcnn.evaluation.agreement import RULES, Agreement
from frcnn.evaluation.latency import peak_host_memory, percentiles, time_calls, warm_up
from frcnn.media.images import load_frame
from frcnn.media.inputs import find_images
from frcnn.runtime.machine import describe_machine

RESULTS = Path(__file__).with_name("results")
_detect: Any = None


@click.command(help=__doc__)
@click.argument("source")
@click.argument("images", type=options.PATH, nargs=-1, required=True)
@click.option("--name", required=True, help="The model's name in the results.")
@click.option("--size", type=options.SIZE, help="Use only the images of this size.")
@click.option("--count", default=6, show_default=True, help="How many images.")
@click.option("--rounds", default=3, show_default=True)
@click.option("--calibration", type=options.PATH, help="Images for an int8 export, to time it too.")
@click.option("--also", type=options.PATH, multiple=True, help="Another export, such as tune's.")
@click.option("--start-seconds", default=3600, help="Give up on routes not started by then.")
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
    start_seconds: int,
    results: Path,
) -> None:

    frames = (load_frame(file) for file in find_images(images))
    photos = [frame.pixels for frame in frames if size in (None, frame.size)][:count]
    machine, reference = describe_machine(), load(source).reference
    expected = [reference.predict(photo) for photo in photos]
    with tempfile.TemporaryDirectory() as folder:
        work = Workload(source, photos, Path(folder), calibration)
        routes = [*(gpu_routes if machine.gpus else cpu_routes)(work), *map(route_for_file, also)]
        rows = _race(routes, photos, expected, rounds, time.monotonic() + start_seconds)

    device = machine.gpus[0] if machine.gpus else machine.processor
    path = results / (re.sub(r"\W+", "-", device.lower()).strip("-") + ".json")
    content = json.loads(path.read_text()) if path.exists() else {"models": {}}
    content |= {"device": device, "machine": dataclasses.asdict(machine)}
    shapes = sorted({f"{photo.shape[1]}x{photo.shape[0]}" for photo in photos})
    content["models"][name] = {"images": len(photos), "image_sizes": shapes, "routes": rows}
    write_bytes(path, (json.dumps(content, indent=1, sort_keys=True) + "\n").encode())
    click.echo(report.table(content | {"models": {name: content["models"][name]}}, full=True))
    for row in rows:
        if "error" in row:
            click.echo(f"No figure for {row['route']} in {row['precision']}: {row['error']}.")


def _race(
    routes: list[Route], photos: list[Any], expected: list[Any], rounds: int, deadline: float
) -> list[Any]:
    rows, running = [], []
    with ExitStack() as stack:
        for route in routes:
            pool = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            rows.append(row := {"route": route.name, "precision": route.precision})
            try:
                found = _start_in(pool, route, photos, deadline)
            except Exception as error:  # A route that fails is a result too.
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
    return [_detect(photo) for photo in photos]


def _round(photos: list[Any]) -> list[float]:
    return time_calls(_detect, photos, 1)


if __name__ == "__main__":
    main()
