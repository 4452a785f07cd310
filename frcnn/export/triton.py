"""Writes a Triton model repository that serves a model through our own runtime."""

import json
import logging
import re
from pathlib import Path

from frcnn.core.choosing import thresholds_for
from frcnn.core.errors import FrcnnError
from frcnn.core.files import StrPath, read_bytes, read_text
from frcnn.core.outputs import Kind, Output, claim, write_all
from frcnn.runtime.backends.choose import parse_device
from frcnn.runtime.model_files import (
    ENGINE,
    ENGINE_INFO,
    ONNX_FILE,
    EngineFile,
    check_batch,
    info_path,
    read_model,
)
from frcnn.runtime.serving import SETTINGS_FILE, Outputs, served_outputs

_MODEL_PY = "from frcnn.runtime.serving import TritonPythonModel\n"
_SCRIPT = Kind("the script that frcnn writes", lambda path: read_text(path) == _MODEL_PY)
_SETTINGS = Kind(
    "a file of frcnn's settings", lambda path: read_bytes(path, 16) == b'{"model": "model'
)
_CONFIG = Kind("a config as frcnn wrote it", lambda path: _is_unedited(read_text(path)))
log = logging.getLogger(__name__)


def write_repository(
    model: StrPath,
    repository: StrPath,
    *,
    name: str = "frcnn",
    device: str = "auto",
    instances: int = 2,
    max_batch: int = 8,
    conf: float | None = None,
    force: bool = False,
) -> Path:
    """Add the model to `repository` as `name`, and return its folder.

    It replaces the files of an earlier `write_repository`, and leaves all others as they are.
    """
    loaded = read_model(model)
    thresholds_for(loaded.spec, conf)
    check_batch(max_batch)
    # The name is the only text of the user's in config.pbtxt, where it is part of URLs too.
    if not re.fullmatch(r"\w[\w.-]{0,99}", name, re.ASCII):
        raise FrcnnError(f"A model's name may have letters, digits, _, . and -, got {name!r}.")
    is_engine, index = isinstance(loaded, EngineFile), parse_device(device)
    if is_engine and index is None:
        raise FrcnnError(f"{model} is an engine, and needs a GPU: on a CPU, serve its .onnx.")
    if index is None or loaded.spec.target == "cpu":
        place = "kind: KIND_CPU"
    elif device == "auto":
        place = "kind: KIND_GPU" if is_engine else "kind: KIND_AUTO"
    else:
        place = "kind: KIND_GPU" + ("" if device == "cuda" else f" gpus: [{index}]")

    folder = Path(repository) / name
    version, file = folder / "1", "model.engine" if is_engine else "model.onnx"
    settings = {"model": file, "device": device, "conf": conf}
    outputs = served_outputs(masks=bool(loaded.spec.masks), keypoints=bool(loaded.spec.keypoints))
    # In this order, so that Triton finds no settings or config for files that are not there yet.
    contents = {
        Output(version / file, ENGINE if is_engine else ONNX_FILE, force): read_bytes(model),
        Output(version / "model.py", _SCRIPT, force): _MODEL_PY.encode(),
        Output(version / SETTINGS_FILE, _SETTINGS, force): json.dumps(settings).encode(),
        Output(folder / "config.pbtxt", _CONFIG, force): _config(
            name, max_batch, instances, place, outputs
        ).encode(),
    }
    if is_engine:
        description = Output(info_path(version / file), ENGINE_INFO, force)
        contents = {description: read_bytes(info_path(model))} | contents
    with claim(*contents, inputs=[model]):
        write_all(contents)
    if not re.fullmatch(r"[\w./:\\-]+", str(folder.absolute())):
        log.warning(
            "Triton hands this path to a shell: mount or move it to one with no spaces or signs."
        )
    return folder


def _config(name: str, max_batch: int, instances: int, place: str, outputs: Outputs) -> str:
    declared = (
        f'output {{ name: "{output}" data_type: {kind} dims: {dims} }}'
        for output, (kind, dims) in outputs.items()
    )
    lines = (
        f'name: "{name}"',
        'backend: "python"',
        f"max_batch_size: {max_batch}",
        'input { name: "image" data_type: TYPE_STRING dims: [1] }',
        *declared,
        "dynamic_batching {}",
        f"instance_group {{ count: {instances} {place} }}",
    )
    return "\n".join(lines) + "\n"


def _is_unedited(config: str) -> bool:
    varying = re.search(r'(?s)"(.*?)".*max_batch_size: (\d+).*count: (\d+) (.*) }', config)
    if not varying:
        return False
    name, max_batch, instances, place = varying.groups()
    outputs = served_outputs(masks='"masks" data' in config, keypoints='"keypoints" data' in config)
    written = _config(name, int(max_batch), int(instances), place, outputs)
    return config == written and "\n" not in place
