"""Describes an array that is already on a GPU, from DLPack or `__cuda_array_interface__`."""

import ctypes
import itertools
import sys
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from frcnn.core.errors import FrcnnError, first_line

_DLPACK_CUDA, _DLPACK_MANAGED = 2, 13
_LEGACY_STREAM = 1


@dataclass(frozen=True)
class DeviceArray:
    """`strides` are in bytes. The data is ready once the work queued on `stream` is done."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    stream: int
    owner: object

    def __getitem__(self, window: tuple[slice, slice]) -> "DeviceArray":
        """Some rows and columns, which must lie inside it, with no copy."""
        offset = sum(part.start * step for part, step in zip(window, self.strides, strict=False))
        shape = (*(part.stop - part.start for part in window), *self.shape[2:])
        return replace(self, address=self.address + offset, shape=shape)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def is_on_gpu(array: Any) -> bool:
    return _has_gpu_dlpack(array) or hasattr(array, "__cuda_array_interface__")


def gpu_index(array: Any) -> int | None:
    """Which GPU the array is on, if it says."""
    kind, index = array.__dlpack_device__() if _has_gpu_dlpack(array) else (None, None)
    return index if kind == _DLPACK_CUDA else None


def describe(array: Any, stream: int) -> DeviceArray:
    """Call this on the thread that handed the array over, with the array's GPU current.

    DLPack then makes `stream` wait for that thread's current stream, whichever library owns it.
    """
    # DLPack first: PyTorch's array interface does not say which stream is writing the data.
    if _has_gpu_dlpack(array):
        return _from_dlpack(array, stream)
    interface = array.__cuda_array_interface__
    shape, item = tuple(interface["shape"]), np.dtype(interface["typestr"])
    steps = tuple(interface.get("strides") or _dense(shape, item.itemsize))
    producer = interface.get("stream") or _LEGACY_STREAM
    return DeviceArray(interface["data"][0], shape, steps, item.name, producer, array)


def with_this_threads_stream(frames: Iterable[Any], device: str) -> Iterator[Any]:
    """`frames`, for another thread to read. PyTorch code in a generator keeps this one's stream."""
    torch = sys.modules.get("torch")
    if device == "cpu" or not (torch and torch.cuda.is_initialized()):
        return iter(frames)
    stream = torch.cuda.current_stream(device)

    def switch_stream() -> Iterator[Any]:
        torch.cuda.set_stream(stream)
        yield from ()

    return itertools.chain(switch_stream(), frames)


def _from_dlpack(array: Any, stream: int) -> DeviceArray:
    torch = sys.modules.get("torch")
    # PyTorch keeps its own note of the current GPU, and exports only that one's tensors.
    with torch.cuda.device_of(array) if torch and torch.is_tensor(array) else nullcontext():
        try:
            # The capsule is never marked as used, so it frees the tensor when it is dropped.
            capsule = array.__dlpack__(stream=stream)
        except BufferError as error:
            raise FrcnnError(f"Cannot read the image on the GPU: {first_line(error)}.") from error
    tensor = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    shape, size = tuple(tensor.shape[: tensor.ndim]), tensor.bits // 8
    steps = tuple(s * size for s in tensor.strides[: tensor.ndim]) if tensor.strides else None
    dtype = {0: "int", 1: "uint"}.get(tensor.code, "float") + str(tensor.bits)
    address = (tensor.data or 0) + tensor.byte_offset
    return DeviceArray(address, shape, steps or _dense(shape, size), dtype, stream, capsule)


def _has_gpu_dlpack(array: Any) -> bool:
    on_gpu = (_DLPACK_CUDA, _DLPACK_MANAGED)
    return hasattr(array, "__dlpack_device__") and array.__dlpack_device__()[0] in on_gpu


def _dense(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * int(np.prod(shape[i + 1 :])) for i in range(len(shape)))
