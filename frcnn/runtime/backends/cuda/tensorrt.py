"""Runs an engine, with TensorRT 10.3 to 11 or TensorRT for RTX."""

import importlib.util
import logging
from contextlib import ExitStack
from functools import cache
from types import SimpleNamespace
from typing import Any

from frcnn.core.errors import FrcnnError, install_hint, require
from frcnn.core.files import CacheEntry
from frcnn.runtime.backends.cuda.buffers import DeviceTensors, pixels_of
from frcnn.runtime.backends.cuda.driver import Gpu
from frcnn.runtime.backends.cuda.network import Graphs, Launch, Network
from frcnn.runtime.model_files import EngineFile, how_to_rebuild

LIBRARIES = {"tensorrt": "tensorrt", "tensorrt_rtx": "rtx"}
"""Module names, in order of preference, and the extras that install them."""
TURING = 75
"""The compute capability of RTX 20 cards, the oldest that TensorRT for RTX runs on."""
log = logging.getLogger(__name__)


def import_tensorrt() -> Any:
    for name, extra in LIBRARIES.items():
        if importlib.util.find_spec(name):
            trt = require(name, extra)
            if name == "tensorrt" and tuple(map(int, trt.__version__.split(".")[:2])) < (10, 3):
                raise FrcnnError(
                    f"TensorRT {trt.__version__} is too old: frcnn needs 10.3 (JetPack 6.1) or "
                    "later."
                )
            return trt
    raise FrcnnError(
        f"TensorRT is not installed: {install_hint('tensorrt')} (frcnn info has the line for a "
        f"Jetson or an RTX card)."
    )


def library_for(engine: EngineFile) -> Any:
    """The library that built `engine`, at the same version."""
    info = engine.info
    built = f"{engine.path} was built with {info.library} {info.version}"
    rebuild = how_to_rebuild(engine.path)
    if not importlib.util.find_spec(info.library):
        raise FrcnnError(f"{built}, which is not installed: install that, or {rebuild}")
    trt = require(info.library, LIBRARIES[info.library])
    if trt.__version__.split(".")[:3] != info.version.split(".")[:3]:
        raise FrcnnError(f"{built}, and this machine has {trt.__version__}: {rebuild}")
    return trt


@cache
def logger_for(trt: Any) -> Any:
    """TensorRT keeps the first logger it gets for the whole process, so there is only one."""

    class Logger(trt.ILogger):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            log.debug("TensorRT: %s", message)
            if int(severity) <= int(trt.ILogger.Severity.ERROR) and len(self.errors) < 8:
                self.errors.append(" ".join(message.split()))

        def take(self) -> str:
            """The first error since the last call, which is usually the cause of the rest."""
            errors, self.errors = self.errors, []
            return errors[0].rstrip(".") if errors else "it gave no reason"

    return Logger()


def open_network(trt: Any, file: EngineFile, gpu: Gpu, stream: int, owner: ExitStack) -> Network:
    kind = RtxNetwork if file.info.library == "tensorrt_rtx" else TensorRtNetwork
    return kind(trt, file, gpu, stream, owner)


