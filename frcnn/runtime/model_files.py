"""Reads exported models and engines, with the descriptions that travel with them."""

import hashlib
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from frcnn.core.contract import tensor_types
from frcnn.core.errors import FrcnnError
from frcnn.core.files import StrPath, is_device, read_bytes, read_text
from frcnn.core.outputs import Kind, Output
from frcnn.core.records import dump_record, load_record
from frcnn.core.spec import MAX_BATCH, METADATA_KEY, ModelSpec

DEEPSTREAM_KEY = "frcnn.deepstream"
"""A graph for DeepStream has its spec under this key, since its tensors are others."""
ENGINE_SUFFIXES = (".engine", ".plan", ".trt")
ONNX_FILE = Kind(
    "a model that frcnn exported",
    lambda path: b"\x12\x05frcnn" in read_bytes(path, 16),  # The field `producer_name`.
)
ENGINE_INFO = Kind(
    "the description of an engine",
    lambda path: bool(re.match(rb'{"format": \d+, "sha256"', read_bytes(path, 32))),
)
ENGINE = Kind(
    "an engine that frcnn built, with its description beside it",
    lambda path: info_path(path).is_file() and ENGINE_INFO.recognises(info_path(path)),
)


@dataclass(frozen=True)
class OnnxFile:
    data: bytes
    spec: ModelSpec
    metadata: dict[str, str]
    opset: int

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.data).hexdigest()


@dataclass(frozen=True, kw_only=True)
class EngineInfo:
    """The JSON file beside an engine. `gpu` is None if the engine was built without one."""

    sha256: str
    library: Literal["tensorrt", "tensorrt_rtx"]
    version: str
    gpu: str | None
    max_batch: int
    spec: ModelSpec

    def __post_init__(self) -> None:
        check_batch(self.max_batch)

    @property
    def format_needed(self) -> int:
        return self.spec.format_needed

    def to_json(self) -> str:
        return dump_record(self)


@dataclass(frozen=True)
class EngineFile:
    path: Path
    plan: bytes
    info: EngineInfo

    @property
    def spec(self) -> ModelSpec:
        return self.info.spec

    @property
    def sha256(self) -> str:
        return self.info.sha256


def how_to_rebuild(engine: StrPath) -> str:
    force = "" if ENGINE.recognises(Path(engine)) else " --force"
    output = shlex.quote(str(engine))
    return f"rebuild it on this machine with: frcnn build MODEL.onnx -o {output}{force}"


def check_batch(size: int) -> int:
    if not isinstance(size, int | np.integer) or not 1 <= size <= MAX_BATCH:
        raise FrcnnError(f"The batch size must be from 1 to {MAX_BATCH}, got {size}.")
    return size


def is_engine(path: StrPath) -> bool:
    return Path(path).suffix.lower() in ENGINE_SUFFIXES


def is_model_file(path: StrPath) -> bool:
    return is_engine(path) or Path(path).suffix.lower() == ".onnx"


def onnx_output(path: StrPath, force: bool) -> Output:
    if is_engine(path):
        raise FrcnnError(f"This writes an ONNX file, not {path}: frcnn build makes the engine.")
    return Output(Path(path), ONNX_FILE, force)


def info_path(engine: StrPath) -> Path:
    return Path(f"{engine}.json")


def names_beside(model: StrPath, names: Sequence[str], force: bool) -> dict[Output, bytes]:
    """The list of class names that goes beside a standalone model, and what it should hold."""
    text = names_text(names)

    def is_ours(path: Path) -> bool:
        """Plain lines have no room for a mark, but ours agree with the model beside them."""
        with suppress(FrcnnError):
            found = read_bytes(path, 1 << 24)
            return found == text or found == names_text(read_model(model).spec.class_names)
        return False

    kind = Kind("the class names of the model beside it", is_ours)
    return {} if is_device(model) else {Output(Path(f"{model}.names"), kind, force): text}


def names_text(names: Sequence[str]) -> bytes:
    """A line for each name."""
    return "".join(" ".join(name.splitlines()) + "\n" for name in names).encode(errors="replace")


def read_model(path: StrPath) -> OnnxFile | EngineFile:
    return read_engine(path) if is_engine(path) else read_onnx(path)


def read_onnx(path: StrPath) -> OnnxFile:
    if not _starts_like_onnx(read_bytes(path, 1)):
        raise FrcnnError(
            f"{path} is not an ONNX file. An engine's name must end in .engine, and a checkpoint "
            f"must first go through: frcnn export SOURCE -o MODEL.onnx"
        )
    data = read_bytes(path)
    try:
        model = onnx.load_from_string(data)
    except DecodeError as error:
        raise FrcnnError(f"{path} is cut short or damaged: copy or export it again.") from error
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    if DEEPSTREAM_KEY in metadata:
        raise FrcnnError(f"{path} is for DeepStream alone: use the model that it was made from.")
    if METADATA_KEY not in metadata:
        raise FrcnnError(
            f"{path} has no frcnn model spec, so it is cut short or another tool wrote it: "
            f"make it with: frcnn export SOURCE -o MODEL.onnx"
        )
    spec = ModelSpec.from_json(metadata[METADATA_KEY], path)
    names = {value.name for value in (*model.graph.input, *model.graph.output)}
    if missing := sorted(tensor_types(spec).keys() - names):
        raise FrcnnError(f"{path} was altered, and lacks {', '.join(missing)}: export it again.")
    opset = max((entry.version for entry in model.opset_import), default=0)
    return OnnxFile(data, spec, metadata, opset)


def read_engine(path: StrPath) -> EngineFile:
    rebuild = how_to_rebuild(path)
    if Path(path).is_file() and not Path(path).stat().st_size:
        raise FrcnnError(f"{path} is empty: {rebuild}")
    if _starts_like_onnx(read_bytes(path, 1)):
        raise FrcnnError(f"{path} is an ONNX file, not an engine: rename it to .onnx, or {rebuild}")
    beside = info_path(path)
    if not beside.is_file():
        raise FrcnnError(
            f"{path} has no model spec beside it: copy {beside.name} along with it, or {rebuild}"
        )
    info = load_record(EngineInfo, read_text(beside), str(beside))
    plan = read_bytes(path)
    if hashlib.sha256(plan).hexdigest() != info.sha256:
        raise FrcnnError(
            f"{path} is cut short, damaged or not the engine that {beside.name} describes: "
            f"{rebuild}"
        )
    return EngineFile(Path(path), plan, info)


def _starts_like_onnx(head: bytes) -> bool:
    return head == b"\x08"  # The tag of `ir_version`, the first field of every model.
