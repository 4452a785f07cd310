"""The real tests of each GPU backend that is installed: `pytest -m gpu`."""

import dataclasses
import importlib.util
import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from frcnn import Detector
from frcnn.core.contract import Status
from frcnn.datasets.scenes import CLASS_NAMES
from frcnn.export import build_engine, export_onnx
from frcnn.models.build import build_model
from frcnn.models.conventions import Conventions
from frcnn.runtime.backends.cuda.driver import gpu_names
from frcnn.runtime.backends.cuda.onnx_runtime import has_cuda_provider
from frcnn.sources.demo import demo
from frcnn.sources.load import load_source
from frcnn.sources.source import from_torchvision
from frcnn.sources.torch_detector import torch_detector
from tests.heads.models import both
from tests.helpers import assert_matches, assert_same, run, scene
from tests.torch_helpers import reference_of

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not gpu_names(), reason="there is no GPU")]
EXPORT_NEEDS = ("onnxruntime", "msgspec")
SIZES = [(480, 640), (333, 500), (1080, 1920), (400, 1600), (640, 480)]


@pytest.fixture(
    scope="module",
    params=itertools.product(["torch", "onnxruntime", "tensorrt"], ["fp32", "fp16"]),
    ids="-".join,
)
def on_gpu(request, export_demo, tmp_path_factory):
    name, precision = request.param
    if name == "torch":
        opened = torch_detector(load_source("demo").model, device="cuda", precision=precision)
    elif not all(map(importlib.util.find_spec, EXPORT_NEEDS)):
        pytest.skip(f"an export needs {EXPORT_NEEDS}")
    elif name == "onnxruntime" and has_cuda_provider():
        opened = Detector(export_demo(precision), "cuda")
    elif name == "tensorrt" and any(map(importlib.util.find_spec, ["tensorrt", "tensorrt_rtx"])):
        path = tmp_path_factory.mktemp("engine") / "demo.engine"
        build_engine(export_demo(precision), path, max_batch=4)
        opened = Detector(path)
    else:
        pytest.skip(f"{name} is not installed for the GPU")
    with opened:
        yield opened


@pytest.fixture(scope="module")
def reference():
    return reference_of(demo())


def test_it_matches_torchvision(on_gpu, reference):
    images = [scene(seed, size) for seed, size in enumerate(SIZES * 4)]
    assert_matches(reference, on_gpu, images, on_gpu.spec.precision)


def test_batches_match_torchvision(on_gpu, reference):
    images = [scene(seed) for seed in range(24)]
    results = iter(on_gpu.predict_batch(images))
    replay = type("Replay", (), {"predict": lambda self, image: next(results)})()
    assert_matches(reference, replay, images, on_gpu.spec.precision)


def test_more_sizes_than_there_are_graphs(on_gpu, reference):
    sizes = [(side, 448) for side in range(64, 257, 32)] + [(256, w) for w in range(256, 449, 32)]
    images = [scene(i, size) for i, size in enumerate(sizes + [size[::-1] for size in sizes])]
    first = on_gpu.predict(images[0])
    on_gpu.predict_batch([image for image in images for _ in range(5)])
    assert_matches(reference, on_gpu, images, on_gpu.spec.precision)
    assert_same(on_gpu.predict(images[0]), first, 1e-3)


def test_eight_threads_get_the_serial_results(on_gpu):
    images = [scene(seed, size) for seed, size in enumerate(SIZES)]
    serial = [on_gpu.predict(image) for image in images]
    with ThreadPoolExecutor(8) as pool:
        for found, expected in zip(pool.map(on_gpu.predict, images * 40), itertools.cycle(serial)):
            assert_same(found, expected)


