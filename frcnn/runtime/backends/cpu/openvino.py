"""OpenVINO, which runs a graph exported for the CPU faster than ONNX Runtime does."""

import json
import sys
from collections import deque
from functools import cached_property
from typing import Any

from frcnn.core.contract import Arrays, input_types, output_types, pixels_name
from frcnn.core.errors import FrcnnError, require
from frcnn.runtime.graphs.editing import Shape
from frcnn.runtime.graphs.pooling import PARTS_KEY
from frcnn.runtime.model_files import OnnxFile

_MOST_FIXED = 3
_MEMORY = 200
"""How many runs back a shape counts as still coming."""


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


class OpenVinoRunner:
    """A network that is compiled for one shape is faster than one for all, but takes seconds to
    compile, and has its own copy of the weights. So a few shapes that keep coming get one."""

    def __init__(self, model: OnnxFile, threads: int | None = None) -> None:
        self._ov = import_openvino()
        self._core, self._spec = self._ov.Core(), model.spec
        self._network = self._core.read_model(model.data)
        self._pooling = json.loads(model.metadata.get(PARTS_KEY, "[]"))
        self._settings = {
            "INFERENCE_PRECISION_HINT": "f32",  # It would choose bf16 where it can.
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": threads or 0,
            "ENABLE_CPU_PINNING": False,  # Two detectors would pin themselves to the same cores.
        }
        self._usual = input_types(model.spec)[pixels_name(model.spec)].shape
        self._recent: deque[Shape] = deque(maxlen=_MEMORY)
        self._fixed: dict[Shape, Any] = {}

    def __call__(self, inputs: Arrays) -> Arrays:
        try:
            outputs = self._request_for(inputs).infer(inputs, share_inputs=True)
        except RuntimeError as error:
            reason = str(error).strip().splitlines()[-1]
            raise FrcnnError(
                f"OpenVINO cannot run the model ({reason}): try the device cpu:onnxruntime."
            ) from error
        return {name: outputs[name] for name in output_types(self._spec)}

    def _request_for(self, inputs: Arrays) -> Any:
        shape = inputs[pixels_name(self._spec)].shape
        self._recent.append(shape)
        if shape not in self._fixed and self._recurs(shape) and self._make_room():
            if set(self._recent) <= {*self._fixed, shape}:
                vars(self).pop("_for_any_shape", None)  # It holds as much memory as any other.
            network = self._network.clone()
            network.reshape({name: values.shape for name, values in inputs.items()})
            _fuse_pooling(self._ov, network, self._pooling)
            self._fixed[shape] = self._compile(network)
        return self._fixed.get(shape) or self._for_any_shape

    def _recurs(self, shape: Shape) -> bool:
        """An image of the camera's size, or else of 4:3, is likely to be one of many."""
        return shape == self._usual or list(self._recent)[-12:].count(shape) >= 3

    def _make_room(self) -> bool:
        """Only a shape that has stopped coming loses its network, so mixed photos cannot thrash."""
        for shape in self._fixed.keys() - set(self._recent):
            del self._fixed[shape]
        return len(self._fixed) < _MOST_FIXED

    @cached_property
    def _for_any_shape(self) -> Any:
        return self._compile(self._network)

    def _compile(self, network: Any) -> Any:
        return self._core.compile_model(network, "CPU", self._settings).create_infer_request()


def _fuse_pooling(ov: Any, network: Any, names: list[str]) -> None:
    """RoIAlign's many Gathers and MatMuls are one operation here, which ONNX lacks."""
    values = {
        name: value
        for node in network.get_ops()
        for value in node.outputs()
        for name in value.names
    }
    for own in (names[start : start + 4] for start in range(0, len(names), 4)):
        if all(name in values for name in own):
            table, rows, weights, sums = (values[name] for name in own)
            if rows.get_partial_shape().is_static:  # It takes nothing else.
                sums.replace(ov.opset13.embedding_bag_packed_sum(table, rows, weights).output(0))
