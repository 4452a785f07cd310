"""Runs our PyTorch model behind a `Detector`, with no export."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import numpy as np
import torch

from frcnn.core.contract import Arrays, input_types, output_types
from frcnn.core.errors import FrcnnError
from frcnn.core.spec import Precision
from frcnn.models.faster_rcnn import FasterRCNN
from frcnn.models.freeze import freeze, with_fixed_shapes
from frcnn.runtime.backends.choose import GPU_BATCH, parse_device
from frcnn.runtime.backends.cpu.backend import HostBackend
from frcnn.runtime.backends.cuda.backend import GpuBackend
from frcnn.runtime.backends.cuda.buffers import DeviceTensor, DeviceTensors
from frcnn.runtime.backends.cuda.driver import Gpu
from frcnn.runtime.backends.cuda.network import Graphs, Launch
from frcnn.runtime.detector import Detector
from frcnn.runtime.model_files import check_batch


def torch_detector(
    model: FasterRCNN,
    *,
    device: str = "auto",
    precision: Precision = "fp32",
    max_batch: int | None = None,
) -> Detector:
    """A `Detector` on a copy of `model`."""
    index = parse_device(device)
    on_cpu = index is None or (device == "auto" and not torch.cuda.is_available())
    if precision == "int8" or (on_cpu and precision == "fp16"):
        raise FrcnnError(f"PyTorch does not run {precision} on this device: export the model.")
    ours = freeze(model, precision)
    batch = check_batch(max_batch or (1 if on_cpu else GPU_BATCH))
    if index is None or on_cpu:
        ours.cpu()
        return Detector.from_backend(HostBackend(ours.spec, "torch-cpu", _runner(ours), batch))
    ours = with_fixed_shapes(ours)
    backend = GpuBackend(ours.spec, index, batch, lambda *on: TorchNetwork(ours, *on))
    return Detector.from_backend(backend)


def _runner(model: FasterRCNN) -> Callable[[Arrays], Arrays]:
    @torch.no_grad()
    def run(inputs: Arrays) -> Arrays:
        outputs = model(*map(torch.from_numpy, inputs.values()))
        return {name: getattr(outputs, name).numpy() for name in output_types(model.spec)}

    return run


class TorchNetwork:
    """The model as CUDA graphs that share one memory pool. PyTorch's allocator has to know of a
    capture, so PyTorch makes it."""

    name = "torch-cuda"
    graphs = Graphs.PERMANENT  # Resetting one frees the cuBLAS workspace that all of them use.

    def __init__(self, model: FasterRCNN, gpu: Gpu, stream: int, owner: ExitStack) -> None:
        if not torch.cuda.is_available():
            raise FrcnnError(f"This PyTorch ({torch.__version__}) cannot use the GPU.")
        self._device = torch.device("cuda", gpu.index)
        half = model.spec.precision == "fp16"
        self._format = torch.channels_last if half else torch.contiguous_format
        self._model = model.to(self._device, memory_format=self._format)  # type: ignore[call-overload]
        owner.callback(delattr, self, "_model")
        torch.cuda.synchronize(self._device)
        self._stream = torch.cuda.ExternalStream(stream, self._device)
        # Not ours: PyTorch ties cached memory to a stream, and ours ends with the detector.
        self._side_stream = torch.cuda.Stream(self._device)  # type: ignore[no-untyped-call]
        self._pool = torch.cuda.graph_pool_handle()

    def run(self, tensors: DeviceTensors) -> None:
        with self._on_side_stream():
            self._forward(self._views(tensors))

    def capture(self, tensors: DeviceTensors, owner: ExitStack) -> Launch:
        views, graph = self._views(tensors), torch.cuda.CUDAGraph()
        owner.callback(graph.reset)
        with self._on_side_stream():
            self._forward(views)  # cuDNN and cuBLAS set up each thread, which cannot be captured.
            mode = "thread_local"
            with torch.cuda.graph(graph, self._pool, self._side_stream, capture_error_mode=mode):
                self._forward(views)

        def launch() -> None:
            with torch.cuda.stream(self._stream):
                graph.replay()

        return launch

    @contextmanager
    def _on_side_stream(self) -> Iterator[None]:
        """What is queued inside takes its turn as if it were on our own stream."""
        self._side_stream.wait_stream(self._stream)
        try:
            with (
                torch.no_grad(),
                torch.cuda.stream(self._side_stream),
                torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False),
            ):
                yield
        finally:
            self._stream.wait_stream(self._side_stream)

    def _forward(self, views: dict[str, torch.Tensor]) -> None:
        images = views["images"].contiguous(memory_format=self._format)
        others = {name: views[name] for name in input_types(self._model.spec) if name != "images"}
        outputs = self._model(images, **others)
        for name in output_types(self._model.spec):
            views[name].copy_(getattr(outputs, name))

    def _views(self, tensors: DeviceTensors) -> dict[str, torch.Tensor]:
        return {name: self._view(tensor) for name, tensor in tensors.items()}

    def _view(self, tensor: DeviceTensor) -> torch.Tensor:
        interface = {
            "data": (tensor.address, False),
            "shape": tensor.type.shape,
            "typestr": np.dtype(tensor.type.dtype).str,
            "version": 2,
        }
        memory = SimpleNamespace(__cuda_array_interface__=interface)
        return torch.as_tensor(memory, device=self._device)
