"""Runs `TorchNetwork`'s own code on the fake GPU, with `torch.cuda` stood in for.

A "graph" replays the calls that were made during its capture.
"""

import contextlib
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from frcnn.runtime.backends.cuda import graph_cache
from frcnn.sources import torch_detector as backend
from frcnn.sources.torch_detector import TorchNetwork, torch_detector
from tests.helpers import assert_matches, scene
from tests.torch_helpers import ours_of, reference_of

fake_gpu = pytest.importorskip("tests.runtime.fake_gpu")


@pytest.fixture
def graphs(monkeypatch, gpu):
    """The graphs that were captured."""
    captured, real_forward, real_graph = [], TorchNetwork._forward, torch.cuda.CUDAGraph

    def new_graph():
        return mock.create_autospec(real_graph, instance=True)

    @contextlib.contextmanager
    def capture(graph, pool, stream, capture_error_mode):
        gpu.capturing = work = []
        yield
        gpu.capturing = None
        graph.replay.side_effect = torch.no_grad()(lambda: [step() for step in work])
        captured.append(graph)

    def as_tensor(memory, device):
        interface = memory.__cuda_array_interface__
        layout = SimpleNamespace(shape=interface["shape"], dtype=interface["typestr"])
        return torch.from_numpy(fake_gpu.view(interface["data"][0], layout))

    names = ("synchronize", "graph_pool_handle", "stream", "graph")
    cuda = SimpleNamespace(
        **{name: mock.create_autospec(getattr(torch.cuda, name)) for name in names},
        is_available=lambda: True,
        CUDAGraph=new_graph,
    )
    stream = mock.create_autospec(torch.cuda.Stream, instance=True)
    cuda.Stream, cuda.ExternalStream = (lambda device: stream), (lambda stream_ptr, device: stream)
    cuda.stream.side_effect, cuda.graph.side_effect = contextlib.nullcontext, capture
    changed = {"cuda": cuda, "device": lambda *_: "cpu", "as_tensor": as_tensor}
    monkeypatch.setattr(backend, "torch", SimpleNamespace(**vars(torch) | changed))
    monkeypatch.setattr(
        TorchNetwork, "_forward", lambda *args: gpu.queue(lambda: real_forward(*args))
    )
    return captured


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_plain_runs_and_graphs_match_torchvision(graphs, demo_model, precision):
    images = [scene(seed, size) for seed, size in enumerate([(240, 320), (300, 200)] * 3)]
    with torch_detector(ours_of(demo_model), device="cuda", precision=precision) as detector:
        assert detector.backend.name == "torch-cuda"
        assert_matches(reference_of(demo_model), detector, images, precision)
    assert [graph.replay.call_count for graph in graphs] == [2, 2]


def test_no_graph_is_reset_while_others_are_in_use(graphs, demo_model, monkeypatch):
    monkeypatch.setattr(graph_cache, "MAX_GRAPHS", 1)
    with torch_detector(ours_of(demo_model), device="cuda") as detector:
        for size in [(64, 448)] * 2 + [(96, 448)] * 15:
            detector.predict(scene(0, size))
        (graph,) = graphs
        graph.reset.assert_not_called()
    graph.reset.assert_called_once()
