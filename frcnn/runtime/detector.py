"""`Detector`: from an image to boxes in its own pixels, on any backend."""

import ctypes
import os
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, Literal, NamedTuple, overload

import numpy as np

from frcnn.core.boxes import rescale
from frcnn.core.contract import Arrays
from frcnn.core.detections import Detections
from frcnn.core.errors import FrcnnError
from frcnn.core.files import StrPath
from frcnn.core.spec import ModelSpec, Size
from frcnn.media.device_arrays import is_on_gpu, with_this_threads_stream
from frcnn.media.images import ENCODED, ImageLike, load_frame
from frcnn.runtime.backends.base import Backend, Stages, timed, usable_cores
from frcnn.runtime.backends.choose import open_backend
from frcnn.runtime.finish_nms import read_image, run_until_settled
from frcnn.runtime.model_files import EngineFile, OnnxFile, read_model
from frcnn.runtime.pipeline import OnConsumersThread, Steps, run_in_order

_BACKENDS: "weakref.WeakSet[Backend]" = weakref.WeakSet()


def _never_free_inherited_backends() -> None:
    """A forked child has none of a backend's threads, and freeing it would wait for them."""
    for backend in _BACKENDS:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(backend))  # Not even as Python exits.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_never_free_inherited_backends)


class _Prepared(NamedTuple):
    size: Size
    data: Any


