"""`Detector`: from an image to boxes in its own pixels, on any backend."""

import ctypes
import itertools
import logging
import math
import os
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, Literal, NamedTuple, overload

import numpy as np

from frcnn.core.boxes import Floats
from frcnn.core.choosing import Conf, thresholds_for
from frcnn.core.contract import Arrays, Status
from frcnn.core.detections import Detections
from frcnn.core.errors import FrcnnError
from frcnn.core.files import StrPath
from frcnn.core.spec import ModelSpec, Size, size_text
from frcnn.media.device_arrays import is_on_gpu, with_this_threads_stream
from frcnn.media.images import ENCODED, Croppable, ImageLike, is_tensor, load_frame
from frcnn.media.origins import Origin
from frcnn.runtime.backends.base import Backend, Stages, timed, usable_cores
from frcnn.runtime.backends.choose import open_backend
from frcnn.runtime.finish_nms import read_detections, run_until_settled
from frcnn.runtime.model_files import EngineFile, OnnxFile, read_model
from frcnn.runtime.pipeline import OnConsumersThread, Steps, run_in_order
from frcnn.runtime.tiles import Tiling, join_tiles

log = logging.getLogger(__name__)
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

    With `tile` (height, width), a larger image is run as tiles of that size, which share at least
    `overlap` pixels. Each call can also be given its own.
    """

    def __init__(
        self,
        model: StrPath | OnnxFile | EngineFile,
        device: str = "auto",
        *,
        max_batch: int | None = None,
        threads: int | None = None,
        tile: Size | None = None,
        overlap: int | None = None,
    ) -> None:
        tiling = _tiling(tile, overlap)
        loaded = model if isinstance(model, OnnxFile | EngineFile) else read_model(model)
        self._adopt(open_backend(loaded, device, max_batch, threads), tiling)

    @classmethod
    def from_backend(cls, backend: Backend) -> "Detector":
        detector = cls.__new__(cls)
        detector._adopt(backend)
        return detector

    def _adopt(self, backend: Backend, tiling: Tiling | None = None) -> None:
        self.backend, self.tiling, self._process = backend, tiling, os.getpid()
        self.bounds_hit = 0
        """How many images have hit a bound of a standalone graph."""
        self._has_suggested_tiles = False
        _BACKENDS.add(backend)

    @property
    def spec(self) -> ModelSpec:
        return self.backend.spec

    def predict(
        self,
        image: ImageLike,
        conf: Conf = None,
        *,
        bgr: bool = False,
        only: Iterable[str] | None = None,
        tile: Size | None = None,
        overlap: int | None = None,
        stages: Stages | None = None,
    ) -> Detections:
        """Detect in a path, encoded bytes, a PIL image or a (height, width, 3) uint8 RGB array.

        The array may be on the GPU, and with `bgr` it is in OpenCV's order. `conf` keeps scores
        of at least that much, and may be a dict by class name. `only` keeps those classes. A dict
        passed as `stages` receives each stage's milliseconds.
        """
        thresholds = thresholds_for(self.spec, conf, only)
        image = self.backend.borrow(image) if is_on_gpu(image) else image
        if tiling := _tiling(tile, overlap) or self.tiling:
            return _above(self._predict_tiled(image, tiling, bgr), thresholds)
        return _above(self._predict_whole(image, bgr, stages), thresholds)

    def _predict_tiled(self, image: ImageLike, tiling: Tiling, bgr: bool) -> Detections:
        whole = Croppable(image, self.spec.transform.channels, bgr=bgr)
        windows = tiling.windows(whole.size)
        tiles = itertools.starmap(whole.crop, windows.reshape(-1, 4).tolist())
        results = self._stream_whole(tiles, bgr=False, return_errors=False, are_tiles=True)
        return join_tiles(windows, list(results), whole.size)

    def _predict_whole(self, image: ImageLike, bgr: bool, stages: Stages | None) -> Detections:
        prepared = self._prepare(image, bgr, stages)[1]
        self._suggest_tiles(prepared.size)
        outputs = self._run([prepared], stages)
        with timed(stages, "postprocess"):
            return self._detections(outputs, 0, prepared.size)

    def predict_batch(
        self,
        images: Iterable[ImageLike],
        conf: Conf = None,
        *,
        bgr: bool = False,
        only: Iterable[str] | None = None,
        tile: Size | None = None,
        overlap: int | None = None,
    ) -> list[Detections]:
        """One result for each image, in order, each as if the image had been run alone."""
        return list(self.stream(images, conf, bgr=bgr, only=only, tile=tile, overlap=overlap))

    @overload
    def stream(
        self,
        frames: Iterable[ImageLike],
        conf: Conf = ...,
        *,
        bgr: bool = ...,
        only: Iterable[str] | None = ...,
        tile: Size | None = ...,
        overlap: int | None = ...,
    ) -> Iterator[Detections]: ...

    @overload
    def stream(
        self,
        frames: Iterable[ImageLike],
        conf: Conf = ...,
        *,
        bgr: bool = ...,
        only: Iterable[str] | None = ...,
        tile: Size | None = ...,
        overlap: int | None = ...,
        return_errors: Literal[True],
    ) -> Iterator[Detections | FrcnnError]: ...

    def stream(
        self,
        frames: Iterable[ImageLike],
        conf: Conf = None,
        *,
        bgr: bool = False,
        only: Iterable[str] | None = None,
        tile: Size | None = None,
        overlap: int | None = None,
        return_errors: bool = False,
    ) -> Iterator[Detections | FrcnnError]:
        """Results in order, while later frames are decoded and copied.

        `frames` is read a little ahead, on another thread, and may reuse one buffer. With
        `return_errors`, a bad frame yields its `FrcnnError` and the stream goes on. Frames on the
        GPU are batched if they come as a list or as one array, and otherwise run one at a time.
        """
        thresholds = thresholds_for(self.spec, conf, only)
        _refuse_single(frames)
        if tiling := _tiling(tile, overlap) or self.tiling:
            results = self._stream_tiled(frames, tiling, bgr, return_errors)
        else:
            results = self._stream_whole(frames, bgr, return_errors)
        return (x if isinstance(x, FrcnnError) else _above(x, thresholds) for x in results)

    def _stream_tiled(
        self, frames: Iterable[ImageLike], tiling: Tiling, bgr: bool, return_errors: bool
    ) -> Iterator[Any]:
        """One image at a time, since its tiles already keep the network busy."""
        for image in frames:
            try:
                yield self.predict(image, bgr=bgr, tile=tiling.size, overlap=tiling.overlap)
            except FrcnnError as error:
                if not return_errors:
                    raise
                yield error

    def _stream_whole(
        self, frames: Iterable[ImageLike], bgr: bool, return_errors: bool, are_tiles: bool = False
    ) -> Iterator[Any]:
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
                return OnConsumersThread(
                    lambda: self._predict_whole(self.backend.borrow(image), bgr, None)
                )
            frame = load_frame(image, self.spec.transform.channels, bgr=bgr)
            if (isinstance(image, np.ndarray) or is_tensor(image)) and not all_at_hand:
                return replace(frame, pixels=frame.host_pixels().copy())
            return frame

        def run(batch: Sequence[_Prepared]) -> list[Detections | FrcnnError]:
            outputs = self._run(batch, None)
            results: list[Detections | FrcnnError] = []
            for i, prepared in enumerate(batch):
                if not are_tiles:
                    self._suggest_tiles(prepared.size)
                try:
                    results.append(self._detections(outputs, i, prepared.size))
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
        fed_size = self.spec.fed_size(frame.size)
        with timed(stages, "preprocess"):
            return fed_size, _Prepared(frame.size, self.backend.prepare(frame))

    def _run(self, batch: Sequence[_Prepared], stages: Stages | None) -> Arrays:
        data = [prepared.data for prepared in batch]
        return run_until_settled(lambda vetoes: self.backend.run(data, vetoes, stages), self.spec)

    def _detections(self, outputs: Arrays, i: int, size: Size) -> Detections:
        if self.spec.standalone and outputs["status"][i, 0] & Status.BOUND_HIT.value:
            self._note_bound_hit()
        return read_detections(outputs, i, self.spec, size)

    def _note_bound_hit(self) -> None:
        self.bounds_hit += 1
        if self.bounds_hit == 1:
            log.warning(
                "An image hit a bound of this standalone model's graph, so some of its detections "
                "may be missing or extra: export with a higher --nms-bounds, or without "
                "--standalone."
            )

    def _suggest_tiles(self, size: Size) -> None:
        """Once, where an image is shrunk so far that its objects may vanish."""
        usual, shrunk = self.spec.trained_on, size[0] / self.spec.transform.resized(size)[0]
        is_huge = math.prod(size) > 6 * math.prod(usual) if usual else shrunk >= 8
        if is_huge and shrunk > 2 and not self._has_suggested_tiles:
            self._has_suggested_tiles = True
            log.warning(
                "A %s image is shrunk %.0f times%s. If its objects are small, add --tile %s, or "
                "tile=(height, width) in Python.",
                size_text(size),
                shrunk,
                f", and the model was made from images of about {size_text(usual)}"
                if usual
                else "",
                size_text(usual) if usual else "HEIGHTxWIDTH, the size of the training images",
            )


def _tiling(tile: Size | None, overlap: int | None) -> Tiling | None:
    if tile is None and overlap is not None:
        raise FrcnnError("overlap is for tiles: give tile too.")
    return None if tile is None else Tiling.of(tile, overlap)


def _above(found: Detections, thresholds: Floats) -> Detections:
    return found[found.scores >= thresholds[found.labels]] if thresholds.any() else found


def _refuse_single(frames: Any) -> None:
    """The rows of one image would pass for grey images, and a path's letters for paths."""
    shape: tuple[int, ...] = getattr(frames, "shape", ())
    is_array = len(shape) == 3 and (shape[2] <= 4 or (is_tensor(frames) and shape[0] <= 4))
    if not (is_array or isinstance(frames, ENCODED) or not isinstance(frames, Iterable)):
        return
    cure = "for one, use predict()"
    if isinstance(frames, str | os.PathLike | int):
        if os.path.isdir(str(frames)):
            cure = 'for a folder, use stream(sorted(Path(folder).glob("*.jpg")))'
        elif Origin.parse(str(frames)).is_video:
            cure = "for a video, use stream(frcnn.read_video(...))"
    raise FrcnnError(f"Expected a list or an iterator of images: {cure}.")
