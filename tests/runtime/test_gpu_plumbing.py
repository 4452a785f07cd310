"""The GPU runtime, as far as it can be tested with no GPU. tests/gpu has the rest."""

import ctypes
import dataclasses
import itertools
import json
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from frcnn.core.contract import input_types
from frcnn.runtime.backends.cpu.onnx_runtime import cpu_runner

pytest.importorskip("cuda.bindings")

from frcnn import Detector, FrcnnError
from frcnn.core.contract import TensorType
from frcnn.export.engine import _check
from frcnn.media.device_arrays import DeviceArray
from frcnn.media.images import load_frame
from frcnn.runtime.backends.cuda import graph_cache, kernel, onnx_runtime
from frcnn.runtime.backends.cuda.tensorrt import logger_for
from frcnn.runtime.model_files import read_model
from frcnn.runtime.preprocess import preprocess
from frcnn.runtime.serving import TritonPythonModel
from tests.helpers import STORED_ONNX, assert_same, run, scene
from tests.runtime.fake_gpu import view


@pytest.mark.parametrize("architecture", [87, 90])
def test_the_kernel_compiles_and_is_cached(architecture, monkeypatch):
    code = kernel.compile_kernel(architecture)
    assert code.startswith(b"\x7fELF")
    assert b"preprocess" in code
    monkeypatch.setattr("cuda.bindings.nvrtc.nvrtcCreateProgram", None)
    assert kernel.compile_kernel(architecture) == code


@pytest.mark.parametrize("kind", ["float", "pillow", "opencv"])
def test_the_kernel_gives_the_cpus_bits(kernel_in_c, kind):
    assert kernel_in_c.job_size() == ctypes.sizeof(kernel.Job)
    rng, stored = np.random.default_rng(0), read_model(STORED_ONNX).spec.transform
    for _ in range(60):
        bands, channels = [(3, 3), (4, 3), (1, 3), (1, 1), (4, 4)][rng.integers(5)]
        mean, std = (tuple(rng.uniform(0.2, 0.6, channels)) for _ in range(2))
        transform = dataclasses.replace(
            stored, mean=mean, std=std, min_size=100, max_size=170, filter=kind
        )
        dtype = [np.uint8, np.uint16][rng.integers(2)]
        pixels = rng.integers(
            np.iinfo(dtype).max + 1, size=(*rng.integers(8, 700, 2), bands), dtype=dtype
        )
        pixels = pixels[::-1, ::2] if rng.random() < 0.3 else pixels
        frame = load_frame(pixels, channels, bgr=rng.random() < 0.5)
        expected = preprocess(frame, transform)
        image, size = np.full_like(expected, np.nan), np.zeros(2, np.int32)
        needs = (pixels, *kernel.tables_for(frame, transform))
        arrays = [DeviceArray(x.ctypes.data, x.shape, x.strides, "", 0, None) for x in needs]
        job = kernel.make_job(frame, arrays, transform, image.ctypes.data, size.ctypes.data)
        kernel_in_c.launch(ctypes.byref(job), 10_000, 10_000)
        np.testing.assert_array_equal(image, expected)
        assert tuple(size) == transform.resized(frame.size)


@pytest.mark.parametrize("engine", ["tensorrt", "tensorrt_rtx"], indirect=True)
def test_data_reaches_the_network_and_comes_back(engine, detector):
    images = [
        scene(seed, size) for seed, size in enumerate([(240, 320)] * 3 + [(500, 333), (90, 99)])
    ]
    expected = [detector.predict(image) for image in images]
    with Detector(engine) as opened, ThreadPoolExecutor(8) as pool:
        results = [*opened.predict_batch(images), *pool.map(opened.predict, images * 3)]
        opened.predict(images[0], stages=(stages := {}))
    for found, wanted in zip(results, itertools.cycle(expected)):
        assert_same(found, wanted, 1e-4)
    assert {"upload", "preprocess", "network", "download"} <= set(stages)
    with pytest.raises(FrcnnError, match="closed"):
        opened.predict(images[0])


def test_a_steady_call_is_one_upload_one_kernel_one_graph_and_one_download(engine, gpu):
    with Detector(engine) as opened:
        opened.predict(scene(0))
        opened.predict(scene(0))
        gpu.calls.clear()
        opened.predict(scene(1))
    assert [name for name in gpu.calls if name != "cuCtxPushCurrent"] == [
        "cuMemcpyHtoDAsync",
        "cuEventRecord",
        "cuStreamWaitEvent",
        "cuLaunchKernel",
        "cuGraphLaunch",
        "cuMemcpyDtoHAsync",
        "cuStreamSynchronize",
    ]


