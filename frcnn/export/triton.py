"""Writes a Triton model repository that serves a model through our own runtime."""

import json
import logging
import re
import shutil
import tempfile
from pathlib import Path

from frcnn.core.errors import FrcnnError, first_line
from frcnn.core.files import StrPath
from frcnn.runtime.backends.choose import parse_device
from frcnn.runtime.detector import check_conf
from frcnn.runtime.model_files import EngineFile, check_batch, info_path, read_model
from frcnn.runtime.serving import OUTPUTS, SETTINGS_FILE

_MODEL_PY = "from frcnn.runtime.serving import TritonPythonModel\n"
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
) -> Path:
    """Add the model to `repository` as `name`, and return its folder."""
    loaded = read_model(model)
    check_conf(loaded.spec, conf)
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
    if folder.exists():
        raise FrcnnError(f"{folder} exists already: remove it, or choose another --name.")
    file = "model.engine" if is_engine else "model.onnx"
    settings = {"model": file, "device": device, "conf": conf}
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".frcnn-", dir=folder.parent) as scratch:
            version = Path(scratch, name, "1")
            version.mkdir(parents=True)
            shutil.copyfile(model, version / file)
            if is_engine:
                shutil.copyfile(info_path(model), info_path(version / file))
            (version / "model.py").write_text(_MODEL_PY)
            (version / SETTINGS_FILE).write_text(json.dumps(settings))
            (version.parent / "config.pbtxt").write_text(_config(name, max_batch, instances, place))
            version.parent.rename(folder)
    except OSError as error:
        raise FrcnnError(f"Cannot write {folder}: {first_line(error)}.") from error
    if not re.fullmatch(r"[\w./:\\-]+", str(folder.absolute())):
        log.warning(
            "Triton hands this path to a shell: mount or move it to one with no spaces or signs."
        )
    return folder


def _config(name: str, max_batch: int, instances: int, place: str) -> str:
    outputs = (
        f'output {{ name: "{output}" data_type: {kind} dims: {dims} }}'
        for output, (kind, dims) in OUTPUTS.items()
    )
    lines = (
        f'name: "{name}"',
        'backend: "python"',
        f"max_batch_size: {max_batch}",
        'input { name: "image" data_type: TYPE_STRING dims: [1] }',
        *outputs,
        "dynamic_batching {}",
        f"instance_group {{ count: {instances} {place} }}",
    )
    return "\n".join(lines) + "\n"
