"""The backend for every network that runs on a GPU: upload, kernel, graph, download.

Two calls can be under way at once, so that one's upload overlaps the other's network.
"""

import itertools
import queue
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from frcnn.core.contract import Arrays, detail_types, map_types, result_types, veto_types
from frcnn.core.errors import FrcnnError
from frcnn.core.spec import ModelSpec, size_text
from frcnn.media.device_arrays import DeviceArray, describe, gpu_index
from frcnn.media.images import Frame
from frcnn.runtime.backends.base import Stages, timed
from frcnn.runtime.backends.cuda.buffers import DeviceTensors, Lane, NetworkBuffers
from frcnn.runtime.backends.cuda.driver import Gpu, bindings, call
from frcnn.runtime.backends.cuda.graph_cache import GraphCache
from frcnn.runtime.backends.cuda.kernel import Job, Kernel, make_copying_job, make_job, tables_for
from frcnn.runtime.backends.cuda.network import Network

_STAGES = ("upload", "preprocess", "network", "download")


class GpuBackend:
    lanes = 2

    def __init__(
        self,
        spec: ModelSpec,
        index: int,
        max_batch: int,
        open_network: Callable[[Gpu, int, ExitStack], Network],
    ) -> None:
        self.spec = spec
        self.device = f"cuda:{index}"
        self.max_batch = max_batch
        self.always_details = False
        """Whether to download the details even when no NMS needs finishing."""
        self._results, self._details = list(result_types(spec)), list(detail_types(spec))
        self._computing = threading.Lock()
        self._zeroed: set[str] = set()
        self._lanes: queue.LifoQueue[Lane] = queue.LifoQueue()
        with ExitStack() as context:
            self.gpu = gpu = Gpu(index, context)
            with gpu.current(), ExitStack() as owner:
                self._stream = gpu.stream(owner)
                # Does no work: it only waits for whatever writes the frames that are on the GPU.
                self._arrivals = gpu.stream(owner)
                network = open_network(gpu, self._stream, owner)
                self._graphs = GraphCache(network, owner)
                self._kernel = Kernel(gpu, owner)
                self._buffers = NetworkBuffers(gpu, spec, max_batch, owner)
                self._ready = gpu.event(owner)
                self._marks = [gpu.event(owner, timing=True) for _ in range(len(_STAGES) + 1)]
                for _ in range(self.lanes):
                    self._lanes.put(Lane(gpu, owner))
                self._free = weakref.finalize(self, _free, gpu, owner.pop_all(), context.pop_all())
        self.name = network.name

    def borrow(self, array: Any) -> DeviceArray:
        self._refuse_if_closed()
        self._refuse_other_gpu(gpu_index(array))
        with self.gpu.current(), ExitStack() as scratch:
            described = describe(array, self._arrivals)
            ordinal = bindings().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
            self._refuse_other_gpu(int(call("cuPointerGetAttribute", ordinal, described.address)))
            if described.stream != self._arrivals:
                # Here and now, since its stream may be this thread's own default one.
                _wait_for(described.stream, self._arrivals, self.gpu.event(scratch))
        return replace(described, stream=self._arrivals)

    def prepare(self, frame: Frame) -> Frame:
        if self.spec.standalone and max(frame.size) > max(self.spec.largest_fed_size()):
            raise FrcnnError(
                f"On a GPU, this standalone model has room for sides of "
                f"{self.spec.max_image_side}, and the image is {size_text(frame.size)}: build an "
                f"engine with a larger --max-image-side."
            )
        return frame

    def run(self, batch: Sequence[Frame], vetoes: Arrays | None, stages: Stages | None) -> Arrays:
        lane = self._lanes.get()
        try:
            self._refuse_if_closed()
            with self.gpu.current():
                return self._run(lane, batch, vetoes, stages)
        finally:
            self._lanes.put(lane)

    def _run(
        self,
        lane: Lane,
        batch: Sequence[Frame],
        vetoes: Arrays | None,
        stages: Stages | None,
    ) -> Arrays:
        needs = [
            (x.pixels,) if self.spec.standalone else (x.pixels, *tables_for(x, self.spec.transform))
            for x in batch
        ]
        try:
            if capacity := lane.shortfall(itertools.chain(*needs)):
                with self._computing:  # Allocating would break a capture in the other lane.
                    lane.grow(capacity)
            with timed(stages, "staging"):
                arrays = lane.upload(needs)
            with self._computing:
                return self._compute(batch, arrays, vetoes, stages)
        except BaseException:
            # Nothing may still be reading the lane, or the caller's frames, when they are reused.
            with self._computing:
                for stream in (lane.stream, self._stream):
                    with suppress(FrcnnError):
                        call("cuStreamSynchronize", stream)
            raise

    def _compute(
        self,
        batch: Sequence[Frame],
        arrays: Sequence[Sequence[DeviceArray]],
        vetoes: Arrays | None,
        stages: Stages | None,
    ) -> Arrays:
        stream, marks = self._stream, iter(self._marks)

        def mark() -> None:
            if stages is not None:
                call("cuEventRecord", next(marks), stream)

        tensors = self._buffers.tensors(len(batch), self.spec.fed_size(batch[0].size))
        mark()
        for producer in {array.stream for array in itertools.chain(*arrays)}:
            _wait_for(producer, stream, self._ready)
        self._set_vetoes(vetoes or {})
        mark()
        for i, (frame, own) in enumerate(zip(batch, arrays, strict=True)):
            self._kernel.launch(self._job(frame, own, tensors, i), stream)
        mark()
        self._graphs.launch(tensors)
        mark()
        self._buffers.start_download(tensors, self._results, stream)
        mark()
        outputs = self._buffers.finish_download(tensors, self._results, stream)
        for name in map_types(self.spec):
            rows = int(outputs["count"].max())
            outputs[name] = self._buffers.download_rows(tensors, name, rows, stream)
        if self._details and (self.always_details or vetoes or outputs["status"].any()):
            self._buffers.start_download(tensors, self._details, stream)
            outputs |= self._buffers.finish_download(tensors, self._details, stream)
        if stages is not None:
            for name, events in zip(_STAGES, itertools.pairwise(self._marks), strict=True):
                stages[name] = stages.get(name, 0.0) + call("cuEventElapsedTime", *events)
        return outputs

    def _job(
        self, frame: Frame, arrays: Sequence[DeviceArray], tensors: DeviceTensors, i: int
    ) -> Job:
        if self.spec.standalone:
            return make_copying_job(frame, arrays[0], tensors["image"].address_of(i))
        image, size = (tensors[name].address_of(i) for name in ("images", "sizes"))
        return make_job(frame, arrays, self.spec.transform, image, size)

    def _set_vetoes(self, vetoes: Arrays) -> None:
        for name, kind in veto_types(self.spec, self.max_batch).items():
            if name in vetoes:
                self._zeroed.discard(name)
                self._buffers.upload(name, vetoes[name], self._stream)
            elif name not in self._zeroed:
                self._buffers.upload(name, np.zeros(*kind), self._stream)
                self._zeroed.add(name)

    def _refuse_if_closed(self) -> None:
        if not self._free.alive:
            raise FrcnnError("The detector is closed.")

    def _refuse_other_gpu(self, index: int | None) -> None:
        if index not in (None, self.gpu.index):
            raise FrcnnError(f"The image is on cuda:{index}, and the model on {self.device}.")

    def close(self) -> None:
        lanes = [self._lanes.get() for _ in range(self.lanes)]  # Waits for the calls under way.
        try:
            self._free()
        finally:
            for lane in lanes:
                self._lanes.put(lane)


def _wait_for(producer: int, consumer: int, event: Any) -> None:
    """Hold the stream `consumer` back until the work now queued on `producer` is done."""
    call("cuEventRecord", event, producer)
    call("cuStreamWaitEvent", consumer, event, 0)


def _free(gpu: Gpu, owner: ExitStack, context: ExitStack) -> None:
    with context, gpu.current():
        owner.close()
