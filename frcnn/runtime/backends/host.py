"""The backend for networks that take and return arrays in host memory."""

import threading
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from frcnn.runtime.backends.base import Stages, timed
from frcnn.runtime.boxes import Floats
from frcnn.runtime.contract import Arrays
from frcnn.runtime.errors import FrcnnError
from frcnn.runtime.images import Frame
from frcnn.runtime.preprocess import preprocess
from frcnn.runtime.spec import ModelSpec, Size

Runner = Callable[[Arrays], Arrays]


class HostBackend:
    device = "cpu"
    lanes = 1

    def __init__(self, spec: ModelSpec, name: str, runner: Runner, max_batch: int = 1) -> None:
        self.spec = spec
        self.name = name
        self.max_batch = max_batch
        self._runner: Runner | None = runner
        # One run already uses every core: a second would only double the memory.
        self._running = threading.Lock()

    def prepare(self, frame: Frame) -> tuple[Floats, Size]:
        return preprocess(frame, self.spec.transform), self.spec.transform.resized(frame.size)

    def run(
        self,
        batch: Sequence[tuple[Floats, Size]],
        suppressed: NDArray[np.int32] | None,
        stages: Stages | None,
    ) -> Arrays:
        if suppressed is None:
            suppressed = np.zeros((len(batch), self.spec.levels, self.spec.level_top_n), np.int32)
        images, sizes = zip(*batch, strict=True)
        inputs = {
            "images": np.stack(images) if len(images) > 1 else images[0][None],
            "sizes": np.array(sizes, np.int32),
            "suppressed": suppressed,
        }
        with self._running, timed(stages, "network"):
            if self._runner is None:
                raise FrcnnError("The detector is closed.")
            return self._runner(inputs)

    def close(self) -> None:
        with self._running:
            self._runner = None
