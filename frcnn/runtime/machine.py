"""What this machine is, what it can run, and what to install on it."""

import contextlib
import importlib.metadata
import platform
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from frcnn.core.errors import FrcnnError
from frcnn.core.version import __version__
from frcnn.runtime.backends.base import usable_cores
from frcnn.runtime.backends.cpu.onnx_runtime import import_onnxruntime
from frcnn.runtime.backends.cuda.driver import call, gpu_count, gpu_names
from frcnn.runtime.backends.cuda.kernel import nvrtc_version
from frcnn.runtime.backends.cuda.tensorrt import import_tensorrt

_PACKAGES = (
    "numpy pillow onnx onnxruntime onnxruntime-gpu openvino cuda-bindings tensorrt tensorrt-rtx "
    "torch torchvision"
)
_JETSON_RELEASE = Path("/etc/nv_tegra_release")


@dataclass(frozen=True, kw_only=True)
class Machine:
    """`cuda` is the newest CUDA that the driver supports, and `l4t` a Jetson's Linux release."""

    processor: str
    cores: int
    system: str
    gpus: list[str]
    cuda: tuple[int, int] | None
    l4t: tuple[int, int] | None
    power_mode: str | None
    versions: dict[str, str]


def describe_machine() -> Machine:
    versions = {"frcnn": __version__, "python": platform.python_version()}
    for name in _PACKAGES.split():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    # nvidia-smi answers before any of our GPU extras is installed.
    gpus = (
        gpu_names()
        or _output("nvidia-smi", "--query-gpu=name", "--format=csv,noheader").splitlines()
    )
    l4t = _numbers(r"R(\d+).*?REVISION: (\d+)", _text(_JETSON_RELEASE))
    mode = re.search(r"Power Mode: *(.+)", _output("nvpmodel", "-q")) if l4t else None
    return Machine(
        processor=_processor(),
        cores=usable_cores(),
        system=f"{platform.system()} {platform.machine()}",
        gpus=gpus,
        cuda=_driver_cuda(),
        l4t=l4t,
        power_mode=mode[1].strip() if mode else None,
        versions=versions,
    )


def check_parts() -> dict[str, str]:
    """For each thing that a backend needs, what was found or what is wrong."""

    def providers() -> str:
        ort = import_onnxruntime()
        names = [p.removesuffix("ExecutionProvider") for p in ort.get_available_providers()]
        return f"{ort.__version__} ({', '.join(name for name in names if name != 'Azure')})"

    def tensorrt() -> str:
        trt = import_tensorrt()
        return f"{trt.__name__} {trt.__version__}"

    checks = {
        "Driver": lambda: f"{gpu_count()} usable GPU(s)",
        "NVRTC": lambda: ".".join(map(str, nvrtc_version())),
        "TensorRT": tensorrt,
        "ONNX Runtime": providers,
    }
    results = {}
    for name, check in checks.items():
        try:
            results[name] = check()
        except FrcnnError as error:
            results[name] = str(error)
    return results


def install_line(machine: Machine) -> str:
    """The command, run in a clone of frcnn, that gives this machine its fastest backend."""
    if machine.l4t:
        if machine.l4t < (36, 4):
            return "# Upgrade to JetPack 6.1 or later: this one's TensorRT 8 is too old."
        # Ubuntu 22.04's own pip lets the system's packages shadow those that it builds with.
        return (
            "python3 -m venv --system-site-packages .venv && "
            '.venv/bin/pip install --upgrade pip && .venv/bin/pip install ".[jetson]"'
        )
    if not machine.gpus:
        return 'pip install ".[cpu]"'
    if machine.cuda and machine.cuda < (12, 0):
        return "# Upgrade the NVIDIA driver: frcnn needs one for CUDA 12 or later."
    if machine.cuda and machine.cuda < (13, 0):
        return 'pip install . tensorrt-cu12 "cuda-bindings<13" nvidia-cuda-nvrtc-cu12'
    return 'pip install ".[tensorrt]"'


def _driver_cuda() -> tuple[int, int] | None:
    if gpu_names():
        version = call("cuDriverGetVersion")
        return version // 1000, version % 1000 // 10
    return _numbers(r"CUDA (?:UMD )?Version *: *(\d+)\.(\d+)", _output("nvidia-smi"))


def _processor() -> str:
    info = _text(Path("/proc/cpuinfo"))
    name = re.search(r"model name\s*: *(.+)", info)
    known = {"avx512_vnni": "AVX-512 VNNI", "avx512f": "AVX-512", "avx2": "AVX2"}
    vectors = next((f" ({label})" for flag, label in known.items() if flag in info.split()), "")
    return (name[1].strip() if name else platform.processor() or platform.machine()) + vectors


def _numbers(pattern: str, text: str) -> tuple[int, int] | None:
    match = re.search(pattern, text)
    return (int(match[1]), int(match[2])) if match else None


def _text(path: Path) -> str:
    return path.read_text(errors="replace") if path.is_file() else ""


def _output(*command: str) -> str:
    try:
        return subprocess.run(
            command, capture_output=True, text=True, timeout=10, check=True
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return ""
