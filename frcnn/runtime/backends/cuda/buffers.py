"""The memory that a GPU backend reuses from call to call."""

import math
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from frcnn.core.contract import Arrays, TensorType, input_types, output_types, tensor_types
from frcnn.core.spec import ModelSpec, Size
from frcnn.media.device_arrays import DeviceArray
from frcnn.runtime.backends.cuda.driver import Gpu, call

_ALIGNMENT = 256  # TensorRT's rule for every tensor.


class DeviceTensor(NamedTuple):
    address: int
    type: TensorType
    is_input: bool

    def address_of(self, image: int) -> int:
        """Where that image of the batch starts."""
        return self.address + image * _bytes(self.type) // self.type.shape[0]


DeviceTensors = dict[str, DeviceTensor]
AnyArray = NDArray[Any] | DeviceArray


def pixels_of(tensors: DeviceTensors) -> tuple[str, tuple[int, ...]]:
    """The name and shape of the first input, from which all other shapes follow."""
    name, tensor = next(iter(tensors.items()))
    return name, tensor.type.shape


def _bytes(kind: TensorType) -> int:
    return math.prod(kind.shape) * np.dtype(kind.dtype).itemsize


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


class NetworkBuffers:
    """The network's inputs and outputs, sized for the largest batch, at addresses that never move.

    The results lie side by side, so that one copy brings them all to the host.
    """

    def __init__(self, gpu: Gpu, spec: ModelSpec, max_batch: int, owner: ExitStack) -> None:
        self._spec = spec
        largest = tensor_types(spec, max_batch, spec.largest_fed_size())
        self._offsets: dict[str, int] = {}
        end = 0
        pixels, *other_inputs = input_types(spec)
        for name in (*output_types(spec), *other_inputs, pixels):
            self._offsets[name] = end
            end += _aligned(_bytes(largest[name]))
        self._device = gpu.allocate(end, owner)
        self._host = gpu.allocate_pinned(self._offsets[pixels], owner)

    def tensors(self, batch: int, fed_size: Size) -> DeviceTensors:
        inputs = input_types(self._spec, batch, fed_size)
        return {
            name: DeviceTensor(self._device + self._offsets[name], kind, name in inputs)
            for name, kind in (inputs | output_types(self._spec, batch)).items()
        }

    def upload(self, name: str, values: NDArray[np.int32], stream: int) -> None:
        start = self._offsets[name]
        staged = self._host[start : start + values.nbytes]
        staged.view(values.dtype)[:] = values.ravel()
        call("cuMemcpyHtoDAsync", self._device + start, staged.ctypes.data, staged.size, stream)

    def start_download(self, tensors: DeviceTensors, names: Sequence[str], stream: int) -> None:
        start = self._offsets[names[0]]
        size = self._offsets[names[-1]] + _bytes(tensors[names[-1]].type) - start
        call(
            "cuMemcpyDtoHAsync", self._host[start:].ctypes.data, self._device + start, size, stream
        )

    def finish_download(self, tensors: DeviceTensors, names: Sequence[str], stream: int) -> Arrays:
        call("cuStreamSynchronize", stream)
        return {
            name: np.ndarray(*tensors[name].type, self._host.data, self._offsets[name]).copy()
            for name in names
        }

    def download_rows(
        self, tensors: DeviceTensors, name: str, rows: int, stream: int
    ) -> NDArray[np.float32]:
        """Only each image's first `rows`. A hundred detections' keypoint maps take 21 MB."""
        tensor = tensors[name]
        wanted = np.ndarray(*tensor.type, self._host.data, self._offsets[name])[:, :rows]
        for i, own in enumerate(wanted if rows else ()):
            call("cuMemcpyDtoHAsync", own.ctypes.data, tensor.address_of(i), own.nbytes, stream)
        call("cuStreamSynchronize", stream)
        return wanted.copy()


class Lane:
    """What one call needs to upload its frames: pinned memory, GPU memory and a stream."""

    def __init__(self, gpu: Gpu, owner: ExitStack) -> None:
        self._gpu = gpu
        self.stream = gpu.stream(owner)
        self._memory = owner.enter_context(ExitStack())
        self._capacity = 0

    def shortfall(self, arrays: Iterable[AnyArray]) -> int:
        """The capacity to `grow` to before `upload`, or 0 if there is room."""
        size = sum(_aligned(array.nbytes) for array in arrays if isinstance(array, np.ndarray))
        return max(size, self._capacity * 3 // 2) if size > self._capacity else 0

    def grow(self, capacity: int) -> None:
        self._capacity = 0
        self._memory.close()
        self._host = self._gpu.allocate_pinned(capacity, self._memory)
        self._device = self._gpu.allocate(capacity, self._memory)
        self._capacity = capacity

    def upload(self, groups: Sequence[Sequence[AnyArray]]) -> list[list[DeviceArray]]:
        """Start each host array on its way. Those that are on the GPU stay where they are."""
        start = 0

        def send(array: AnyArray) -> DeviceArray:
            nonlocal start
            if isinstance(array, DeviceArray):
                return array
            staged = np.ndarray(array.shape, array.dtype, self._host.data, start)
            np.copyto(staged, array)
            address, start = self._device + start, start + _aligned(staged.nbytes)
            call("cuMemcpyHtoDAsync", address, staged.ctypes.data, staged.nbytes, self.stream)
            kind = staged.dtype.name
            return DeviceArray(address, staged.shape, staged.strides, kind, self.stream, None)

        return [list(map(send, group)) for group in groups]
