"""Spreads `frcnn predict`'s tasks over a Ray cluster."""

import contextlib
import itertools
import json
import logging
import os
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import numpy as np

from frcnn.core.errors import FrcnnError, first_line, require
from frcnn.core.urls import shown
from frcnn.jobs.formats import Result
from frcnn.jobs.running import Options, run_tasks
from frcnn.jobs.tasks import Task
from frcnn.runtime.backends.choose import can_run_onnx_on_gpu, parse_device
from frcnn.runtime.detector import Detector
from frcnn.runtime.model_files import EngineFile, OnnxFile

TASKS_A_BLOCK = 32
_LINES_AT_A_TIME = 256
LOOPBACK = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
"""Despite its name, the second keeps Ray on loopback on any system."""
_MOST_CORES_A_WORKER = 4
log = logging.getLogger(__name__)


@contextlib.contextmanager
def private_ray() -> Iterator[Any]:
    """Ray, such that nodes started here listen on loopback and contact nobody."""
    os.environ.update(LOOPBACK)
    ray = require("ray", "ray")
    # Even with the dashboard and reports off, this server queries cloud metadata addresses. No
    # public setting stops it, which is why pyproject.toml bounds Ray's version.
    node = require("ray._private.node", "ray").Node
    start_api_server, node.start_api_server = node.start_api_server, lambda *args, **more: None
    try:
        yield ray
    finally:
        node.start_api_server = start_api_server


class _Worker:
    def __init__(self, shared: Any, device: str, threads: int, folder: str) -> None:
        # Relative paths then mean what they meant to the driver.
        with contextlib.suppress(OSError):
            os.chdir(folder)
        model, self._blocks, self._options = require("ray", "ray").get(shared[0])
        self._detector: Detector | FrcnnError
        try:
            self._detector = Detector(model, device, threads=threads)
        except FrcnnError as error:
            self._detector = error  # Raised here, it would only make Ray start the worker again.

    def __call__(self, batch: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """A few results at a time, so that a long video's are never all in memory."""
        lines = self._lines([task for block in batch["id"] for task in self._blocks[block]])
        while some := list(itertools.islice(lines, _LINES_AT_A_TIME)):
            yield {"line": np.array(some, object)}

    def _lines(self, tasks: list[Task]) -> Iterator[str]:
        try:
            if isinstance(self._detector, FrcnnError):
                raise self._detector
            yield from map(json.dumps, run_tasks(self._detector, tasks, self._options))
        except FrcnnError as error:
            yield json.dumps({"fatal": str(error)})


def split_into_blocks(tasks: Sequence[Task]) -> list[list[Task]]:
    """What a worker takes at a time: some images, or one video."""
    blocks = []
    for are_videos, alike in itertools.groupby(tasks, lambda task: task.source.is_video):
        group, size = list(alike), 1 if are_videos else TASKS_A_BLOCK
        blocks += [group[start : start + size] for start in range(0, len(group), size)]
    return blocks


def run_on_ray(
    model: OnnxFile | EngineFile, device: str, tasks: Sequence[Task], options: Options
) -> Generator[Result, None, None]:
    """`run_tasks`'s records, in its order, from the cluster at RAY_ADDRESS or else a local one."""
    if any(task.source.kind != "file" for task in tasks):
        raise FrcnnError("--ray is for files: run cameras and streams without it.")
    if parse_device(device) is None and isinstance(model, EngineFile):
        raise FrcnnError(f"{model.path} is an engine, and needs a GPU: on a CPU, run its .onnx.")
    if not tasks:
        return
    ray = _connect()
    try:
        workers, cores, on_gpu = _plan_workers(ray, model, device)
        blocks = split_into_blocks(tasks)
        workers = min(workers, len(blocks))
        log.info("Running on Ray, with %d workers on %s.", workers, "GPUs" if on_gpu else "CPUs")
        context = ray.data.DataContext.get_current()
        context.target_max_block_size = 1 << 20  # A worker hands over its results in such parts.
        context.execution_options.preserve_order = True
        context.enable_progress_bars = context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        # In a list, or Ray would hand each worker a copy of its own in the task's description.
        shared = [ray.put((model, blocks, options))]
        if on_gpu:
            where = "auto" if device == "auto" else "cuda"  # A worker sees only its own GPU.
        else:
            where = device if device.startswith("cpu") else "cpu"
        # Not `ray.data.range`: it runs tasks of its own, and the workers leave them no core.
        lines = ray.data.from_items(
            [{"id": i} for i in range(len(blocks))], override_num_blocks=len(blocks)
        ).map_batches(
            _Worker,
            fn_constructor_args=(shared, where, cores, os.getcwd()),
            batch_size=None,
            # One block at a time each, or one worker would queue several videos.
            compute=ray.data.ActorPoolStrategy(size=workers, max_tasks_in_flight_per_actor=1),
            num_cpus=0 if on_gpu else cores,
            num_gpus=int(on_gpu),
        )
        for batch in lines.iter_batches(batch_size=None, prefetch_batches=0):
            for record in map(json.loads, batch.get("line", ())):
                if "fatal" in record:
                    raise FrcnnError(record["fatal"])
                yield record
    except ray.exceptions.RayError as error:
        raise FrcnnError(f"The Ray job failed: {str(error).strip().splitlines()[-1]}") from error
    finally:
        ray.shutdown()


def _connect() -> Any:
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")
    quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
    if address := os.environ.get("RAY_ADDRESS"):
        ray = require("ray", "ray")
        try:
            ray.init(address, **quiet)
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise FrcnnError(
                f"Cannot reach Ray at {shown(address)}: {first_line(error)}."
            ) from error
    else:
        with private_ray() as ray:
            ray.init("local", include_dashboard=False, **quiet)
    require("ray.data", "ray")
    return ray


def _plan_workers(ray: Any, model: OnnxFile | EngineFile, device: str) -> tuple[int, int, bool]:
    """How many workers, the cores of each, and whether each has a GPU."""
    resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    gpus = int(sum(node.get("GPU", 0) for node in resources))
    cpus = [int(node["CPU"]) for node in resources if node.get("CPU", 0) >= 1]
    if not cpus:
        raise FrcnnError("The Ray cluster has no CPUs.")
    needs_gpu = isinstance(model, EngineFile) or device.startswith("cuda")
    if needs_gpu and not gpus:
        raise FrcnnError("The Ray cluster has no GPU.")
    may_use_gpu = gpus and device == "auto" and model.spec.target == "gpu"
    # Only a node with a GPU knows whether it has the libraries too.
    ask_a_node = ray.remote(num_cpus=0, num_gpus=1)(can_run_onnx_on_gpu)
    if needs_gpu or (may_use_gpu and ray.get(ask_a_node.remote())):
        return gpus, max(sum(cpus) // gpus, 1), True
    # Several small workers lose less to waiting on each other's threads than one large one.
    cores = min(max(min(cpus) // 2, 1), _MOST_CORES_A_WORKER)
    return sum(count // cores for count in cpus), cores, False
