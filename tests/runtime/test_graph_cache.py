from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest

from frcnn.runtime.backends.cuda.graph_cache import MAX_GRAPHS, GraphCache
from frcnn.runtime.backends.cuda.network import Graphs


class CountingNetwork:
    def __init__(self, graphs):
        self.graphs, self.captures, self.replays, self.live = graphs, 0, 0, set()

    def run(self, tensors):
        pass

    def capture(self, tensors, owner):
        shape = tensors["images"].type.shape
        self.captures += 1
        self.live.add(shape)
        owner.callback(self.live.remove, shape)
        assert len(self.live) <= MAX_GRAPHS

        def launch():
            assert shape in self.live
            self.replays += 1

        return launch


def play(shapes, graphs=Graphs.EVICTABLE):
    network = CountingNetwork(graphs)
    with ExitStack() as owner:
        cache = GraphCache(network, owner)
        for shape in shapes:
            cache.launch({"images": SimpleNamespace(type=SimpleNamespace(shape=shape))})
    assert not network.live
    return network


@pytest.mark.parametrize("kinds", [MAX_GRAPHS + 1, 84, 336])
def test_more_shapes_than_graphs_do_not_thrash(kinds):
    in_turn = [i % kinds for i in range(10_000)]
    at_random = np.random.default_rng(0).integers(kinds, size=10_000).tolist()
    assert play(in_turn).captures == MAX_GRAPHS
    assert play(at_random).captures < 100


def test_common_shapes_get_graphs_however_late_they_come():
    shapes = [*range(-MAX_GRAPHS, 0)] * 2 + np.random.default_rng(0).zipf(2, 10_000).tolist()
    assert play(shapes).replays > 9000


def test_a_new_camera_takes_over_from_old_ones():
    before = [*range(MAX_GRAPHS)] * 1000
    assert play(before + [-1] * 1000).replays - play(before).replays > 850


def test_graphs_that_cannot_be_freed_are_never_evicted():
    shapes = [*range(MAX_GRAPHS)] * 2 + [-1] * 1000
    assert play(shapes, Graphs.PERMANENT).captures == MAX_GRAPHS
    assert play(shapes, Graphs.AUTOMATIC).captures == 0
