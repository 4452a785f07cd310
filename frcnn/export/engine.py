"""Builds a TensorRT engine from an exported ONNX file."""

import dataclasses
import hashlib
import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from tqdm import tqdm

from frcnn.core.contract import input_types
from frcnn.core.errors import FrcnnError, install_hint
from frcnn.core.files import CacheEntry, StrPath
from frcnn.core.outputs import Output, check_outputs, locked, write_all
from frcnn.core.spec import ModelSpec, Size
from frcnn.export.checks import probe
from frcnn.export.graph import fixed_to_camera
from frcnn.runtime.backends.choose import parse_device
from frcnn.runtime.backends.cuda.backend import GpuBackend
from frcnn.runtime.backends.cuda.driver import Gpu, gpu_names
from frcnn.runtime.backends.cuda.tensorrt import (
    TURING,
    import_tensorrt,
    logger_for,
    open_network,
    refuse_too_old_for_rtx,
)
from frcnn.runtime.model_files import (
    ENGINE,
    ENGINE_INFO,
    EngineFile,
    EngineInfo,
    OnnxFile,
    check_batch,
    info_path,
    is_engine,
    names_beside,
    read_onnx,
)

log = logging.getLogger(__name__)


def build_engine(
    model: StrPath,
    output: StrPath,
    *,
    max_batch: int = 1,
    image_size: Size | None = None,
    max_image_side: int | None = None,
    workspace: int | None = None,
    device: str = "auto",
    progress: bool = False,
    force: bool = False,
) -> EngineInfo:
    """Write the engine to `output`, and its description to `output` + ".json".

    `image_size` (height, width) fixes it to one camera. Otherwise a standalone model takes
    pictures with sides of up to `max_image_side`. `workspace` limits TensorRT's scratch memory, in
    MiB. With a GPU at hand, nothing is written unless the engine passes its probe.
    `force` lets it replace a file that is not an earlier engine.
    """
    onnx_file = read_onnx(model)
    spec = fixed_to_camera(model, onnx_file.spec, image_size)
    if max_image_side is not None:
        if spec.image_size or not spec.standalone:
            raise FrcnnError("--max-image-side is for a standalone model that takes any size.")
        spec = dataclasses.replace(spec, max_image_side=max_image_side)
    check_batch(max_batch)
    if not is_engine(output):
        raise FrcnnError(f"An engine's name must end in .engine or .plan, got {output}.")
    engine = Output(Path(output), ENGINE, force)
    description = Output(info_path(output), ENGINE_INFO, force)
    names = names_beside(output, spec.class_names, force) if spec.standalone else {}
    check_outputs([engine, description, *names], [model])
    trt = import_tensorrt()
    index = parse_device(device)
    if index is None:
        raise FrcnnError("Engines are for GPUs: on a CPU, run the ONNX file itself.")

    with locked(engine):
        with ExitStack() as owner:
            # Only TensorRT for RTX can build with no GPU.
            needs_gpu = trt.__name__ == "tensorrt" or device != "auto" or gpu_names()
            gpu = Gpu(index, owner) if needs_gpu else None
            plan = _build_interruptibly(trt, gpu, onnx_file, spec, max_batch, workspace, progress)
        info = EngineInfo(
            sha256=hashlib.sha256(plan).hexdigest(),
            library=trt.__name__,
            version=trt.__version__,
            gpu=gpu.name if gpu else None,
            max_batch=max_batch,
            spec=spec,
        )
        if gpu:
            _check(trt, EngineFile(Path(output), plan, info), index, onnx_file, model)
        else:
            log.info("There is no GPU here, so the engine was built but not run.")
        # The description goes first: an engine with none beside it is not known to be ours.
        with engine.writing() as scratch:
            scratch.write_bytes(plan)
            write_all(names | {description: info.to_json().encode()})
    return info


def profile_shapes(spec: ModelSpec, max_batch: int) -> list[dict[str, list[tuple[int, ...]]]]:
    """For each optimisation profile, the smallest, usual and largest shape of each input.

    A profile reserves memory for its greatest height and its greatest width at once. If no image
    has both, wide and tall images get a profile each, in that order. A standalone graph has
    only one, since no range of heights and widths holds just the wide pictures.
    """
    sizes, (height, width) = spec.input_sizes(), spec.fed_size(spec.typical_image_size())
    if spec.standalone:
        sizes = [spec.image_size or (1, 1), spec.largest_fed_size()]
        height, width = min(height, sizes[1][0]), min(width, sizes[1][1])
    groups = [((height, width), sizes)]
    if (max(h for h, _ in sizes), max(w for _, w in sizes)) not in sizes:
        groups = [
            ((height, width), [(h, w) for h, w in sizes if h <= w]),
            ((width, height), [(h, w) for h, w in sizes if h >= w]),
        ]
    profiles = []
    for usual, members in groups:
        heights, widths = zip(*members, strict=True)
        corners = (
            input_types(spec, 1, (min(heights), min(widths))),
            input_types(spec, max_batch, usual),
            input_types(spec, max_batch, (max(heights), max(widths))),
        )
        profiles.append({name: [corner[name].shape for corner in corners] for name in corners[0]})
    return profiles