def test_a_shape_is_captured_when_it_recurs(engine, gpu, detector):
    with Detector(engine) as opened:
        for size in [(480, 640), (640, 480), (300, 300)]:
            opened.predict(scene(0, size))
        assert gpu.count_live("cuGraphInstantiate") == 0
        assert_same(opened.predict(scene(1, (640, 480))), detector.predict(scene(1, (640, 480))))
        assert gpu.count_live("cuGraphInstantiate") == 1


def test_evicting_a_graph_frees_its_context_and_nothing_else(engine, gpu, detector, monkeypatch):
    monkeypatch.setattr(graph_cache, "MAX_GRAPHS", 2)
    evicted, kept, newcomer = (scene(0, (height, 448)) for height in (64, 96, 128))
    with Detector(engine) as opened:
        for image in [evicted] * 2 + [kept] * 3 + [newcomer] * 12:
            opened.predict(image)
        alive = [context() is not None for context in sys.modules["tensorrt"].contexts]
        assert alive == [True, False, True, True]
        assert gpu.count_live("cuGraphInstantiate") == 2
        for image in (kept, evicted, newcomer):
            assert_same(opened.predict(image), detector.predict(image))


@pytest.mark.parametrize("engine", ["tensorrt_rtx"], indirect=True)
def test_rtx_has_one_context_and_keeps_its_kernels(engine, gpu, detector):
    trt = sys.modules["tensorrt_rtx"]
    with Detector(engine) as opened:
        for size in [(480, 640), (640, 480), (300, 300)] * 3:
            assert_same(opened.predict(scene(0, size)), detector.predict(scene(0, size)))
    assert len(trt.contexts) == 1
    assert "cuStreamBeginCapture" not in gpu.calls
    Detector(engine).close()
    assert trt.configs[-1].cached == b"kernels"


@pytest.mark.parametrize("engine", ["tensorrt_rtx"], indirect=True)
def test_rtx_names_the_true_cause_on_an_old_card(engine, gpu):
    gpu.architecture = 75
    Detector(engine).close()
    description = engine.with_suffix(".engine.json")
    description.write_text(json.dumps(json.loads(description.read_text()) | {"gpu": None}))
    with pytest.raises(FrcnnError, match=r"for RTX 30 cards and later.*frcnn build"):
        Detector(engine)
    gpu.architecture = 61
    with pytest.raises(FrcnnError, match="needs an RTX 20 card or later"):
        Detector(engine)


def test_an_engine_with_one_profile_for_all_shapes_runs(engine, detector):
    wide, tall = (trt := sys.modules["tensorrt"]).profiles
    trt.profiles = [wide | {"images": [(1, 3, 32, 32), wide["images"][1], (2, 3, 448, 448)]}]
    assert wide != tall
    with Detector(engine) as opened:
        assert_same(opened.predict(scene(0, (640, 480))), detector.predict(scene(0, (640, 480))))


