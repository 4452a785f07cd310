"""Overlaps reading, preparing and running, in order and in bounded memory.

One thread reads the input, a few prepare items, and `lanes` run batches. A batch is whatever is
ready when a lane comes free, so a slow source never waits for one to fill.
"""

import queue
import threading
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Steps:
    """What to do with each item. An exception from any step becomes that item's result."""

    take: Callable[[Any], Any]
    """Called before the next item is read. Returns the item, or else an `OnConsumersThread`."""
    prepare: Callable[[Any], tuple[Hashable, Any]]
    """Returns a key that a batch must share, and the prepared item."""
    run: Callable[[Sequence[Any]], Sequence[Any]]
    max_batch: int
    lanes: int
    preparers: int


@dataclass(frozen=True)
class OnConsumersThread:
    """Work that gives an item's result in place of the other steps. Reading waits for it."""

    work: Callable[[], Any]


@dataclass(eq=False)
class _Job:
    number: int
    key: Hashable = None
    item: Any = None
    done: Future[Any] = field(default_factory=Future)


class _Pipeline:
    def __init__(self, steps: Steps) -> None:
        self.steps = steps
        self.room = threading.Semaphore((steps.lanes + 1) * steps.max_batch + steps.preparers)
        self.order: queue.SimpleQueue[_Job | BaseException | None] = queue.SimpleQueue()
        self.ready: list[_Job] = []
        self.lock = threading.Lock()
        self.stopped = False
        self.preparers = ThreadPoolExecutor(steps.preparers, "frcnn-prepare")
        self.runners = ThreadPoolExecutor(steps.lanes, "frcnn-run")

    def read(self, items: Iterator[Any]) -> None:
        try:
            for number, item in enumerate(items):
                job = self.take(number, item)
                held_back = isinstance(job.item, OnConsumersThread)
                self.order.put(job)
                while held_back and not self.stopped and not job.done.done():
                    wait([job.done], timeout=0.5)
                self.room.acquire()
                if self.stopped:
                    return
        except BaseException as error:
            self.order.put(error)
        self.order.put(None)

    def take(self, number: int, item: Any) -> _Job:
        job = _Job(number)
        try:
            job.item = self.steps.take(item)
            if not isinstance(job.item, OnConsumersThread):
                self.preparers.submit(self.prepare, job)
        except Exception as error:
            job.done.set_result(error)
        return job

    def prepare(self, job: _Job) -> None:
        try:
            job.key, job.item = self.steps.prepare(job.item)
        except Exception as error:
            job.done.set_result(error)
            return
        with self.lock:
            self.ready.append(job)
        with suppress(RuntimeError):  # The consumer has gone, and the pool with it.
            self.runners.submit(self.run)

    def run(self) -> None:
        with self.lock:
            self.ready.sort(key=lambda job: job.number)
            alike = [job for job in self.ready if job.key == self.ready[0].key]
            batch = alike[: self.steps.max_batch]
            self.ready = [job for job in self.ready if job not in batch]
        try:
            results = self.steps.run([job.item for job in batch]) if batch else []
        except Exception as error:
            results = [error] * len(batch)
        for job, result in zip(batch, results, strict=True):
            job.item = None
            job.done.set_result(result)


def run_in_order(items: Iterable[Any], steps: Steps) -> Generator[Any, None, None]:
    """Each item's result, or its exception. An exception from `items` itself is raised in turn."""
    pipeline = _Pipeline(steps)
    # A daemon, since nothing can interrupt a source that blocks, such as a stalled camera.
    threading.Thread(target=pipeline.read, args=(iter(items),), daemon=True).start()
    try:
        while (job := pipeline.order.get()) is not None:
            if isinstance(job, BaseException):
                raise job
            if isinstance(job.item, OnConsumersThread):
                job.done.set_result(_result_or_error(job.item.work))
            result = job.done.result()
            pipeline.room.release()
            yield result
    finally:
        pipeline.stopped = True
        pipeline.room.release()
        pipeline.preparers.shutdown(cancel_futures=True)
        pipeline.runners.shutdown(cancel_futures=True)


def _result_or_error(work: Callable[[], Any]) -> Any:
    try:
        return work()
    except Exception as error:
        return error
