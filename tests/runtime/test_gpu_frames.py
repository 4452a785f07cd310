"""Frames that are on the GPU already. The fake shows what waits for what, and no more."""

import sys
import threading
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

from frcnn import Detector, FrcnnError
from tests.helpers import assert_same, scene

current = threading.local()


@contextmanager
def on_stream(stream):
    current.stream = stream
    yield
    del current.stream


class Tensor:
    """As PyTorch's: it exports only if its GPU is current, and orders the current stream."""

    def __init__(self, pixels, gpu):
        self.pixels, self.gpu, self.shape = pixels, gpu, pixels.shape

    def __iter__(self):
        return (Tensor(part, self.gpu) for part in self.pixels)

    def __dlpack_device__(self):
        return 2, self.gpu.count - 1

    def __dlpack__(self, stream):
        if self.gpu.count > 1 and not self.gpu.depth:
            raise BufferError("Can't export tensors on a different CUDA device index.")
        self.gpu.waits.append((stream, getattr(current, "stream", "default")))
        return self.pixels.__dlpack__()


def by_interface(pixels, gpu, stream=None):
    interface = pixels.__array_interface__ | {"stream": stream}
    return SimpleNamespace(__cuda_array_interface__=interface, owner=pixels)


def waited_for(gpu, detector):
    """The streams that the network's own has waited for, directly or through others."""
    reached = {detector.backend._stream}
    for consumer, producer in reversed(gpu.waits):
        if consumer in reached:
            reached.add(producer)
    return reached


@pytest.mark.parametrize("wrap", [Tensor, by_interface])
def test_they_are_not_copied(engine, gpu, detector, wrap):
    planar = np.ascontiguousarray(scene().transpose(2, 0, 1)).transpose(1, 2, 0)
    with Detector(engine) as opened:
        opened.predict(scene())
        gpu.calls.clear()
        for found in opened.stream(wrap(x, gpu) for x in (scene(), planar)):
            assert_same(found, detector.predict(scene()))
        assert "cuMemcpyHtoDAsync" not in gpu.calls
        with pytest.raises(FrcnnError, match="float32"):
            opened.predict(wrap(scene().astype(np.float32), gpu))
    with pytest.raises(FrcnnError, match="on a GPU"):
        detector.predict(wrap(scene(), gpu))


CALLS = {
    "one": lambda detector, batch: [detector.predict(next(iter(batch)))],
    "list": lambda detector, batch: detector.predict_batch(list(batch)),
    "array": lambda detector, batch: detector.predict_batch(batch),
    "iterator": lambda detector, batch: detector.predict_batch(iter(batch)),
    "after a host frame": lambda detector, batch: detector.predict_batch(iter([scene(), *batch])),
}


@pytest.mark.parametrize("index", [0, 1])
@pytest.mark.parametrize("call", CALLS)
def test_they_are_read_after_the_callers_stream_on_any_gpu(engine, gpu, detector, call, index):
    gpu.count = index + 1
    with Detector(engine, f"cuda:{index}") as opened, on_stream("the caller's"):
        for found in CALLS[call](opened, Tensor(np.stack([scene()] * 2), gpu)):
            assert_same(found, detector.predict(scene()), 1e-4)
        assert "the caller's" in waited_for(gpu, opened)


def test_a_list_is_taken_when_stream_is_called(engine, gpu):
    with Detector(engine) as opened:
        with on_stream("the caller's"):
            results = opened.stream([Tensor(scene(), gpu)])
        assert len(list(results)) == 1
        assert "the caller's" in waited_for(gpu, opened)


def test_a_generators_own_stream_is_waited_for_and_its_buffer_may_be_reused(engine, gpu, detector):
    def camera():
        buffer = scene()
        with on_stream("the camera's"):
            for seed in range(3):
                buffer[:] = scene(seed)
                yield Tensor(buffer, gpu)

    with Detector(engine) as opened:
        for seed, found in enumerate(opened.stream(camera())):
            assert_same(found, detector.predict(scene(seed)))
        assert "the camera's" in waited_for(gpu, opened)


def test_the_stream_that_an_array_interface_names_is_waited_for(engine, gpu):
    with Detector(engine) as opened:
        opened.predict_batch([by_interface(scene(), gpu, 77), by_interface(scene(), gpu)])
        assert {77, 1} <= waited_for(gpu, opened)


def test_pytorch_code_in_a_generator_runs_on_the_callers_stream(engine, monkeypatch):
    cuda = SimpleNamespace(
        is_initialized=lambda: True,
        current_stream=lambda device: getattr(current, "stream", "default"),
        set_stream=lambda stream: setattr(current, "stream", stream),
        device_of=nullcontext,
    )
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))
    seen = []

    def camera():
        seen.append(cuda.current_stream("cuda:0"))
        yield scene()

    with Detector(engine) as opened, on_stream("the caller's"):
        opened.predict_batch(camera())
    assert seen == ["the caller's"]


@pytest.mark.parametrize("wrap", [Tensor, by_interface])
@pytest.mark.parametrize("container", [list, iter])
def test_a_frame_on_another_gpu_fails_in_its_turn(engine, gpu, wrap, container):
    gpu.count = 2
    with Detector(engine, "cuda:0") as opened:
        frames = container([scene(), wrap(scene(), gpu), scene()])
        first, error, last = opened.stream(frames, return_errors=True)
    assert_same(first, last, 1e-4)
    assert "on cuda:1, and the model on cuda:0" in str(error)


def test_tiles_are_cut_from_them_in_place(engine, gpu, detector):
    pixels = np.vstack([np.hstack([scene(0), scene(1)]), np.hstack([scene(2), scene(3)])])
    with Detector(engine, tile=(480, 640)) as opened:
        found = opened.predict(Tensor(pixels, gpu), 0.9)
    assert_same(found, detector.predict(pixels, 0.9, tile=(480, 640)), 1e-3)
