"""OpenVINO, which runs a graph exported for the CPU faster than ONNX Runtime does."""

import functools
import json
import sys
from typing import Any

from frcnn.core.contract import Arrays, input_types, output_types
from frcnn.core.errors import FrcnnError, require
from frcnn.runtime.backends.cpu.backend import Runner
from frcnn.runtime.graphs.pooling import PARTS_KEY
from frcnn.runtime.model_files import OnnxFile


def import_openvino() -> Any:
    """Importing it sends a usage report, unless its telemetry package cannot be imported."""
    hide = "openvino_telemetry" not in sys.modules
    if hide:
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    try:
        return require("openvino", "openvino")
    finally:
        if hide:
            del sys.modules["openvino_telemetry"]


def openvino_runner(model: OnnxFile, threads: int | None = None) -> Runner:
    """One image of the usual size gets a network compiled for just that, which is faster."""
    ov = import_openvino()
    core = ov.Core()
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",  # It would choose bf16 where it can.
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads or 0,
        "ENABLE_CPU_PINNING": False,  # Two detectors would pin themselves to the same cores.
    }
    usual = input_types(model.spec)
    network = core.read_model(model.data)

    @functools.cache
    def request(fixed: bool) -> Any:
        copy = network.clone()
        if fixed:
            copy.reshape({name: kind.shape for name, kind in usual.items()})
            _fuse_pooling(ov, copy, json.loads(model.metadata.get(PARTS_KEY, "[]")))
        return core.compile_model(copy, "CPU", settings).create_infer_request()

    def run(inputs: Arrays) -> Arrays:
        try:
            outputs = request(inputs["images"].shape == usual["images"].shape).infer(
                inputs, share_inputs=True
            )
        except RuntimeError as error:
            reason = str(error).strip().splitlines()[-1]
            raise FrcnnError(
                f"OpenVINO cannot run the model ({reason}): try the device cpu:onnxruntime."
            ) from error
        return {name: outputs[name] for name in output_types(model.spec)}

    return run


def _fuse_pooling(ov: Any, network: Any, names: list[str]) -> None:
    """RoIAlign's many Gathers and MatMuls are one operation here, which ONNX lacks."""
    values = {
        name: value
        for node in network.get_ops()
        for value in node.outputs()
        for name in value.names
    }
    if names and all(name in values for name in names):
        table, rows, weights, sums = (values[name] for name in names)
        if rows.get_partial_shape().is_static:  # It takes nothing else.
            sums.replace(ov.opset13.embedding_bag_packed_sum(table, rows, weights).output(0))