class TensorRtNetwork:
    """One context runs any shape plainly. A capture freezes its context, so each graph has its own.

    They never run at once, and so share one block of activations.
    """

    name = "tensorrt"
    graphs = Graphs.EVICTABLE

    def __init__(self, trt: Any, file: EngineFile, gpu: Gpu, stream: int, owner: ExitStack) -> None:
        self._trt, self._file, self._gpu, self._stream = trt, file, gpu, stream
        self._logger = logger_for(trt)
        self._logger.take()
        # TensorRT's objects must not outlive those that made them, and `owner` unwinds in reverse.
        self._runtime = trt.Runtime(self._logger)
        owner.callback(delattr, self, "_runtime")
        self._engine = self._runtime.deserialize_cuda_engine(file.plan)
        owner.callback(delattr, self, "_engine")
        if self._engine is None:
            built_for = f", built for {file.info.gpu}," if file.info.gpu else ""
            raise FrcnnError(
                f"{file.path}{built_for} does not load on this {gpu.name} "
                f"({self._logger.take()}): {how_to_rebuild(file.path)}"
            )
        self._activation_bytes = max(self._engine.device_memory_size_v2, 1)
        self._activations = gpu.allocate(self._activation_bytes, owner)
        self._context_settings = self._configure(owner)
        owner.callback(delattr, self, "_context_settings")
        self._context = self._new_context()
        owner.callback(delattr, self, "_context")
        self._context_tensors: DeviceTensors | None = None

    def run(self, tensors: DeviceTensors) -> None:
        if tensors != self._context_tensors:
            self._context_tensors = None
            self._bind(self._context, tensors)
            self._context_tensors = tensors
        self._enqueue(self._context)

    def capture(self, tensors: DeviceTensors, owner: ExitStack) -> Launch:
        graph = SimpleNamespace(context=self._new_context())
        owner.callback(delattr, graph, "context")
        self._bind(graph.context, tensors)
        self._enqueue(graph.context)  # A context's first run does set-up that cannot be captured.
        return self._gpu.capture(self._stream, lambda: self._enqueue(graph.context), owner)

    def _new_context(self) -> Any:
        context = self._engine.create_execution_context(self._context_settings)
        self._check(context is not None, "create an execution context")
        return context

    def _configure(self, owner: ExitStack) -> Any:
        """What execution contexts are created with."""
        return self._trt.ExecutionContextAllocationStrategy.USER_MANAGED

    def _bind(self, context: Any, tensors: DeviceTensors) -> None:
        profile = self._profile_for(*pixels_of(tensors))
        if context.active_optimization_profile != profile:
            chosen = context.set_optimization_profile_async(profile, self._stream)
            self._check(chosen, f"choose profile {profile}")
        for name, (address, (shape, _), is_input) in tensors.items():
            if is_input:
                self._check(context.set_input_shape(name, shape), f"take {shape}")
            self._check(context.set_tensor_address(name, address), f"bind {name}")
        context.set_device_memory(self._activations, self._activation_bytes)

    def _profile_for(self, name: str, shape: tuple[int, ...]) -> int:
        for profile in range(self._engine.num_optimization_profiles):
            smallest, _, largest = self._engine.get_tensor_profile_shape(name, profile)
            if all(smallest[axis] <= side <= largest[axis] for axis, side in enumerate(shape)):
                return profile
        raise FrcnnError(f"The engine takes no input of shape {shape}: build it again.")

    def _enqueue(self, context: Any) -> None:
        self._check(context.execute_async_v3(self._stream), "run the engine")

    def _check(self, succeeded: bool, action: str) -> None:
        if not succeeded:
            raise FrcnnError(f"TensorRT cannot {action}: {self._logger.take()}.")


class RtxNetwork(TensorRtNetwork):
    """TensorRT for RTX compiles kernels for each new context, and captures its own graphs. So
    there is only the one context."""

    name = "tensorrt-rtx"
    graphs = Graphs.AUTOMATIC

    def __init__(self, trt: Any, file: EngineFile, gpu: Gpu, stream: int, owner: ExitStack) -> None:
        refuse_too_old_for_rtx(gpu)
        if gpu.architecture == TURING and file.info.gpu is None:
            raise FrcnnError(
                f"{file.path} was built with no GPU, and so for RTX 30 cards and later, not for "
                f"this {gpu.name}: {how_to_rebuild(file.path)}"
            )
        super().__init__(trt, file, gpu, stream, owner)

    def _configure(self, owner: ExitStack) -> Any:
        trt = self._trt
        config = self._engine.create_runtime_config()
        config.set_execution_context_allocation_strategy(super()._configure(owner))
        config.cuda_graph_strategy = trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
        # By default it swaps in faster kernels some runs later, and the same image's result shifts.
        config.dynamic_shapes_kernel_specialization_strategy = (
            trt.DynamicShapesKernelSpecializationStrategy.EAGER
        )
        stored = CacheEntry("rtx", self._file.info.sha256, self._gpu.name)
        self._kernel_cache = config.create_runtime_cache()
        owner.callback(delattr, self, "_kernel_cache")
        if blob := stored.read():
            self._kernel_cache.deserialize(blob)  # It stays empty if the blob is stale.
        config.set_runtime_cache(self._kernel_cache)
        owner.callback(lambda: stored.write(bytes(self._kernel_cache.serialize() or b"")))
        return config


def refuse_too_old_for_rtx(gpu: Gpu) -> None:
    if gpu.architecture < TURING:
        raise FrcnnError(
            f"TensorRT for RTX needs an RTX 20 card or later, and this is a {gpu.name}: "
            f"run the ONNX file itself."
        )
