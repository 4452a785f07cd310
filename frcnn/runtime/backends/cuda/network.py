"""What a GPU backend asks of TensorRT, ONNX Runtime or PyTorch."""

import enum
from collections.abc import Callable
from contextlib import ExitStack
from typing import Protocol

from frcnn.runtime.backends.cuda.buffers import DeviceTensors

Launch = Callable[[], None]


class Graphs(enum.Enum):
    """What may be done with a network's CUDA graphs."""

    EVICTABLE = enum.auto()
    """Each can be freed by itself."""
    PERMANENT = enum.auto()
    """Freeing one is impossible, or would free memory that the others use."""
    AUTOMATIC = enum.auto()
    """The library captures its own as it runs."""


class Network(Protocol):
    """Both methods get tensors whose inputs hold valid data, and queue work on one stream."""

    name: str
    graphs: Graphs

    def run(self, tensors: DeviceTensors) -> None:
        """Queue one run, kernel by kernel."""

    def capture(self, tensors: DeviceTensors, owner: ExitStack) -> Launch:
        """A function that queues one run as a CUDA graph. `run` has had these shapes before."""
