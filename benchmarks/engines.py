"""What TensorRT for RTX makes of a model. As a command, the stock models' memory.

python -m benchmarks.engines
"""

import logging
import logging.handlers
import math
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

import click
import onnx

from frcnn.export import build_engine
from frcnn.export.graph import Graph
from frcnn.export.passes.standalone import make_standalone
from frcnn.runtime.model_files import read_onnx

_KERNEL = re.compile(rb"^ *(?P<kind>corrltn|fully_connected|function)=\{(?P<facts>.*)", re.M)


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The memory is from the builder's log. The kernels are from text in the plan, which is no
    interface: it is there in version 1.7."""

    activation_mb: float
    weight_mb: float
    convolutions: int
    convolutions_with_relu: int
    other_kernels: int
    most_nodes_fused: int
    """Of the kernels with a million threads or more, the most ONNX nodes fused into one."""


def inspect_plan(model: Path, image_size: tuple[int, int] | None = None, batch: int = 1) -> Plan:
    log = logging.getLogger("frcnn")
    level, collector = log.level, logging.handlers.BufferingHandler(math.inf)
    log.setLevel(logging.DEBUG)
    log.addHandler(collector)
    try:
        with tempfile.TemporaryDirectory() as folder:
            engine = Path(folder, "m.engine")
            build_engine(model, engine, image_size=image_size, max_batch=batch)
            plan = engine.read_bytes()
    finally:
        log.removeHandler(collector)
        log.setLevel(level)
    messages = "\n".join(record.getMessage() for record in collector.buffer)

    def megabytes(what: str) -> float:
        return max(map(int, re.findall(rf"Total {what} Memory: (\d+)", messages))) / 1e6

    kernels = list(_KERNEL.finditer(plan))
    convolutions = [kernel["facts"] for kernel in kernels if kernel["kind"] == b"corrltn"]
    return Plan(
        activation_mb=megabytes("Activation"),
        weight_mb=megabytes("Weights"),
        convolutions=len(convolutions),
        convolutions_with_relu=sum(b" relu=true" in facts for facts in convolutions),
        other_kernels=len(kernels) - len(convolutions),
        most_nodes_fused=max(_nodes_in_large_kernels(plan), default=0),
    )


def rewrite_as_standalone(model: Path) -> None:
    file = read_onnx(model)
    onnx.save(make_standalone(Graph(onnx.load_from_string(file.data), file.spec)).proto, model)


def _nodes_in_large_kernels(plan: bytes) -> list[int]:
    launches = re.findall(
        rb'function=\{.*?grid = \{(.*?)\} block = \{(.*?)\}.*?layers="([^"]*)', plan
    )
    return [
        layers.count(b"[ONNX Layer")
        for grid, block, layers in launches
        if math.prod(map(int, (grid + block).split())) >= 1_000_000
    ]


@click.command(help=__doc__)
def main() -> None:
    import torchvision

    from frcnn.export import export_onnx
    from frcnn.sources.presets import STOCK

    cases = {"480x640 camera": ((480, 640), 1), "Any size": (None, 1), "Batch 8": (None, 8)}
    click.echo(
        f"| Model | Precision | Weights | {' | '.join(cases)} | Standalone: camera | Any size |"
    )
    with tempfile.TemporaryDirectory() as folder:
        for name in STOCK:
            # The weights make no difference, so they are random, and too small to overflow.
            model = torchvision.models.get_model(name, weights=None, weights_backbone=None)
            for parameter in model.requires_grad_(False).parameters():
                parameter.mul_(0.01)
            for precision in ("fp16", "fp32"):
                export_onnx(model, path := Path(folder, "m.onnx"), precision=precision)
                plans = [inspect_plan(path, *case) for case in cases.values()]
                rewrite_as_standalone(path)
                plans += [inspect_plan(path, camera) for camera in ((480, 640), None)]
                sizes = [plans[1].weight_mb, *(plan.activation_mb for plan in plans)]
                cells = " | ".join(f"{size:,.0f}" for size in sizes)
                click.echo(f"| `{name}` | {precision} | {cells} |")


if __name__ == "__main__":
    main()
