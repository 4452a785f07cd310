"""Opens a model for measuring, so that a CPU gives what the model's precision really would."""

from frcnn.runtime.backends.choose import runs_on_cpu
from frcnn.runtime.backends.host import HostBackend
from frcnn.runtime.backends.onnx_runtime import cpu_runner
from frcnn.runtime.detector import Detector
from frcnn.runtime.half import widen
from frcnn.runtime.model_files import EngineFile, OnnxFile


def strict_detector(model: OnnxFile | EngineFile, device: str = "auto") -> Detector:
    """As `Detector`, but on a CPU an fp16 graph is rounded to half after every operation."""
    if (
        isinstance(model, OnnxFile)
        and model.spec.precision == "fp16"
        and runs_on_cpu(model, device)
    ):
        runner = cpu_runner(widen(model.data, rounded=True))
        return Detector.from_backend(HostBackend(model.spec, "onnxruntime-cpu-half", runner))
    return Detector(model, device)
