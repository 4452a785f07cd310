"""Describes an array that is already on a GPU, from DLPack or `__cuda_array_interface__`."""

import ctypes
from dataclasses import dataclass
from typing import Any

import numpy as np

_DLPACK_ON_GPU = (2, 13)  # kDLCUDA and kDLCUDAManaged.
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


def describe(array: Any) -> DeviceArray:
    # DLPack first: PyTorch's array interface does not say which stream is writing the data.
    if _has_gpu_dlpack(array):
        # The capsule is never marked as used, so it frees the tensor when it is dropped.
        capsule = array.__dlpack__(stream=_LEGACY_STREAM)
        tensor = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
        shape, size = tuple(tensor.shape[: tensor.ndim]), tensor.bits // 8
        steps = tuple(s * size for s in tensor.strides[: tensor.ndim]) if tensor.strides else None
        kind = {0: "int", 1: "uint"}.get(tensor.code, "float")
        address = (tensor.data or 0) + tensor.byte_offset
        dtype = f"{kind}{tensor.bits}"
        return DeviceArray(
            address, shape, steps or _dense(shape, size), dtype, _LEGACY_STREAM, capsule
        )
    interface = array.__cuda_array_interface__
    shape, item = tuple(interface["shape"]), np.dtype(interface["typestr"])
    steps = tuple(interface.get("strides") or _dense(shape, item.itemsize))
    stream = interface.get("stream") or _LEGACY_STREAM
    return DeviceArray(interface["data"][0], shape, steps, item.name, stream, array)


def _has_gpu_dlpack(array: Any) -> bool:
    return hasattr(array, "__dlpack_device__") and array.__dlpack_device__()[0] in _DLPACK_ON_GPU


def _dense(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * int(np.prod(shape[i + 1 :])) for i in range(len(shape)))
