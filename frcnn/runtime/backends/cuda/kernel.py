"""Compiles and launches the pre-processing kernel."""

import ctypes
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

from frcnn.core.errors import FrcnnError
from frcnn.core.files import CacheEntry
from frcnn.core.spec import Transform
from frcnn.media.device_arrays import DeviceArray
from frcnn.media.images import Frame
from frcnn.runtime.backends.cuda.driver import Gpu, call
from frcnn.runtime.byte_resizes import Table, tables
from frcnn.runtime.preprocess import gain_and_bias

SOURCE = Path(__file__).with_name("preprocess.cu")
_BLOCK_WIDTH, _BLOCK_HEIGHT = 32, 8
_METHODS = ("float", "pillow", "opencv", "only copy")


class Job(ctypes.Structure):
    _fields_ = (
        ("pixels", ctypes.c_void_p),
        ("image", ctypes.c_void_p),
        ("size", ctypes.c_void_p),
        ("tables", ctypes.c_void_p * 2),
        ("strides", ctypes.c_int64 * 2),
        ("band_offsets", ctypes.c_int64 * 4),
        ("original", ctypes.c_int * 2),
        ("resized", ctypes.c_int * 2),
        ("padded", ctypes.c_int * 2),
        ("channels", ctypes.c_int),
        ("is_16_bit", ctypes.c_int),
        ("taps", ctypes.c_int * 2),
        ("method", ctypes.c_int),
        ("gain", ctypes.c_float * 4),
        ("bias", ctypes.c_float * 4),
    )


def tables_for(frame: Frame, transform: Transform) -> tuple[Table, ...]:
    """What the kernel needs on the GPU besides the frame: nothing, for a resize in float."""
    if transform.filter == "float":
        return ()
    return tables(frame.size, transform.resized(frame.size), transform.filter)


def make_job(
    frame: Frame, on_gpu: Sequence[DeviceArray], transform: Transform, image: int, size: int
) -> Job:
    """The kernel's argument. It writes the network's inputs at the addresses `image` and `size`.

    `on_gpu` has the frame's pixels, and then its `tables_for`.
    """
    pixels, *own_tables = on_gpu
    job = make_copying_job(frame, pixels, image)
    resized = transform.resized(frame.size)
    job.size, job.resized, job.padded = size, resized, transform.padded(resized)
    job.gain, job.bias = _normalisation(transform, 255 if own_tables else frame.white)
    job.tables = tuple(table.address for table in own_tables)
    job.taps = tuple(table.shape[1] - 1 for table in own_tables)
    job.method = _METHODS.index(transform.filter)
    return job


def make_copying_job(frame: Frame, on_gpu: DeviceArray, image: int) -> Job:
    """For a standalone graph, which wants the frame's own bytes at the address `image`."""
    band_stride = on_gpu.strides[2] if len(on_gpu.strides) == 3 else 0
    return Job(
        pixels=on_gpu.address,
        image=image,
        strides=on_gpu.strides[:2],
        band_offsets=tuple(band * band_stride for band in frame.bands),
        original=frame.size,
        padded=frame.size,
        channels=len(frame.bands),
        is_16_bit=frame.white > 255,
        method=_METHODS.index("only copy"),
    )


@cache
def _normalisation(transform: Transform, white: int) -> list[tuple[float, ...]]:
    return [tuple(values.tolist()) for values in gain_and_bias(transform, white)]


def nvrtc_version() -> tuple[int, ...]:
    try:
        from cuda.bindings import nvrtc

        return tuple(nvrtc.nvrtcVersion()[1:])
    except Exception as error:  # What a missing library raises differs between versions.
        raise FrcnnError("NVRTC is not installed: frcnn info says what to install.") from error


def compile_kernel(architecture: int) -> bytes:
    """Machine code for a GPU of that compute capability (87 for Orin), cached on disk."""
    version = nvrtc_version()
    from cuda.bindings import nvrtc

    def check(status: Any, *results: Any) -> Any:
        if int(status):
            raise FrcnnError(f"NVRTC cannot compile for sm_{architecture}: {status.name}.")
        return results[0] if results else None

    source = SOURCE.read_bytes()
    # A fused multiply-add rounds once where the CPU rounds twice.
    options = [f"--gpu-architecture=sm_{architecture}".encode(), b"--fmad=false"]
    stored = CacheEntry("kernels", source, options, version)
    if code := stored.read():
        return code
    program = check(*nvrtc.nvrtcCreateProgram(source, SOURCE.name.encode(), 0, [], []))
    try:
        check(*nvrtc.nvrtcCompileProgram(program, len(options), options))
        buffer = bytearray(check(*nvrtc.nvrtcGetCUBINSize(program)))
        check(*nvrtc.nvrtcGetCUBIN(program, buffer))
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    stored.write(bytes(buffer))
    return bytes(buffer)


class Kernel:
    def __init__(self, gpu: Gpu, owner: ExitStack) -> None:
        code = compile_kernel(gpu.architecture)
        module = gpu.create(owner, "cuModuleLoadData", "cuModuleUnload", code)
        self._function = call("cuModuleGetFunction", module, b"preprocess")

    def launch(self, job: Job, stream: int) -> None:
        height, width = job.padded
        grid = (-(-width // _BLOCK_WIDTH), -(-height // _BLOCK_HEIGHT), 1)
        block = (_BLOCK_WIDTH, _BLOCK_HEIGHT, 1)
        arguments = (ctypes.c_void_p * 1)(ctypes.addressof(job))
        pointer = ctypes.addressof(arguments)
        call("cuLaunchKernel", self._function, *grid, *block, 0, stream, pointer, 0)
