"""`frcnn benchmark`."""

import dataclasses
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from frcnn.cli import options
from frcnn.core.outputs import check_outputs

if TYPE_CHECKING:
    from frcnn.evaluation.latency import Timing

_MOST_IMAGES = 16


@click.command("benchmark")
@click.argument("model")
@click.argument("inputs", metavar="[MODEL|IMAGES]...", nargs=-1)
@options.device
@click.option(
    "--seconds", type=options.POSITIVE, default=5, show_default=True, help="Time to sample."
)
@click.option("--max-batch", type=options.COUNT, help="Also time batches of up to this size.")
@click.option(
    "--precision", type=click.Choice(["fp32", "fp16"]), default="fp32", help="For a SOURCE."
)
@options.as_json
@options.plot
@options.force
@options.source
def command(
    model: str,
    inputs: tuple[str, ...],
    as_json: bool,
    plot: Path | None,
    force: bool,
    **settings: Any,
) -> None:
    """Time models from pixels to boxes, after warm-up.

    A MODEL is an ONNX file, an engine, or a SOURCE, which runs in PyTorch. With no IMAGES, it
    uses a generated scene.
    """
    from frcnn.evaluation.plots import chart, chart_output, plot_bars
    from frcnn.media.inputs import IMAGE_SUFFIXES, find_images
    from frcnn.runtime.machine import describe_machine

    named = [x for x in inputs if Path(x).is_dir() or Path(x).suffix.lower() in IMAGE_SUFFIXES]
    models = [model, *(x for x in inputs if x not in named)]
    found, figure = find_images(named), chart_output(plot, force) if plot else None
    check_outputs([figure] if figure else [], [*found, *models])
    files = found[:_MOST_IMAGES]
    timings = []
    for name in models:
        if len(models) == 1:
            timings.append(_measure(name, files, **settings))
            continue
        # A process each, so that no model's memory or threads count against the next.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            timings.append(pool.submit(_measure, name, files, **settings).result())

    machine = describe_machine()
    if as_json:
        reports = [
            {"model": name, **dataclasses.asdict(timing), "machine": dataclasses.asdict(machine)}
            for name, timing in zip(models, timings, strict=True)
        ]
        click.echo(json.dumps(reports if len(reports) > 1 else reports[0], indent=2))
    else:
        power = [f"power mode {machine.power_mode}"] if machine.power_mode else []
        click.echo(", ".join([*machine.gpus, machine.processor, f"{machine.cores} cores", *power]))
        columns = [_rows(timing) for timing in timings]
        names = dict.fromkeys(name for column in columns for name in column)
        options.table([["", *models], *([n, *(c.get(n, "") for c in columns)] for n in names)])
    if figure:
        with chart(figure, size=(7, 1.2 + 0.5 * len(models))) as (axes,):
            plot_bars(axes, models, [t.latency_ms["p50"] for t in timings], [True] * len(models))


def _measure(
    model: str,
    files: list[Path],
    device: str,
    seconds: float,
    max_batch: int | None,
    precision: str,
    **source_options: Any,
) -> "Timing":
    from frcnn.datasets.scenes import made_up_image
    from frcnn.evaluation.latency import measure_latency
    from frcnn.media.images import load_frame
    from frcnn.runtime.backends.choose import parse_device
    from frcnn.runtime.backends.cuda.driver import Gpu, gpu_names
    from frcnn.runtime.detector import Detector

    def images(detector: Detector) -> list[Any]:
        transform = detector.spec.transform
        size = detector.spec.typical_image_size()
        decoded = [load_frame(file, transform.channels).pixels for file in files]
        return decoded or [made_up_image(0, size, transform.channels)]

    def load() -> Detector:
        return options.open_detector(
            model, device, source_options, precision=precision, max_batch=max_batch
        )

    index, before = parse_device(device), 0
    with ExitStack() as owner:
        if index is not None and gpu_names():
            with (gpu := Gpu(index, owner)).current():
                before = gpu.used_memory()
        return measure_latency(load, images, seconds=seconds, gpu_memory_before=before)


def _rows(timing: "Timing") -> dict[str, str]:
    rows = {"backend": timing.backend, "precision": timing.precision, "runs": str(timing.runs)}
    rows |= {f"{name} (ms)": f"{ms:.2f}" for name, ms in timing.latency_ms.items()}
    rows |= {f"  {name} (ms)": f"{ms:.2f}" for name, ms in timing.stages_ms.items()}
    rows |= {f"images/s, batch {n}": f"{x:.1f}" for n, x in timing.images_per_s_by_batch.items()}
    rows |= {"load (s)": f"{timing.load_s:.2f}", "host memory (MB)": f"{timing.host_memory_mb:.0f}"}
    if timing.gpu_memory_mb is not None:
        rows["GPU memory (MB)"] = f"{timing.gpu_memory_mb:.0f}"
    return rows
