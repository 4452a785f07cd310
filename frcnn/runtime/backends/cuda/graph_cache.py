"""Decides which input shapes get a CUDA graph.

A capture costs several runs, so it has to be earned. A shape gets its graph when it recurs, and
takes another's place only once it is clearly the more common. A folder of mixed photos then
settles on its commonest shapes, and runs the rest plainly.
"""

from collections import Counter
from contextlib import ExitStack
from typing import NamedTuple

from frcnn.runtime.backends.cuda.buffers import DeviceTensors, pixels_of
from frcnn.runtime.backends.cuda.network import Graphs, Launch, Network

MAX_GRAPHS = 32
_CLEAR_LEAD = 8
"""To evict a graph, a shape needs twice its recent uses, and this many more."""
_HALF_LIFE = 1024
"""Counts are halved after this many runs, so that a change of camera is followed."""

Shape = tuple[int, ...]


class _Graph(NamedTuple):
    launch: Launch
    owner: ExitStack


class GraphCache:
    def __init__(self, network: Network, owner: ExitStack) -> None:
        self._network = network
        self._graphs: dict[Shape, _Graph] = {}
        self._uses: Counter[Shape] = Counter()
        self._runs = 0
        owner.callback(self._free_all)

    def launch(self, tensors: DeviceTensors) -> None:
        """Queue one run. All earlier ones must have finished."""
        _, shape = pixels_of(tensors)
        self._count(shape)
        if shape not in self._graphs and self._uses[shape] > 1 and self._make_room_for(shape):
            with ExitStack() as owner:
                self._graphs[shape] = _Graph(self._network.capture(tensors, owner), owner.pop_all())
        if shape in self._graphs:
            self._graphs[shape].launch()
        else:
            self._network.run(tensors)

    def _count(self, shape: Shape) -> None:
        self._runs += 1
        if self._runs % _HALF_LIFE == 0:
            self._uses = Counter({key: n // 2 for key, n in self._uses.items() if n > 1})
        self._uses[shape] += 1

    def _make_room_for(self, shape: Shape) -> bool:
        if len(self._graphs) < MAX_GRAPHS:
            return self._network.graphs is not Graphs.AUTOMATIC
        rarest = min(self._graphs, key=self._uses.__getitem__)
        leads = self._uses[shape] >= 2 * self._uses[rarest] + _CLEAR_LEAD
        if not (leads and self._network.graphs is Graphs.EVICTABLE):
            return False
        self._graphs.pop(rarest).owner.close()
        return True

    def _free_all(self) -> None:
        while self._graphs:
            self._graphs.popitem()[1].owner.close()
