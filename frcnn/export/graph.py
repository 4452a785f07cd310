"""The value that an export's stages hand on."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import onnx
from onnx import helper

from frcnn.core.contract import tensor_types
from frcnn.core.errors import FrcnnError
from frcnn.core.files import StrPath
from frcnn.core.spec import METADATA_KEY, ModelSpec, Size, size_text
from frcnn.evaluation.gpu_rounding import backend_rounding_as_gpu
from frcnn.runtime.backends.cpu.backend import HostBackend
from frcnn.runtime.graphs.editing import copy_of, set_metadata


@dataclass(frozen=True)
class Graph:
    """No stage changes `proto`: each works on a copy.

    `unproven` lists each (batch, padded size) for which the trace may not hold.
    """

    proto: onnx.ModelProto
    spec: ModelSpec
    unproven: tuple[tuple[int, Size], ...] = ()

    @cached_property
    def backend(self) -> HostBackend:
        """Runs it on the CPU, rounded as its target would round it."""
        return backend_rounding_as_gpu(self.proto, self.spec)

    def copy(self) -> "Graph":
        return replace(self, proto=copy_of(self.proto))

    def with_spec(self, spec: ModelSpec) -> "Graph":
        result = replace(self.copy(), spec=spec)
        set_metadata(result.proto, {METADATA_KEY: spec.to_json()})
        return result


def declare_tensors(graph: onnx.GraphProto, spec: ModelSpec) -> None:
    """Give the inputs and outputs the contract's types and shapes. Others get no shape."""
    is_fixed = spec.image_size if spec.standalone else len(spec.input_sizes()) == 1
    types = tensor_types(spec, "batch", None if is_fixed else ("height", "width"))  # type: ignore[arg-type]
    for value in (*graph.input, *graph.output):
        if value.name in types:
            shape, dtype = types[value.name]
            kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
            value.type.CopyFrom(helper.make_tensor_type_proto(kind, shape))
        else:
            value.type.tensor_type.ClearField("shape")


def fixed_to_camera(path: StrPath, spec: ModelSpec, image_size: Size | None) -> ModelSpec:
    """The spec of an engine for the file at `path`, on that camera if one is given."""
    if spec.target != "gpu":
        raise FrcnnError(f"{path} was exported with --target cpu: export it without, to build it.")
    if image_size is None:
        return spec
    fixed = replace(spec, image_size=(image_size[0], image_size[1]))
    if spec.image_size and spec.largest_fed_size() != fixed.largest_fed_size():
        raise FrcnnError(
            f"{path} is fixed to {size_text(spec.image_size)} images, so it cannot be built for "
            f"{size_text(image_size)}: export it again."
        )
    return fixed
