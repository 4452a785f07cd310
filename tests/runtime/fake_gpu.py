"""A GPU made of host memory. It shows that calls come in a valid order on valid addresses, and
that all is freed. It says nothing of a real GPU's results, timing or concurrency."""

import ctypes
import itertools
import subprocess
import threading

import numpy as np
from cuda.bindings import driver

from frcnn.runtime.backends.cuda.kernel import SOURCE

_LOOP = """
int job_size(void) { return sizeof(Job); }
void launch(const Job *job, int rows, int columns) {
    for (int row = 0; row < rows && row < job->padded_height; row++)
        for (int column = 0; column < columns && column < job->padded_width; column++)
            write_pixel(job, row, column);
}
"""
_MAKES = {
    "cuDevicePrimaryCtxRetain": "cuDevicePrimaryCtxRelease",
    "cuStreamCreate": "cuStreamDestroy",
    "cuEventCreate": "cuEventDestroy",
    "cuModuleLoadData": "cuModuleUnload",
    "cuMemAlloc": "cuMemFree",
    "cuMemHostAlloc": "cuMemFreeHost",
    "cuStreamEndCapture": "cuGraphDestroy",
    "cuGraphInstantiate": "cuGraphExecDestroy",
}
_NEED_NO_CONTEXT = ("cuInit", "cuDevice", "cuCtxPush")
_OK = driver.CUresult.CUDA_SUCCESS


def compile_as_c(folder):
    library = folder / "kernel.so"
    command = ["cc", "-xc", "-O2", "-ffp-contract=off", "-shared", "-fPIC", "-o", library, "-"]
    subprocess.run(command, input=SOURCE.read_text() + _LOOP, text=True, check=True)
    return ctypes.CDLL(str(library))


def view(address, layout):
    size = int(np.prod(layout.shape)) * np.dtype(layout.dtype).itemsize
    return np.frombuffer((ctypes.c_char * size).from_address(address), layout.dtype).reshape(
        layout.shape
    )


class FakeDriver:
    """Stands in for `cuda.bindings.driver`. The call numbered `fail_at` reports an error."""

    def __init__(self, kernel):
        self.kernel, self.calls, self.live, self.fail_at = kernel, [], {}, None
        self.capturing, self.architecture, self.count = None, 87, 1
        self.waits = []
        """Each (consumer, producer) pair of streams that an event has ordered."""
        self._recorded_on = {}
        self._handles = itertools.count(0x100)
        self._thread = threading.local()
        self._checked = set()

    @property
    def depth(self):
        """How many contexts the calling thread has pushed."""
        return getattr(self._thread, "depth", 0)

    def count_live(self, made_by):
        return [name for name, _ in self.live.values()].count(made_by)

    def queue(self, work):
        """Do `work` now, or add it to the graph that is being captured."""
        work() if self.capturing is None else self.capturing.append(work)

    def __getattr__(self, name):
        real = getattr(driver, name)
        return (lambda *args: self._call(name, real, args)) if name.startswith("cu") else real

    def _call(self, name, real, args):
        if name not in self._checked:
            # The real binding checks its arguments' types before it finds that there is no driver.
            try:
                real(*args)
            except (TypeError, AttributeError, OverflowError):
                raise
            except Exception:
                self._checked.add(name)
        depth = self.depth
        assert depth or name.startswith(_NEED_NO_CONTEXT), f"{name} with no current context"
        if name in _MAKES.values():
            handle = 0 if name.endswith("Release") else args[0]
            assert _MAKES[self.live.pop(handle)[0]] == name
        elif name != "cuCtxPopCurrent":
            self.calls.append(name)
            if len(self.calls) == self.fail_at:
                if name == "cuStreamEndCapture":
                    self.capturing = None
                return driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None
        self._thread.depth = depth + (name == "cuCtxPushCurrent") - (name == "cuCtxPopCurrent")
        return _OK, *self._perform(name, args)

    def _perform(self, name, args):
        if name in _MAKES:
            return [self._make(name, args)]
        if name.startswith("cuMemcpy"):
            self.check_range(args[0], args[2])
            self.check_range(args[1], args[2])
            ctypes.memmove(*args[:3])
        elif name == "cuLaunchKernel":
            job = ctypes.c_void_p.from_address(args[9])
            self.kernel.launch(job, args[2] * args[5], args[1] * args[4])
        elif name == "cuEventRecord":
            self._recorded_on[args[0]] = args[1]
        elif name == "cuStreamWaitEvent":
            self.waits.append((args[0], self._recorded_on[args[1]]))
        elif name == "cuDeviceGetAttribute":
            return [divmod(self.architecture, 10)["MINOR" in args[0].name]]
        elif name == "cuStreamBeginCapture":
            self.capturing = []
        elif name == "cuGraphLaunch":
            for work in self.live[args[0]][1]:
                work()
        return {
            "cuDeviceGetCount": [self.count],
            "cuDeviceGet": [0],
            "cuDeviceGetName": [b"Fake\0  "],
            "cuModuleGetFunction": [1],
            "cuPointerGetAttribute": [self.count - 1],
            "cuEventElapsedTime": [1.0],
            "cuMemGetInfo": [1, 2],
        }.get(name, [])

    def _make(self, name, args):
        handle, content = 0 if name.endswith("Retain") else next(self._handles), None
        if name.startswith("cuMem"):
            block = np.full(args[0] + 256, 0xAB, np.uint8)
            content = block[-block.ctypes.data % 256 :][: args[0]]
            handle = content.ctypes.data
        elif name == "cuStreamEndCapture":
            content, self.capturing = self.capturing, None
        elif name == "cuGraphInstantiate":
            content = self.live[args[0]][1]
        self.live[handle] = name, content
        return handle

    def check_range(self, address, size):
        blocks = [
            (a, x.size) for a, (name, x) in list(self.live.items()) if name.startswith("cuMem")
        ]
        assert any(start <= address and address + size <= start + n for start, n in blocks)
