"""Runs a graph on a GPU with ONNX Runtime's CUDA provider."""

import importlib.util
import itertools
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, redirect_stdout
from typing import Any

import onnx

from frcnn.core.errors import FrcnnError, install_hint
from frcnn.runtime.backends.cpu.onnx_runtime import call_onnxruntime, import_onnxruntime
from frcnn.runtime.backends.cuda.buffers import DeviceTensors
from frcnn.runtime.backends.cuda.driver import Gpu
from frcnn.runtime.backends.cuda.network import Graphs, Launch
from frcnn.runtime.graphs.adapt import adapt_for_cuda
from frcnn.runtime.model_files import OnnxFile

_CUDA = "CUDAExecutionProvider"
_NO_GRAPH = -1


def has_cuda_provider() -> bool:
    """Whether onnxruntime-gpu is installed. It says yes even with no driver."""
    installed = importlib.util.find_spec("onnxruntime") is not None
    return installed and _CUDA in import_onnxruntime().get_available_providers()


class CudaNetwork:
    """The CUDA provider, on our stream and buffers. It captures a graph for each id it gets."""

    name = "onnxruntime-cuda"
    graphs = Graphs.PERMANENT  # It frees none before its session ends.

    def __init__(self, model: OnnxFile, gpu: Gpu, stream: int, owner: ExitStack) -> None:
        self._ort = import_onnxruntime("cuda")
        if not has_cuda_provider():
            raise FrcnnError(
                f"The installed onnxruntime has no CUDA provider: run pip uninstall onnxruntime, "
                f"and then {install_hint('cuda')}; or build an engine."
            )
        self._gpu = gpu
        self._graph_ids = itertools.count(1)
        # The provider keeps its graphs for each calling thread, so it only ever sees one.
        self._thread = owner.enter_context(ThreadPoolExecutor(1, "frcnn-onnxruntime"))
        self._session: Any = None
        owner.callback(setattr, self, "_session", None)
        with redirect_stdout(sys.stderr):  # It prints what it cannot find.
            self._ort.preload_dlls()
        data = adapt_for_cuda(onnx.load_from_string(model.data))
        try:
            self._session = self._open(data, stream, graphs=True)
        except FrcnnError:  # An operator with no CUDA kernel, in a custom layer, rules out graphs.
            self._session = self._open(data, stream, graphs=False)
        if _CUDA not in self._session.get_providers():
            raise FrcnnError(
                f"ONNX Runtime {self._ort.__version__} could not start its CUDA provider, which "
                f"needs matching CUDA and cuDNN libraries: {install_hint('cuda')}."
            )
        self._session.disable_fallback()

    def _open(self, model: bytes, stream: int, *, graphs: bool) -> Any:
        settings = {
            "device_id": str(self._gpu.index),
            "user_compute_stream": str(stream),
            "enable_cuda_graph": str(int(graphs)),
            "use_tf32": "0",
        }
        providers = [(_CUDA, settings)]
        create = self._ort.InferenceSession
        return self._in_thread("load", create, model, None, providers, enable_fallback=0)

    def run(self, tensors: DeviceTensors) -> None:
        self._bind(tensors, _NO_GRAPH)()

    def capture(self, tensors: DeviceTensors, owner: ExitStack) -> Launch:
        return self._bind(tensors, next(self._graph_ids))

    def _bind(self, tensors: DeviceTensors, graph_id: int) -> Launch:
        binding = self._session.io_binding()
        for name, (address, (shape, dtype), is_input) in tensors.items():
            bind = binding.bind_input if is_input else binding.bind_output
            bind(name, "cuda", self._gpu.index, dtype, shape, address)
        options = self._ort.RunOptions()
        options.add_run_config_entry("gpu_graph_id", str(graph_id))
        return lambda: self._in_thread("run", self._session.run_with_iobinding, binding, options)

    def _in_thread(self, verb: str, function: Callable[..., Any], *args: Any, **more: Any) -> Any:
        def work() -> Any:
            with self._gpu.current():
                return call_onnxruntime(verb, function, *args, **more)

        return self._thread.submit(work).result()
