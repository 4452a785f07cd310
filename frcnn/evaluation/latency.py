"""Times what a user waits for: from pixels in host memory to boxes in host memory."""

import itertools
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from frcnn.media.images import load_frame
from frcnn.media.inputs import spread
from frcnn.runtime.backends.base import Stages
from frcnn.runtime.backends.cuda.backend import GpuBackend
from frcnn.runtime.detector import Detector

_MIN_RUNS = 5


@dataclass(frozen=True, kw_only=True)
class Timing:
    """`images_per_s` is the best of `images_per_s_by_batch`. `gpu_memory_mb` is the rise in use on
    the whole GPU, and `host_memory_mb` the process's peak."""

    backend: str
    device: str
    precision: str
    runs: int
    latency_ms: dict[str, float]
    stages_ms: Stages
    images_per_s: float
    images_per_s_by_batch: dict[int, float]
    load_s: float
    host_memory_mb: float
    gpu_memory_mb: float | None


def time_calls(
    call: Callable[[Any], object], inputs: Sequence[Any], seconds: float, least: int = _MIN_RUNS
) -> list[float]:
    """Milliseconds for each call, going round `inputs` for about that long."""
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    for item in itertools.cycle(inputs):
        start = time.perf_counter()
        if start >= deadline and len(times) >= least and len(times) % len(inputs) == 0:
            break
        call(item)
        times.append(1000 * (time.perf_counter() - start))
    return times


def percentiles(times: Sequence[float]) -> dict[str, float]:
    return {f"p{p}": float(np.percentile(times, p)) for p in (50, 95, 99)}


def warm_up(call: Callable[[Any], object], images: Sequence[Any]) -> None:
    """Each shape's first runs compile kernels and capture graphs."""
    for image in [*{image.shape: image for image in images}.values()] * 3:
        call(image)


def measure_latency(
    load: Callable[[], Detector],
    make_images: Callable[[Detector], Sequence[Any]],
    *,
    seconds: float,
    gpu_memory_before: int = 0,
) -> Timing:
    """Time the detector that `load` opens, at every power-of-two batch up to its largest."""
    start = time.perf_counter()
    with load() as detector:
        backend, loaded = detector.backend, time.perf_counter() - start
        images = make_images(detector)
        start = time.perf_counter()
        detector.predict(images[0])  # Some backends compile only now.
        loaded += time.perf_counter() - start
        warm_up(detector.predict, images)
        times = time_calls(detector.predict, images, seconds)

        samples: list[Stages] = []

        def staged(image: Any) -> None:
            samples.append({})
            detector.predict(image, stages=samples[-1])

        time_calls(staged, images, seconds / 4)
        largest, rates = backend.max_batch, {}
        for batch in sorted({min(2**i, largest) for i in range(7)}):
            backend.max_batch = batch
            count = max(int(500 * seconds / statistics.median(times)), 4 * batch)
            for length in (2 * batch * backend.lanes, count):  # The first pass is the warm-up.
                start = time.perf_counter()
                sum(1 for _ in detector.stream([images[i % len(images)] for i in range(length)]))
                rates[batch] = length / (time.perf_counter() - start)
        gpu_memory = None
        if isinstance(backend, GpuBackend):
            with backend.gpu.current():
                gpu_memory = (backend.gpu.used_memory() - gpu_memory_before) / 1e6
    return Timing(
        backend=backend.name,
        device=backend.device,
        precision=detector.spec.precision,
        runs=len(times),
        latency_ms=percentiles(times),
        stages_ms={name: statistics.median(s[name] for s in samples) for name in samples[0]},
        images_per_s=max(rates.values()),
        images_per_s_by_batch=rates,
        load_s=loaded,
        host_memory_mb=peak_host_memory() / 1e6,
        gpu_memory_mb=gpu_memory,
    )


def peak_host_memory() -> int:
    """In bytes. Linux's own count comes first: getrusage's starts from the parent process's."""
    if sys.platform == "linux":
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def median_latency(detector: Detector, files: Sequence[Path]) -> float:
    """A quick figure in milliseconds, from a few of `files`."""
    channels = detector.spec.transform.channels
    images = [load_frame(file, channels).pixels for file in spread(files, 4)]
    warm_up(detector.predict, images)
    return statistics.median(time_calls(detector.predict, images, 0.5))
