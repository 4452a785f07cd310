"""A GPU made of host memory. It shows that calls come in a valid order on valid addresses, and
that all is freed. It says nothing of a real GPU's results, timing or concurrency."""

import contextlib
import ctypes
import itertools
import subprocess
import threading
from types import SimpleNamespace

import numpy as np
from cuda.bindings import driver

from frcnn.runtime.backends.onnx_runtime import cpu_runner
from frcnn.runtime.contract import INPUTS, OUTPUTS, layouts
from frcnn.runtime.cuda.kernel import SOURCE
from frcnn.runtime.model_files import read_model
from tests.helpers import STORED_ONNX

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
    size = int(np.prod(layout.shape)) * 4
    return np.frombuffer((ctypes.c_char * size).from_address(address), layout.dtype).reshape(
        layout.shape
    )


class FakeDriver:
    """Stands in for `cuda.bindings.driver`. The call numbered `fail_at` reports an error."""

    def __init__(self, kernel):
        self.kernel, self.calls, self.live, self.fail_at = kernel, [], {}, None
        self.capturing = None
        self._handles = itertools.count(0x100)
        self._thread = threading.local()
        self._checked = set()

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
        depth = getattr(self._thread, "depth", 0)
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
        elif name == "cuStreamBeginCapture":
            self.capturing = []
        elif name == "cuGraphLaunch":
            for work in self.live[args[0]][1]:
                work()
        return {
            "cuDeviceGetCount": [1],
            "cuDeviceGet": [0],
            "cuDeviceGetName": [b"Fake\0  "],
            "cuDeviceGetAttribute": [8 if "MAJOR" in getattr((args or [0])[0], "name", "") else 7],
            "cuModuleGetFunction": [1],
            "cuPointerGetAttribute": [0],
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


def fake_tensorrt(gpu, name="tensorrt"):
    """Whatever the plan, its engine runs the stored demo model on the addresses it was given."""
    model = read_model(STORED_ONNX)
    run = cpu_runner(model.data)

    class Context:
        def __init__(self, strategy):
            self.shapes, self.addresses, self.memory = {}, {}, None

        def set_input_shape(self, name, shape):
            self.shapes[name] = shape
            return True

        def set_tensor_address(self, name, address):
            self.addresses[name] = address
            return address % 256 == 0

        def set_device_memory(self, address, size):
            self.memory = address, size

        def execute_async_v3(self, stream):
            assert stream in gpu.live
            self.work() if gpu.capturing is None else gpu.capturing.append(self.work)
            return True

        def work(self):
            gpu.check_range(*self.memory)
            batch, _, *padded = self.shapes["images"]
            arrays = {
                n: view(self.addresses[n], x) for n, x in layouts(model.spec, batch, padded).items()
            }
            for array in arrays.values():
                gpu.check_range(array.ctypes.data, array.nbytes)
            outputs = run({name: arrays[name] for name in INPUTS})
            module.tamper(outputs, arrays["suppressed"])
            for name in OUTPUTS:
                arrays[name][...] = outputs[name]

    class Anything:
        def __getattr__(self, name):
            return lambda *args: b"kernels" if name == "serialize" else Anything()

    engine = SimpleNamespace(
        device_memory_size_v2=1000, create_execution_context=Context, create_runtime_config=Anything
    )
    module = type(contextlib)(name)
    vars(module).update(
        __version__="10.3.0",
        __spec__=SimpleNamespace(),
        ILogger=type("ILogger", (), {}),
        Runtime=lambda logger: SimpleNamespace(deserialize_cuda_engine=lambda plan: module.engine),
        ExecutionContextAllocationStrategy=SimpleNamespace(USER_MANAGED=2),
        CudaGraphStrategy=SimpleNamespace(WHOLE_GRAPH_CAPTURE=1),
        engine=engine,
        tamper=lambda outputs, suppressed: None,
    )
    return module