def test_the_host_can_finish_both_stages_of_nms(on_gpu, monkeypatch):
    expected, real = on_gpu.predict(scene()), on_gpu.backend.run

    def unsettled(batch, vetoes, stages):
        stage = Status.PROPOSALS_UNSETTLED if vetoes is None else Status.DETECTIONS_UNSETTLED
        return real(batch, vetoes, stages) | {"status": np.int32([[stage]])}

    monkeypatch.setattr(on_gpu.backend, "always_details", True)
    monkeypatch.setattr(on_gpu.backend, "run", unsettled)
    assert_same(on_gpu.predict(scene()), expected, 1e-5)


def test_frames_on_the_gpu_give_the_same_result(on_gpu):
    expected = on_gpu.predict(scene())
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # The frame is not ready when it is handed over.
        planar = torch.from_numpy(scene()).cuda(non_blocking=True).permute(2, 0, 1).contiguous()
        assert_same(on_gpu.predict(planar.permute(1, 2, 0)), expected)
    interface = planar.permute(1, 2, 0).__cuda_array_interface__
    assert_same(
        on_gpu.predict(type("Array", (), {"__cuda_array_interface__": interface})), expected
    )


@pytest.mark.parametrize("gather", [list, iter], ids=["list", "iterator"])
def test_streamed_frames_are_read_after_their_own_stream_has_written_them(on_gpu, gather):
    expected = [on_gpu.predict(scene(seed)) for seed in range(4)]
    uploaded = [torch.from_numpy(scene(seed)).cuda() for seed in range(4)]
    torch.cuda.synchronize()

    def late_copies():
        for frame in uploaded:
            torch.cuda._sleep(50_000_000)
            yield frame.clone()

    with torch.cuda.stream(torch.cuda.Stream()):
        results = on_gpu.predict_batch(gather(late_copies()))
    replay = [SimpleNamespace(predict=side.__getitem__) for side in (expected, results)]
    assert_matches(*replay, range(4), on_gpu.spec.precision)


def test_memory_is_flat_over_many_frames(on_gpu):
    def used_after(count):
        for _ in range(count):
            on_gpu.predict(pixels)
        with on_gpu.backend.gpu.current():
            return on_gpu.backend.gpu.used_memory()

    pixels = scene()
    warm = used_after(20)
    assert used_after(2000) <= warm


def test_a_model_on_the_gpu_exports_to_the_same_file(export_demo, tmp_path):
    for package in EXPORT_NEEDS:
        pytest.importorskip(package)
    model = demo().cuda()
    model([torch.rand(3, 480, 640, device="cuda")])
    export_onnx(model, path := tmp_path / "m.onnx", CLASS_NAMES)
    assert path.read_bytes() == export_demo().read_bytes()
    assert next(model.parameters()).is_cuda


def test_training_in_mixed_precision_gives_a_usable_checkpoint(belt_voc, tmp_path):
    for package in ("matplotlib", "safetensors", "faster_coco_eval", "msgspec"):
        pytest.importorskip(package)
    checkpoint = tmp_path / "m.safetensors"
    run("train", belt_voc, "--init", "demo", "--epochs", 8, "--device", "cuda", "-o", checkpoint)
    report = run("eval", checkpoint, belt_voc, "--json").stdout
    assert json.loads(report)["AP50"] > 50


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_masks_and_keypoints_match_torchvisions(precision):
    source = from_torchvision(both())
    with torch_detector(source.model, device="cuda", precision=precision) as detector:
        images = [scene(seed, size) for seed, size in enumerate(SIZES * 3)]
        assert assert_matches(source.reference, detector, images, precision).also_compared


@pytest.mark.parametrize("kind", ["pillow", "opencv"])
def test_another_frameworks_resize_and_pooling_give_the_cpus_results(kind):
    model = load_source("demo", {"sampling_ratio": 0}).model
    rules = Conventions(resize_filter=kind, size_rounding="nearest", aligned_pooling=True)
    model = build_model(model.layers, dataclasses.replace(model.design, conventions=rules))
    with torch_detector(model, device="cuda") as detector:
        images = [scene(seed, size) for seed, size in enumerate(SIZES * 3)]
        assert_matches(torch_detector(model, device="cpu"), detector, images)
