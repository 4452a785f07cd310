"""Runs an engine, with TensorRT 10.3 to 11 or TensorRT for RTX."""

import importlib.util
import logging
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from typing import Any

from frcnn.runtime.contract import INPUTS
from frcnn.runtime.cuda.buffers import Tensors
from frcnn.runtime.cuda.driver import Gpu
from frcnn.runtime.errors import FrcnnError, install_hint, require
from frcnn.runtime.files import CacheEntry
from frcnn.runtime.model_files import REBUILD, EngineFile

LIBRARIES = {"tensorrt": "tensorrt", "tensorrt_rtx": "rtx"}
"""Module names, in order of preference, and the extras that install them."""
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
    rebuild = REBUILD.format(engine.path)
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


class TensorRtNetwork:
    """Each input shape gets its own context and CUDA graph. All share one block of activations."""

    def __init__(self, trt: Any, file: EngineFile, gpu: Gpu, stream: int, owner: ExitStack) -> None:
        self.name = file.info.library.replace("_", "-")
        self._gpu, self._stream, self._logger = gpu, stream, logger_for(trt)
        self._rtx = file.info.library == "tensorrt_rtx"
        self._logger.take()
        # Dropped in reverse: TensorRT's objects must not outlive those that made them.
        self._objects: list[Any] = [trt.Runtime(self._logger)]
        owner.callback(self._drop_objects)
        self._objects.append(self._objects[0].deserialize_cuda_engine(file.plan))
        if self._engine is None:
            built_for = f", built for {file.info.gpu}," if file.info.gpu else ""
            raise FrcnnError(
                f"{file.path}{built_for} does not load on this {gpu.name} "
                f"({self._logger.take()}): {REBUILD.format(file.path)}"
            )
        self._activation_bytes = max(self._engine.device_memory_size_v2, 1)
        self._activations = gpu.allocate(self._activation_bytes, owner)
        self._objects.append(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        if self._rtx:
            self._configure_rtx(trt, CacheEntry("rtx", file.info.sha256, gpu.name), owner)

    @property
    def _engine(self) -> Any:
        return self._objects[1]

    def _configure_rtx(self, trt: Any, stored: CacheEntry, owner: ExitStack) -> None:
        """It compiles kernels as shapes arrive, so only it knows when to capture a graph."""
        config = self._engine.create_runtime_config()
        config.set_execution_context_allocation_strategy(self._objects.pop())
        config.cuda_graph_strategy = trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
        kernels = config.create_runtime_cache()
        if blob := stored.read():
            kernels.deserialize(blob)  # It leaves the cache empty if the blob is stale.
        config.set_runtime_cache(kernels)
        self._objects += [kernels, config]
        owner.callback(lambda: stored.write(bytes(self._objects[2].serialize() or b"")))

    def bind(self, tensors: Tensors, owner: ExitStack) -> Callable[[], None]:
        held = [self._engine.create_execution_context(self._objects[-1])]
        owner.callback(held.clear)
        self._check(held[0] is not None, "create an execution context")
        for name, (address, layout) in tensors.items():
            if name in INPUTS:
                self._check(held[0].set_input_shape(name, layout.shape), f"take {layout.shape}")
            self._check(held[0].set_tensor_address(name, address), f"bind {name}")
        held[0].set_device_memory(self._activations, self._activation_bytes)

        def enqueue() -> None:
            self._check(held[0].execute_async_v3(self._stream), "run the engine")

        if self._rtx:
            return enqueue
        enqueue()  # The first run of a shape does set-up that cannot be captured.
        return self._gpu.capture(self._stream, enqueue, owner)

    def _check(self, succeeded: bool, action: str) -> None:
        if not succeeded:
            raise FrcnnError(f"TensorRT cannot {action}: {self._logger.take()}.")

    def _drop_objects(self) -> None:
        while self._objects:
            self._objects.pop()
