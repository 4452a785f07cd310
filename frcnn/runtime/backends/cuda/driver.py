"""The CUDA driver, with errors as exceptions and every resource tied to an `ExitStack`."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from frcnn.core.errors import FrcnnError, install_hint


def bindings() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise FrcnnError(
            f"A GPU needs cuda-bindings: {install_hint('tensorrt')}, or see frcnn info."
        ) from error
    return driver


def call(function: str, *args: Any) -> Any:
    """Call a driver function, and return its one result if it has one."""
    status, *results = getattr(bindings(), function)(*args)
    if int(status):
        raise FrcnnError(f"CUDA failed in {function}: {status.name}.")
    return results[0] if results else None


def gpu_count() -> int:
    """How many GPUs there are. With none, the error says why."""
    bindings()
    try:
        call("cuInit", 0)
    except FrcnnError as error:
        raise FrcnnError(f"No NVIDIA GPU can be used. {error}") from error
    except Exception as error:  # What a missing library raises differs between versions.
        raise FrcnnError(
            "No NVIDIA GPU can be used: the NVIDIA driver is not installed, or this container "
            "was started without --gpus."
        ) from error
    return int(call("cuDeviceGetCount"))


def gpu_names() -> list[str]:
    """The names of the usable GPUs, if any."""
    try:
        return [_name(call("cuDeviceGet", index)) for index in range(gpu_count())]
    except FrcnnError:
        return []


def _name(device: Any) -> str:
    return str(call("cuDeviceGetName", 128, device).split(b"\0")[0].decode())


class Gpu:
    """One GPU's primary context: the one that TensorRT, ONNX Runtime and PyTorch also use.

    Methods need `current()`. What they create lasts until its `owner` closes.
    """

    def __init__(self, index: int, owner: ExitStack) -> None:
        count = gpu_count()
        if index >= count:
            raise FrcnnError(f"There is no GPU cuda:{index}: this machine has {count}.")
        self.index = index
        device = call("cuDeviceGet", index)
        self.name = _name(device)
        attributes = bindings().CUdevice_attribute
        major = attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
        minor = attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR
        self.architecture = int(
            10 * call("cuDeviceGetAttribute", major, device)
            + call("cuDeviceGetAttribute", minor, device)
        )
        self._context = call("cuDevicePrimaryCtxRetain", device)
        owner.callback(_release, "cuDevicePrimaryCtxRelease", device)

    @contextmanager
    def current(self) -> Iterator[None]:
        call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            _release("cuCtxPopCurrent")

    def create(self, owner: ExitStack, make: str, free: str, *args: Any) -> Any:
        handle = call(make, *args)
        owner.callback(_release, free, handle)
        return handle

    def allocate(self, size: int, owner: ExitStack) -> int:
        return int(self.create(owner, "cuMemAlloc", "cuMemFree", size))

    def allocate_pinned(self, size: int, owner: ExitStack) -> NDArray[np.uint8]:
        address = int(self.create(owner, "cuMemHostAlloc", "cuMemFreeHost", size, 0))
        return np.asarray((ctypes.c_uint8 * size).from_address(address), np.uint8)

    def stream(self, owner: ExitStack) -> int:
        flags = int(bindings().CUstream_flags.CU_STREAM_NON_BLOCKING)
        return int(self.create(owner, "cuStreamCreate", "cuStreamDestroy", flags))

    def event(self, owner: ExitStack, *, timing: bool = False) -> Any:
        flags = 0 if timing else int(bindings().CUevent_flags.CU_EVENT_DISABLE_TIMING)
        return self.create(owner, "cuEventCreate", "cuEventDestroy", flags)

    def capture(
        self, stream: int, enqueue: Callable[[], None], owner: ExitStack
    ) -> Callable[[], None]:
        """Record what `enqueue` puts on `stream`, and return a function that replays it."""
        mode = bindings().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        call("cuStreamBeginCapture", stream, mode)
        with ExitStack() as scratch:
            try:
                enqueue()
            finally:
                graph = self.create(scratch, "cuStreamEndCapture", "cuGraphDestroy", stream)
            executable = self.create(owner, "cuGraphInstantiate", "cuGraphExecDestroy", graph, 0)
        return lambda: call("cuGraphLaunch", executable, stream)

    def used_memory(self) -> int:
        """Bytes in use on the whole GPU, by any process."""
        status, free, total = bindings().cuMemGetInfo()
        return 0 if int(status) else int(total - free)


def _release(function: str, *args: Any) -> None:
    # After a fault every call fails, and the first error is the one worth showing.
    with suppress(FrcnnError):
        call(function, *args)
