"""The backend for networks that take and return arrays in host memory."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from numpy.typing import NDArray

from frcnn.core.contract import Arrays, graph_inputs
from frcnn.core.errors import FrcnnError
from frcnn.core.spec import ModelSpec, Size
from frcnn.media.images import Frame
from frcnn.runtime.backends.base import Stages, timed
from frcnn.runtime.preprocess import as_bytes, preprocess

Runner = Callable[[Arrays], Arrays]


class HostBackend:
    device = "cpu"
    lanes = 1

    def __init__(self, spec: ModelSpec, name: str, runner: Runner, max_batch: int = 1) -> None:
        self.spec = spec
        self.name = name
        self.max_batch = max_batch
        self.runner = runner
        # One run already uses every core: a second would only double the memory.
        self._running = threading.Lock()

    def borrow(self, array: object) -> NoReturn:
        raise FrcnnError("The image is on a GPU, and this runs on the CPU: copy it to the host.")

    def prepare(self, frame: Frame) -> tuple[NDArray[Any], Size]:
        if self.spec.standalone:
            return as_bytes(frame), frame.size
        return preprocess(frame, self.spec.transform), self.spec.transform.resized(frame.size)

    def run(
        self,
        batch: Sequence[tuple[NDArray[Any], Size]],
        vetoes: Arrays | None,
        stages: Stages | None,
    ) -> Arrays:
        inputs = graph_inputs(self.spec, batch, vetoes)
        with self._running, timed(stages, "network"):
            return self.runner(inputs)

    def close(self) -> None:
        with self._running:
            self.runner = _closed


def _closed(inputs: Arrays) -> Arrays:
    raise FrcnnError("The detector is closed.")
