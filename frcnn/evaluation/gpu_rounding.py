"""Opens a model for measuring, so that a CPU gives what the model's precision really would."""

import onnx

from frcnn.core.spec import ModelSpec
from frcnn.runtime.backends.choose import runs_on_cpu
from frcnn.runtime.backends.cpu.backend import HostBackend
from frcnn.runtime.backends.cpu.onnx_runtime import cpu_runner
from frcnn.runtime.detector import Detector
from frcnn.runtime.graphs.adapt import adapt_for_cpu
from frcnn.runtime.graphs.editing import copy_of
from frcnn.runtime.graphs.halves import has_halves
from frcnn.runtime.model_files import EngineFile, OnnxFile


def detector_rounding_as_gpu(model: OnnxFile | EngineFile, device: str = "auto") -> Detector:
    """As `Detector`, but on a CPU a graph with halves in it is rounded as a GPU would round it."""
    if isinstance(model, OnnxFile) and runs_on_cpu(model, device):
        graph = onnx.load_from_string(model.data)
        if has_halves(graph):
            return Detector.from_backend(backend_rounding_as_gpu(graph, model.spec))
    return Detector(model, device)


def backend_rounding_as_gpu(graph: onnx.ModelProto, spec: ModelSpec) -> HostBackend:
    data = adapt_for_cpu(copy_of(graph), round_as_gpu=True)
    runner = cpu_runner(data, int8_in_float=spec.target == "gpu")
    return HostBackend(spec, "onnxruntime-cpu-half", runner)