def _build_interruptibly(trt: Any, gpu: Gpu | None, *job: Any) -> bytes:
    """Builds on another thread: on this one, Ctrl-C would be raised inside TensorRT's callbacks."""
    stop = threading.Event()

    def work() -> bytes:
        with ExitStack() as owner:
            if gpu:
                owner.enter_context(gpu.current())
            return _build(trt, gpu, stop, *job)

    with ThreadPoolExecutor(1) as pool:
        try:
            return pool.submit(work).result()
        finally:
            stop.set()


def _build(
    trt: Any,
    gpu: Gpu | None,
    stop: threading.Event,
    model: OnnxFile,
    spec: ModelSpec,
    max_batch: int,
    workspace: int | None,
    progress: bool,
) -> bytes:
    logger = logger_for(trt)
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse(model.data):
        error = parser.get_error(0)
        where = f" its {error.node_operator()} node" if error.node_operator() else " the model"
        reason = " ".join(error.desc().split()).rstrip(".")
        raise FrcnnError(f"{trt.__name__} {trt.__version__} cannot read{where}: {reason}.")

    config = builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)
    if workspace is not None:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, workspace << 20)
    for inputs in profile_shapes(spec, max_batch):
        profile = builder.create_optimization_profile()
        for name, shapes in inputs.items():
            profile.set_shape(name, *shapes)
        config.add_optimization_profile(profile)
    if trt.__name__ == "tensorrt_rtx":
        _configure_rtx(trt, config, gpu, spec)

    stored, timings = CacheEntry("timing", trt.__version__, gpu and gpu.name), None
    if trt.__name__ == "tensorrt":  # TensorRT for RTX times nothing while it builds.
        for blob in (stored.read(), b""):  # A stale cache is refused, and then we start afresh.
            timings = config.create_timing_cache(blob)
            if timings is not None and config.set_timing_cache(timings, ignore_mismatch=False):
                break

    with tqdm(desc="Building", leave=False, disable=None if progress else True) as bar:
        config.progress_monitor = monitor = _monitor(trt, bar, stop)
        logger.take()
        plan = builder.build_serialized_network(network, config)
        del monitor
    if plan is None:
        raise FrcnnError(f"{trt.__name__} {trt.__version__} cannot build it: {logger.take()}.")
    if timings is not None:
        stored.write(bytes(timings.serialize() or b""))
    return bytes(plan)


def _configure_rtx(trt: Any, config: Any, gpu: Gpu | None, spec: ModelSpec) -> None:
    config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # Or it cannot capture CUDA graphs.
    if gpu is None or gpu.architecture > TURING:
        return  # By default, an engine is for all later cards.
    refuse_too_old_for_rtx(gpu)
    if spec.precision == "fp32":
        raise FrcnnError(
            f"TensorRT for RTX has no fp32 matrix products for this {gpu.name}: export with "
            f"--precision fp16, or {install_hint('tensorrt')}."
        )
    config.num_compute_capabilities = 1
    config.set_compute_capability(trt.ComputeCapability.SM75, 0)


def _monitor(trt: Any, bar: Any, stop: threading.Event) -> Any:
    class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
        """Shows the innermost phase."""

        def __init__(self) -> None:
            trt.IProgressMonitor.__init__(self)
            self.steps: dict[str, int] = {}

        def phase_start(self, phase: str, parent: str | None, steps: int) -> None:
            self.steps[phase] = steps

        def step_complete(self, phase: str, step: int) -> bool:
            bar.set_description(phase, refresh=False)
            bar.total = self.steps.get(phase)
            bar.update(step + 1 - bar.n)
            return not stop.is_set()

        def phase_finish(self, phase: str) -> None:
            self.steps.pop(phase, None)

    return Monitor()


def _check(trt: Any, engine: EngineFile, index: int, model: OnnxFile, source: StrPath) -> None:
    stored = model.metadata.get(probe.PROBE_KEY)
    expected = probe.Probe.from_json(stored, source) if stored else probe.Probe("", ())
    with closing(
        GpuBackend(engine.spec, index, 1, lambda *on: open_network(trt, engine, *on))
    ) as backend:
        backend.always_details = True
        if probe.check_probe(backend, expected):
            log.info("The engine gives the export's answers on its stored probe.")
        else:
            log.warning(
                "The export's probe has no answers that this engine could repeat, so it is "
                "unchecked: run frcnn verify."
            )
