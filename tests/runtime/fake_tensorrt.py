"""TensorRT for the fake GPU. Whatever the plan, its engine runs an ONNX file on the CPU.

Every name, argument and enum is checked against the installed library, so a wrong call fails.
"""

import functools
import types
import weakref
from types import SimpleNamespace

from frcnn.core.contract import input_types, output_types, pixels_name, tensor_types
from frcnn.export.engine import profile_shapes
from frcnn.runtime.backends.cpu.onnx_runtime import cpu_runner
from frcnn.runtime.model_files import read_model
from tests.helpers import STORED_ONNX
from tests.runtime.fake_gpu import view
from tests.runtime.signatures import Checked, check_call, installed_library


@functools.cache
def _loaded(path):
    model = read_model(path)
    return model.spec, cpu_runner(model.data)


class FakeTensorRt(types.ModuleType):
    """Tests may change `loads`, `profiles` and `tamper`, and read `contexts` and `configs`."""

    def __init__(self, gpu, name):
        super().__init__(name)
        self.real, self.gpu = installed_library(name), gpu
        self.__version__, self.__spec__ = "10.3.0", SimpleNamespace()
        self.loads = True
        self.use(STORED_ONNX)
        self.tamper = lambda outputs, suppressed: None
        self.contexts, self.configs = [], []

    def use(self, path):
        self.spec, self.run = _loaded(path)
        self.profiles = profile_shapes(self.spec, 64)

    def __getattr__(self, name):
        return getattr(self.real, name)

    def Runtime(self, logger):  # noqa: N802
        def load(plan):
            return Checked(self.real.ICudaEngine, _Engine(self)) if self.loads else None

        runtime = Checked(self.real.Runtime, SimpleNamespace(deserialize_cuda_engine=load))
        check_call(self.real.Runtime.__init__, runtime, logger)
        return runtime


class _Engine:
    device_memory_size_v2 = 1000

    def __init__(self, trt):
        self.trt, self.num_optimization_profiles = trt, len(trt.profiles)

    def get_tensor_profile_shape(self, name, profile_index):
        return [self.trt.real.Dims(shape) for shape in self.trt.profiles[profile_index][name]]

    def create_execution_context(self, settings):
        context = _Context(self.trt)
        self.trt.contexts.append(weakref.ref(context))
        return Checked(self.trt.real.IExecutionContext, context)

    def create_runtime_config(self):
        real = self.trt.real
        cache = SimpleNamespace(serialize=lambda: b"kernels")
        cache.deserialize = lambda blob: setattr(config, "cached", blob)
        config = SimpleNamespace(
            create_runtime_cache=lambda: Checked(real.IRuntimeCache, cache),
            set_runtime_cache=lambda cache: True,
            set_execution_context_allocation_strategy=lambda strategy: None,
        )
        self.trt.configs.append(config)
        return Checked(real.IRuntimeConfig, config)


class _Context:
    def __init__(self, trt):
        self.trt, self.active_optimization_profile = trt, 0
        self.shapes, self.addresses, self.memory = {}, {}, None
        self.has_run = self.is_captured = False

    def set_optimization_profile_async(self, profile_index, stream_handle):
        self.active_optimization_profile, self.shapes = profile_index, {}
        return True

    def set_input_shape(self, name, shape):
        assert not self.is_captured, "Changing a captured context corrupts its graph."
        smallest, _, largest = self.trt.profiles[self.active_optimization_profile][name]
        self.shapes[name] = shape
        return all(a <= n <= b for a, n, b in zip(smallest, shape, largest, strict=True))

    def set_tensor_address(self, name, memory):
        self.addresses[name] = memory
        return memory % 256 == 0

    def set_device_memory(self, memory, size):
        self.memory = memory, size

    def execute_async_v3(self, stream_handle):
        gpu, alive = self.trt.gpu, weakref.ref(self)
        assert stream_handle in gpu.live
        self.is_captured = gpu.capturing is not None
        assert self.has_run or not self.is_captured, "A first run cannot be captured."
        self.has_run = True
        gpu.queue(lambda: alive().work())  # A graph that outlives its context fails here.
        return True

    def work(self):
        spec, run, gpu = self.trt.spec, self.trt.run, self.trt.gpu
        gpu.check_range(*self.memory)
        batch, *sides = self.shapes[pixels_name(spec)]
        shapes = tensor_types(spec, batch, sides[:2] if spec.standalone else sides[1:])
        arrays = {name: view(self.addresses[name], shapes[name]) for name in shapes}
        for array in arrays.values():
            gpu.check_range(array.ctypes.data, array.nbytes)
        outputs = run({name: arrays[name] for name in input_types(spec)})
        self.trt.tamper(outputs, arrays.get("suppressed"))
        for name in output_types(spec):
            arrays[name][...] = outputs[name]
