"""`benchmarks/gpu.sh`, rehearsed on a CPU with only the packages that it says it needs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.routes import Workload, gpu_routes
from frcnn.runtime.backends.cuda.driver import gpu_names
from tests.helpers import ROOT, scene

ABSENT = (
    "av faster_coco_eval huggingface_hub matplotlib msgspec nncf onnxruntime openvino pillow_heif "
    "polygraphy pycocotools ray safetensors tensorrt tensorrt_rtx tifffile triton xdist yaml"
).split()


@pytest.mark.skipif(bool(gpu_names()), reason="this would be the real run")
def test_the_gpu_script_gives_a_table_and_names_what_it_skipped(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys\nsys.modules.update(dict.fromkeys({ABSENT}))"
    )
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")} | {
        "PYTHONPATH": str(tmp_path),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "TIME_FACTOR": "20",
    }
    subprocess.run([ROOT / "benchmarks/gpu.sh", out := tmp_path / "out"], env=environment)
    logs = {path.stem: path.read_text() for path in out.glob("*.log")}
    assert "there is no GPU" in logs["tests"]
    assert "error" not in logs["tests"].lower()
    assert "does not run fp16 on this device" in logs["stages"]
    assert "| demo | torchvision | fp32 |" in logs["peers"]
    assert "No figure for old export, OpenVINO in fp32: it needs openvino." in logs["peers"]
    assert json.loads(next(out.glob("*.json")).read_text())["models"]["demo"]["images"] == 4


def test_pytorch_alone_gives_both_sides_of_a_gpu_table(tmp_path, monkeypatch):
    for name in ABSENT:
        monkeypatch.setitem(sys.modules, name, None)
    routes = gpu_routes(Workload("demo", [scene()], tmp_path, None))
    ready = {(route.name, route.precision) for route in routes if not route.missing_packages()}
    assert ready == {(x, y) for x in ("torchvision", "frcnn, PyTorch") for y in ("fp32", "fp16")}