class Detector:
    """Runs an ONNX file or an engine that frcnn made. One detector can serve many threads.

    `device` is "auto", "cpu", "cuda" or "cuda:N". `max_batch` bounds the batches of `stream` and
    `predict_batch`, and `threads` the cores that a model on the CPU uses.
    """

    def __init__(
        self,
        model: StrPath | OnnxFile | EngineFile,
        device: str = "auto",
        *,
        max_batch: int | None = None,
        threads: int | None = None,
    ) -> None:
        loaded = model if isinstance(model, OnnxFile | EngineFile) else read_model(model)
        self._adopt(open_backend(loaded, device, max_batch, threads))

    @classmethod
    def from_backend(cls, backend: Backend) -> "Detector":
        detector = cls.__new__(cls)
        detector._adopt(backend)
        return detector

    def _adopt(self, backend: Backend) -> None:
        self.backend, self._process = backend, os.getpid()
        _BACKENDS.add(backend)

    @property
    def spec(self) -> ModelSpec:
        return self.backend.spec

    def predict(
        self,
        image: ImageLike,
        conf: float | None = None,
        *,
        bgr: bool = False,
        stages: Stages | None = None,
    ) -> Detections:
        """Detect in a path, encoded bytes, a PIL image or a (height, width, 3) uint8 RGB array.

        The array may be on the GPU, and with `bgr` it is in OpenCV's order. `conf` keeps scores
        of at least that much. A dict passed as `stages` receives each stage's milliseconds.
        """
        check_conf(self.spec, conf)
        image = self.backend.borrow(image) if is_on_gpu(image) else image
        prepared = self._prepare(image, bgr, stages)[1]
        outputs = self._run([prepared], stages)
        with timed(stages, "postprocess"):
            return self._detections(outputs, 0, prepared.size, conf)

    def predict_batch(
        self, images: Iterable[ImageLike], conf: float | None = None, *, bgr: bool = False
    ) -> list[Detections]:
        """One result for each image, in order, each as if the image had been run alone."""
        return list(self.stream(images, conf, bgr=bgr))

    @overload
    def stream(
        self, frames: Iterable[ImageLike], conf: float | None = ..., *, bgr: bool = ...
    ) -> Iterator[Detections]: ...

    @overload
    def stream(
        self,
        frames: Iterable[ImageLike],
        conf: float | None = ...,
        *,
        bgr: bool = ...,
        return_errors: Literal[True],
    ) -> Iterator[Detections | FrcnnError]: ...

    def stream(
        self,
        frames: Iterable[ImageLike],
        conf: float | None = None,
        *,
        bgr: bool = False,
        return_errors: bool = False,
    ) -> Iterator[Detections | FrcnnError]:
        """Results in order, while later frames are decoded and copied.

        `frames` is read a little ahead, on another thread, and may reuse one buffer. With
        `return_errors`, a bad frame yields its `FrcnnError` and the stream goes on. Frames on the
        GPU are batched if they come as a list or as one array, and otherwise run one at a time.
        """
        check_conf(self.spec, conf)
        if isinstance(frames, ENCODED) or not isinstance(frames, Iterable) or _is_image(frames):
            raise FrcnnError("Expected a list or an iterator of images: for one, use predict().")
        all_at_hand = isinstance(frames, list | tuple | np.ndarray) or is_on_gpu(frames)
        if all_at_hand:
            frames = [self._borrow_now(image) for image in frames]
        else:
            frames = with_this_threads_stream(frames, self.backend.device)

        def take(image: ImageLike) -> ImageLike | OnConsumersThread:
            if isinstance(image, FrcnnError):
                raise image
            if isinstance(image, ENCODED):
                return bytes(image) if isinstance(image, bytearray | memoryview) else image
            if is_on_gpu(image):
                # The iterator may have written it on a stream of this thread, or the consumer on
                # one of its own. Borrowing it on both threads waits for both.
                self.backend.borrow(image)
                return OnConsumersThread(lambda: self.predict(image, conf, bgr=bgr))
            frame = load_frame(image, self.spec.transform.channels, bgr=bgr)
            if isinstance(image, np.ndarray) and not all_at_hand:
                return replace(frame, pixels=frame.host_pixels().copy())
            return frame

        def run(batch: Sequence[_Prepared]) -> list[Detections | FrcnnError]:
            outputs = self._run(batch, None)
            results: list[Detections | FrcnnError] = []
            for i, prepared in enumerate(batch):
                try:
                    results.append(self._detections(outputs, i, prepared.size, conf))
                except FrcnnError as error:
                    results.append(error)
            return results

        def results(steps: Steps) -> Iterator[Detections | FrcnnError]:
            with closing(run_in_order(frames, steps)) as finished:
                for result in finished:
                    expected = return_errors and isinstance(result, FrcnnError)
                    if isinstance(result, Exception) and not expected:
                        raise result
                    yield result

        # On a CPU the network needs the cores. A GPU can outrun several decoders.
        share = 4 if self.backend.device == "cpu" else 1
        return results(
            Steps(
                take=take,
                prepare=lambda image: self._prepare(image, bgr, None),
                run=run,
                max_batch=self.backend.max_batch,
                lanes=self.backend.lanes,
                preparers=min(max(usable_cores() // share, 1), 8),
            )
        )

    def close(self) -> None:
        """In a forked child this frees nothing: the detector is its parent's."""
        if os.getpid() == self._process:
            self.backend.close()

    def __enter__(self) -> "Detector":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _borrow_now(self, image: ImageLike) -> ImageLike | FrcnnError:
        """A failure is kept, to be reported in the image's turn."""
        try:
            return self.backend.borrow(image) if is_on_gpu(image) else image
        except FrcnnError as error:
            return error

    def _prepare(
        self, image: ImageLike, bgr: bool, stages: Stages | None
    ) -> tuple[Size, _Prepared]:
        with timed(stages, "decode"):
            frame = load_frame(image, self.spec.transform.channels, bgr=bgr)
        padded = self.spec.input_size(frame.size)
        with timed(stages, "preprocess"):
            return padded, _Prepared(frame.size, self.backend.prepare(frame))

    def _run(self, batch: Sequence[_Prepared], stages: Stages | None) -> Arrays:
        data = [prepared.data for prepared in batch]
        return run_until_settled(
            lambda suppressed: self.backend.run(data, suppressed, stages), self.spec
        )

    def _detections(self, outputs: Arrays, i: int, size: Size, conf: float | None) -> Detections:
        boxes, scores, labels = read_image(outputs, i, self.spec)
        boxes = rescale(boxes, self.spec.transform.resized(size), size)
        found = Detections(boxes, scores, labels, size, self.spec.class_names)
        return found if conf is None else found[scores >= conf]


def check_conf(spec: ModelSpec, conf: float | None) -> None:
    kept = spec.detections.score_threshold
    if not (conf is None or isinstance(conf, int | float | np.number)):
        raise FrcnnError(f"conf must be a number from {kept:g} to 1, got {type(conf).__name__}.")
    if conf is not None and not kept <= conf <= 1:
        raise FrcnnError(
            f"conf must be from {kept:g} to 1, got {conf!s:.20}: the export kept only scores above "
            f"{kept:g}. For lower ones, export with a lower --score-threshold."
        )


def _is_image(frames: Any) -> bool:
    """Whether this is one (height, width, bands) array, whose rows would pass for grey images."""
    shape: tuple[int, ...] = getattr(frames, "shape", ())
    return len(shape) == 3 and shape[2] <= 4