def test_the_stand_in_refuses_what_the_library_would(engine):
    trt = sys.modules["tensorrt"]
    loaded = trt.Runtime(logger_for(trt)).deserialize_cuda_engine(b"a plan")
    context = loaded.create_execution_context(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
    assert context.set_tensor_address("images", memory=256)
    for arguments in [("images",), (256, "images"), ("images", 256, 0), ("images", None)]:
        with pytest.raises(TypeError):
            context.set_tensor_address(*arguments)
    with pytest.raises(TypeError):
        loaded.create_execution_context(2)
    with pytest.raises(AttributeError):
        context.execute_async_v2  # noqa: B018


def test_an_unsettled_nms_is_finished_and_leaves_nothing_behind(engine, detector):
    seen = []

    def unsettle(outputs, suppressed):
        seen.append(bool(suppressed.any()))
        outputs["status"][:] = 2 if seen[-1] else 1
        outputs["boxes"][:] = 0

    with Detector(engine) as opened:
        opened.predict(scene())
        opened.predict(scene())
        sys.modules["tensorrt"].tamper = unsettle
        for seed in (0, 1):
            assert_same(opened.predict(scene(seed)), detector.predict(scene(seed)), 1e-5)
    assert seen == [False, True, False, True]


def test_a_failure_at_any_step_frees_what_was_taken(engine, gpu):
    def use():
        with Detector(engine) as opened:
            for size in [(64, 400), (100, 640), (64, 400)]:
                opened.predict(scene(0, size))

    use()
    for step in range(1, len(gpu.calls)):  # The last call is closing's own.
        gpu.calls.clear()
        gpu.fail_at = step
        with pytest.raises(FrcnnError, match="OUT_OF_MEMORY"):
            use()
        assert not gpu.live, gpu.calls


def test_an_engine_for_another_gpu_or_version_says_how_to_rebuild_it(engine):
    trt = sys.modules["tensorrt"]
    with pytest.raises(FrcnnError, match="no GPU cuda:3"):
        Detector(engine, "cuda:3")
    trt.loads = False
    with pytest.raises(
        FrcnnError, match=r"built for Orin, does not load on this Fake.*frcnn build"
    ):
        Detector(engine)
    trt.__version__ = "11.0.0"
    with pytest.raises(FrcnnError, match=r"10\.3\.0, and this machine has 11\.0\.0.*frcnn build"):
        Detector(engine)


def test_the_probe_passes_a_right_engine_and_fails_a_wrong_one(engine, caplog):
    trt, arguments = sys.modules["tensorrt"], (read_model(engine), 0, read_model(STORED_ONNX), "m")
    with caplog.at_level("INFO", "frcnn"):
        _check(trt, *arguments)
    assert "gives the export's answers" in caplog.text
    trt.tamper = lambda outputs, _: outputs["candidate_boxes"].__iadd__(4)
    with pytest.raises(FrcnnError, match="scored boxes"):
        _check(trt, *arguments)


@pytest.fixture
def cuda_provider(monkeypatch, gpu):
    """ONNX Runtime with a CUDA provider that runs on the CPU, at the bound addresses."""
    ort = onnx_runtime.import_onnxruntime()
    network = cpu_runner(STORED_ONNX.read_bytes())

    class Binding(dict):
        def bind_input(self, name, device_type, device_id, element_type, shape, buffer_ptr):
            self[name] = view(buffer_ptr, TensorType(shape, element_type))

        bind_output = bind_input

    class Session:
        io_binding, providers, graph_ids = Binding, ("CUDAExecutionProvider",), []

        def __init__(self, data, options, providers, enable_fallback):
            assert int(providers[0][1]["user_compute_stream"]) in gpu.live

        def get_providers(self):
            return self.providers

        def disable_fallback(self):
            pass

        def run_with_iobinding(self, binding, options):
            self.graph_ids.append(options.get_run_config_entry("gpu_graph_id"))
            for name, values in network(
                {name: binding[name] for name in input_types(read_model(STORED_ONNX).spec)}
            ).items():
                binding[name][...] = values

    monkeypatch.setattr(ort, "InferenceSession", Session)
    monkeypatch.setattr(ort, "preload_dlls", lambda: None, raising=False)
    monkeypatch.setattr(ort, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    return Session


def test_the_cuda_provider_gets_a_graph_id_for_each_shape(detector, cuda_provider, monkeypatch):
    monkeypatch.setattr(graph_cache, "MAX_GRAPHS", 2)
    with Detector(STORED_ONNX) as opened:
        for size in [(64, 448), (448, 64)] * 2 + [(96, 448)] * 20 + [(64, 448)]:
            assert_same(opened.predict(scene(0, size)), detector.predict(scene(0, size)))
    assert cuda_provider.graph_ids == ["-1", "-1", "1", "2", *["-1"] * 20, "1"]


def test_a_silent_fall_back_to_the_cpu_is_an_error(cuda_provider):
    cuda_provider.providers = ("CPUExecutionProvider",)
    with pytest.raises(FrcnnError, match="could not start its CUDA provider"):
        Detector(STORED_ONNX, "cuda")


def under_triton(repository):
    """The device that the repository's model takes when Triton offers it a GPU."""
    model = TritonPythonModel()
    model.initialize(
        {
            "model_repository": str(repository / "frcnn"),
            "model_version": "1",
            "model_config": json.dumps({"instance_group": [{"count": 1}]}),
            "model_instance_kind": "GPU",
            "model_instance_device_id": "0",
        }
    )
    device = model._detector.backend.device
    model.finalize()
    return device


def test_auto_under_triton_leaves_a_gpu_that_it_has_no_provider_for(gpu, tmp_path):
    run("triton", STORED_ONNX, "-o", tmp_path / "auto")
    assert under_triton(tmp_path / "auto") == Detector(STORED_ONNX).backend.device == "cpu"
    run("triton", STORED_ONNX, "-o", tmp_path / "cuda", "--device", "cuda")
    with pytest.raises(FrcnnError, match="no CUDA provider"):
        under_triton(tmp_path / "cuda")


def test_auto_under_triton_takes_a_gpu_that_it_can_use(cuda_provider, engine, tmp_path):
    for name, model in {"onnx": STORED_ONNX, "engine": engine}.items():
        run("triton", model, "-o", tmp_path / name)
        assert under_triton(tmp_path / name) == "cuda:0"
