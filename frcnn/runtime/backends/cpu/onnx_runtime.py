"""Runs a graph on the CPU with ONNX Runtime."""

import os
from collections.abc import Callable
from typing import Any

from frcnn.core.contract import Arrays
from frcnn.core.errors import FrcnnError, first_line, require
from frcnn.runtime.backends.base import usable_cores
from frcnn.runtime.backends.cpu.backend import Runner

_FATAL_ONLY = 4  # Errors reach us as exceptions, and need not be logged as well.


def import_onnxruntime(extra: str = "cpu") -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    ort = require("onnxruntime", extra)
    ort.disable_telemetry_events()
    return ort


def cpu_runner(model: bytes, threads: int | None = None, *, int8_in_float: bool = False) -> Runner:
    """With `int8_in_float`, Q/DQ nodes only round, and the layers between them run in float."""
    ort = import_onnxruntime()
    options = ort.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    # Left alone, it takes a thread for each physical core, even those this process may not use.
    if threads or usable_cores() < (os.cpu_count() or 1):
        options.intra_op_num_threads = threads or usable_cores()
    # A memory plan for each input size would grow without bound.
    options.enable_mem_pattern = False
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Without this, most signed int8 layers would run in float on x86.
    options.add_session_config_entry("session.qdqisint8allowed", "1")
    options.add_session_config_entry("session.disable_quant_qdq", str(int(int8_in_float)))
    providers = ["CPUExecutionProvider"]
    session = call_onnxruntime(
        "load", ort.InferenceSession, model, options, providers, enable_fallback=0
    )
    session.disable_fallback()
    names = [output.name for output in session.get_outputs()]

    def run(inputs: Arrays) -> Arrays:
        return dict(zip(names, call_onnxruntime("run", session.run, names, inputs), strict=True))

    return run


def call_onnxruntime(verb: str, function: Callable[..., Any], *args: Any, **more: Any) -> Any:
    try:
        return function(*args, **more)
    except Exception as error:  # Its exceptions share no base class.
        raise FrcnnError(f"ONNX Runtime cannot {verb} the model: {first_line(error)}.") from error
