"""Shared fixtures. Those that need torch import it late: the runtime's tests run without it."""

import dataclasses
import gc
import json
import logging
import os
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from frcnn import Detector
from frcnn.datasets.scenes import CLASS_NAMES, make_scene
from frcnn.runtime.model_files import info_path, read_model
from tests.helpers import STORED, STORED_ONNX, write_voc

if "PYTEST_XDIST_WORKER" in os.environ and hasattr(os, "sched_setaffinity"):
    # A share of the cores each, or every library would start a thread for every core.
    _number = int(os.environ["PYTEST_XDIST_WORKER"].removeprefix("gw"))
    _cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(
        0, _cores[_number :: int(os.environ["PYTEST_XDIST_WORKER_COUNT"])] or _cores
    )


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ.setdefault("HF_HOME", str(Path.home() / ".cache/huggingface"))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _plain_logging():
    """A command takes the logger over, and tests run many in one process."""
    log = logging.getLogger("frcnn")
    log.handlers, log.propagate = [], True


@pytest.fixture(scope="session")
def material():
    """The folder of real images and trained models. docs/architecture.md describes it."""
    if not os.environ.get("FRCNN_TEST_DATA"):
        pytest.skip("FRCNN_TEST_DATA is not set")
    return Path(os.environ["FRCNN_TEST_DATA"])


@pytest.fixture(scope="session")
def references(material):
    return SimpleNamespace(**runpy.run_path(material / "reference/reference_models.py"))


@pytest.fixture(scope="session")
def detector():
    with Detector(STORED_ONNX, "cpu") as opened:
        yield opened


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for seed in range(6):
        make_scene(seed).image.save(folder / f"belt-{seed}.png")
    return folder


@pytest.fixture(scope="session")
def belt_voc(tmp_path_factory):
    """Labelled scenes, in the VOC layout."""
    root = tmp_path_factory.mktemp("voc")
    for seed in range(16):
        scene = make_scene(seed, (240, 320))
        names = [CLASS_NAMES[label - 1] for label in scene.labels]
        write_voc(root, f"{seed:02}", scene.image, zip(names, scene.boxes.tolist(), strict=True))
    return root


@pytest.fixture
def demo_model():
    from frcnn.sources.demo import demo

    return demo()


@pytest.fixture(scope="session")
def export_demo(tmp_path_factory, photos):
    """Exports the demo model, once for each set of options however many processes are testing."""
    from filelock import FileLock

    from frcnn.export import export_onnx
    from tests.heads.models import with_heads

    base = tmp_path_factory.getbasetemp()
    folder = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base

    def export(precision="fp32", target="gpu", *, standalone=False, heads=False):
        path = (
            folder / f"demo-{precision}-{target}{'-standalone' * standalone}{'-heads' * heads}.onnx"
        )
        with FileLock(f"{path}.lock"):
            if not path.exists():
                images = photos if precision == "int8" else None
                export_onnx(
                    with_heads(*("mask", "keypoint") * heads),
                    path,
                    CLASS_NAMES,
                    precision=precision,
                    target=target,
                    standalone=standalone,
                    calibration=images,
                )
        return path

    return export


@pytest.fixture(scope="session")
def kernel_in_c(tmp_path_factory):
    pytest.importorskip("cuda.bindings")
    from tests.runtime.fake_gpu import compile_as_c

    return compile_as_c(tmp_path_factory.mktemp("kernel"))


@pytest.fixture
def gpu(monkeypatch, kernel_in_c):
    """A fake GPU, on which nothing may be left when the test ends."""
    from frcnn.runtime.backends.cuda import backend, driver
    from tests.runtime.fake_gpu import FakeDriver

    if driver.gpu_names():
        pytest.skip("fake handles would reach a driver")
    fake = FakeDriver(kernel_in_c)
    for module in (driver, backend):
        monkeypatch.setattr(module, "bindings", lambda: fake)
    yield fake
    gc.collect()
    assert not fake.live


@pytest.fixture
def engine(tmp_path, monkeypatch, gpu, request):
    """The path of an engine that a fake TensorRT runs. Its parameter names the library."""
    from tests.runtime.fake_tensorrt import FakeTensorRt

    name = getattr(request, "param", "tensorrt")
    monkeypatch.setitem(sys.modules, name, FakeTensorRt(gpu, name))
    (path := tmp_path / "m.engine").write_bytes(b"a plan")
    info = json.loads((STORED / "engine-format-1.json").read_text()) | {"library": name}
    (tmp_path / "m.engine.json").write_text(json.dumps(info))
    return path


@pytest.fixture
def engine_for(engine):
    """Makes the fake engine run another ONNX file, and returns the engine's path."""

    def use(model):
        sys.modules["tensorrt"].use(model)
        spec = dataclasses.asdict(read_model(model).spec)
        info_path(engine).write_text(
            json.dumps(json.loads(info_path(engine).read_text()) | {"spec": spec})
        )
        return engine

    return use
