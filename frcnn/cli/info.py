"""`frcnn info`."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import click

from frcnn.cli import options


@click.command("info")
@click.argument("model", type=options.PATH, required=False)
@options.as_json
def command(model: Path | None, as_json: bool) -> None:
    """Show what a model holds or, with none, what this machine can run and what to install."""
    data, lines = _model(model) if model else _machine()
    if as_json:
        click.echo(json.dumps(data, indent=2))
    else:
        for name, value in lines.items():
            if value:
                click.echo(f"{name + ':':<14}{value}")


def _model(path: Path) -> tuple[Any, dict[str, Any]]:
    from frcnn.core.spec import size_text
    from frcnn.runtime.model_files import EngineFile, read_model

    model = read_model(path)
    spec, transform = model.spec, model.spec.transform
    if isinstance(model, EngineFile):
        info, data = model.info, dataclasses.asdict(model.info)
        kind = f"{info.library} {info.version} engine for {info.gpu or 'any RTX GPU'}"
        kind += f", batches of up to {info.max_batch}"
    else:
        data = {"opset": model.opset, "spec": dataclasses.asdict(spec)}
        kind = f"ONNX, opset {model.opset}, for a {spec.target.upper()}"
    if transform.fixed_size:
        resize = f"to {size_text(transform.fixed_size)}"
    else:
        short = f"short side to {transform.min_size}" if transform.min_size else "none"
        resize = f"{short}, long side at most {transform.max_size}"
    found = spec.detections
    return data, {
        "Model": kind,
        "Precision": spec.precision,
        "Images": size_text(spec.image_size) if spec.image_size else "any size",
        "Standalone": spec.standalone and "yes: it takes the picture itself",
        "Resize": f"{resize}, padded to a multiple of {transform.size_divisible}",
        "Normalise": f"mean {transform.mean}, std {transform.std}",
        "Proposals": f"{spec.proposals.top_n}, from {spec.levels} maps of {spec.level_top_n}",
        "Detections": f"up to {found.top_n}, scoring above {found.score_threshold:g}",
        "NMS": f"at an IoU of {found.nms_threshold:g}",
        "Masks": spec.masks and f"from maps of {size_text(spec.masks.size)}",
        "Keypoints": spec.keypoints and spec.keypoints.count,
        "Classes": ", ".join(spec.class_names),
    }


def _machine() -> tuple[Any, dict[str, Any]]:
    from frcnn.runtime.machine import check_parts, describe_machine, install_line

    machine, parts = describe_machine(), check_parts()
    install = install_line(machine)
    return {**dataclasses.asdict(machine), "checks": parts, "install": install}, {
        "Processor": f"{machine.processor}, {machine.cores} cores, {machine.system}",
        "GPU": ", ".join(machine.gpus) or "none found",
        "CUDA": machine.cuda and "up to {}.{}".format(*machine.cuda),
        "Jetson Linux": machine.l4t and "{}.{}".format(*machine.l4t),
        "Power mode": machine.power_mode,
        **parts,
        "Packages": ", ".join(f"{name} {version}" for name, version in machine.versions.items()),
        "Install": install,
    }
