"""Picks the backend for a model and a device."""

import importlib.util
import re

import onnx

from frcnn.core.errors import FrcnnError
from frcnn.runtime.backends.base import Backend
from frcnn.runtime.backends.cpu.backend import HostBackend, Runner
from frcnn.runtime.backends.cpu.onnx_runtime import cpu_runner
from frcnn.runtime.backends.cpu.openvino import OpenVinoRunner
from frcnn.runtime.backends.cuda.backend import GpuBackend
from frcnn.runtime.backends.cuda.driver import gpu_names
from frcnn.runtime.backends.cuda.onnx_runtime import CudaNetwork, has_cuda_provider
from frcnn.runtime.backends.cuda.tensorrt import library_for, open_network
from frcnn.runtime.graphs.adapt import adapt_for_cpu
from frcnn.runtime.model_files import EngineFile, OnnxFile, check_batch

GPU_BATCH = 4
"""The default batch on a GPU, for models that are not engines."""


def parse_device(device: str) -> int | None:
    """The index of the GPU that `device` names: None for "cpu", and 0 for "auto"."""
    match = re.fullmatch(r"cpu(?::onnxruntime|:openvino)?|auto|cuda(?::(\d{1,3}))?", str(device))
    if not match:
        raise FrcnnError(
            "The device must be auto, cpu, cuda, cuda:N, cpu:onnxruntime or cpu:openvino, got "
            f"{device!r}."
        )
    return None if match[0].startswith("cpu") else int(match[1] or 0)


def open_backend(
    model: OnnxFile | EngineFile, device: str, max_batch: int | None, threads: int | None
) -> Backend:
    index = parse_device(device)
    if max_batch is not None:
        check_batch(max_batch)
    if threads is not None and threads not in range(4097):
        raise FrcnnError(f"threads must be a whole number up to 4096, got {threads!r:.20}.")
    if isinstance(model, EngineFile):
        if index is None:
            raise FrcnnError(
                f"{model.path} is an engine, and needs a GPU: on a CPU, run its .onnx."
            )
        trt, built = library_for(model), model.info.max_batch
        if max_batch and max_batch > built:
            raise FrcnnError(
                f"{model.path} takes batches of up to {built}, not {max_batch}: "
                f"build it with --max-batch {max_batch}."
            )
        return GpuBackend(
            model.spec, index, max_batch or built, lambda *on: open_network(trt, model, *on)
        )
    if index is None or runs_on_cpu(model, device):
        name, runner = _cpu_runner(model, device, threads)
        return HostBackend(model.spec, name, runner, max_batch or 1)
    if model.spec.target == "cpu":
        raise FrcnnError("The model was exported with --target cpu: for a GPU, export it without.")
    return GpuBackend(
        model.spec, index, max_batch or GPU_BATCH, lambda *on: CudaNetwork(model, *on)
    )


def runs_on_cpu(model: OnnxFile | EngineFile, device: str) -> bool:
    """Where `device` puts the model on this machine."""
    if device != "auto":
        return parse_device(device) is None
    return isinstance(model, OnnxFile) and (model.spec.target == "cpu" or not can_run_onnx_on_gpu())


def can_run_onnx_on_gpu() -> bool:
    """Whether this machine has both a GPU and onnxruntime-gpu."""
    return has_cuda_provider() and bool(gpu_names())


def _cpu_runner(model: OnnxFile, device: str, threads: int | None) -> tuple[str, Runner]:
    prefers_openvino = model.spec.target == "cpu" and importlib.util.find_spec("openvino")
    if device == "cpu:openvino" and model.spec.target != "cpu":
        raise FrcnnError("OpenVINO runs models that were exported with --target cpu.")
    if device == "cpu:openvino" or (prefers_openvino and device != "cpu:onnxruntime"):
        return "openvino-cpu", OpenVinoRunner(model, threads)
    data = model.data
    if model.spec.target == "gpu":
        data = adapt_for_cpu(onnx.load_from_string(data))
    return "onnxruntime-cpu", cpu_runner(data, threads)
