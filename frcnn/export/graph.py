"""The value that an export's stages hand on."""

from dataclasses import dataclass, replace
from functools import cached_property

import onnx

from frcnn.core.spec import METADATA_KEY, ModelSpec, Size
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
