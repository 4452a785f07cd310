"""The contract between a `Detector` and whatever runs its network."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

from frcnn.core.contract import Arrays
from frcnn.core.spec import ModelSpec
from frcnn.media.device_arrays import DeviceArray
from frcnn.media.images import Frame

Stages = dict[str, float]
"""Milliseconds spent in each stage of a call."""


class Backend(Protocol):
    """Every method may be called from any thread."""

    spec: ModelSpec
    name: str
    device: str
    max_batch: int
    lanes: int
    """How many calls to `run` can usefully overlap."""

    def borrow(self, array: Any) -> DeviceArray:
        """Take an image that is on a GPU. It is read after this thread's queued work is done."""

    def prepare(self, frame: Frame) -> Any:
        """Do the part of the pre-processing that belongs on the host."""

    def run(self, batch: Sequence[Any], vetoes: Arrays | None, stages: Stages | None) -> Arrays:
        """Run prepared frames of one padded size. The caller owns the arrays that come back.

        They hold the contract's results and maps, and its details too if there are `vetoes` or any
        status is not zero. The maps may stop after the last row that holds a detection.
        """

    def close(self) -> None: ...


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def timed(stages: Stages | None, name: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    if stages is not None:
        stages[name] = stages.get(name, 0.0) + 1000 * (time.perf_counter() - start)
