"""Follows cameras and live streams together, each on a thread, and reconnects when they falter."""

import logging
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from frcnn.core.errors import FrcnnError
from frcnn.core.files import StrPath
from frcnn.media.origins import Origin
from frcnn.media.video import Damage, Video, VideoFrame

RECONNECT_S = 60
_RETRY_S = 1
log = logging.getLogger(__name__)
News = tuple[Video, VideoFrame | FrcnnError]
"""The video that was added, with its newest frame or with the reason why it has ended."""


def read_video(
    source: StrPath | int, *, every: int = 1, reconnect: float = RECONNECT_S
) -> Generator[NDArray[np.uint8], None, None]:
    """The upright RGB frames of a file, a camera's number or a URL, for `Detector.stream`.

    It gives every `every`th frame. A live source gives its newest each time, and is tried again
    for `reconnect` seconds if it drops. Damage is logged, and the frames after it follow.
    """
    if not (isinstance(every, int) and every >= 1):
        raise FrcnnError(f"every must be a whole number from 1 up, got {every!r:.40}.")
    return _pixels_of(Video(Origin.parse(str(source))), Every(every), reconnect)


def _pixels_of(
    video: Video, is_due: "Every", reconnect: float
) -> Generator[NDArray[np.uint8], None, None]:
    with closing(LiveFeeds(reconnect)) as feeds:
        if video.live:
            feeds.add(video)
        for item in (item for news in feeds for _, item in news) if video.live else video:
            if isinstance(item, FrcnnError):
                raise item
            if isinstance(item, Damage):
                log.warning("%s", item.describe(video.origin))
            elif is_due(item):
                yield item.pixels


class Every:
    """Passes frames 0, n, 2n and so on. Where one of those was dropped, it passes the next."""

    def __init__(self, step: int) -> None:
        self._step, self._next = step, 0

    def __call__(self, frame: VideoFrame) -> bool:
        if is_due := frame.index >= self._next:
            self._next = (frame.index // self._step + 1) * self._step
        return is_due


class LiveFeeds:
    """A feed that gives no frame for `patience` seconds has ended."""

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._changed = threading.Condition()
        self._newest: dict[Video, VideoFrame] = {}
        self._endings: list[News] = []
        self._running = 0
        self._closed = threading.Event()

    def add(self, video: Video) -> None:
        with self._changed:
            self._running += 1
        # A daemon, since nothing can interrupt a stalled read.
        threading.Thread(target=self._run, args=(video,), daemon=True).start()

    def __iter__(self) -> Iterator[list[News]]:
        """Each time, all that is new. Frames that nobody took in time are dropped."""
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._newest or self._endings or not self._running)
                news: list[News] = [*self._newest.items(), *self._endings]
                self._newest, self._endings = {}, []
            if not news:
                return
            yield news

    def close(self) -> None:
        self._closed.set()

    def _run(self, video: Video) -> None:
        try:
            for frame in self._frames(video):
                with self._changed:
                    self._newest[video] = frame
                    self._changed.notify()
                if self._closed.is_set():
                    return
        except Exception as error:
            failed = FrcnnError(f"Cannot read {video.origin}: {type(error).__name__}.")
            with self._changed:
                self._endings.append((video, error if isinstance(error, FrcnnError) else failed))
        finally:
            with self._changed:
                self._running -= 1
                self._changed.notify()

    def _frames(self, first: Video) -> Iterator[VideoFrame]:
        """Frame numbers and times carry on from one connection to the next."""
        origin, began = first.origin, time.monotonic()
        unused: list[Video] = [first]
        count, offset, latest, lost_at = 0, Fraction(0), Fraction(0), None
        while not self._closed.is_set():
            first_index, failure = count, None
            try:
                for frame in unused.pop() if unused else Video(origin):
                    if isinstance(frame, Damage):
                        log.info("%s", frame.describe(origin))
                        continue
                    if lost_at is not None:
                        offset = max(Fraction(time.monotonic() - began), latest + 1 / first.rate)
                    count, latest, lost_at = (
                        first_index + frame.index + 1,
                        offset + frame.time,
                        None,
                    )
                    yield replace(frame, index=count - 1, time=latest)
            except FrcnnError as error:
                failure = error
            if not (self._patience or failure):
                return
            if lost_at is None:
                lost_at = time.monotonic()
                log.info("Lost %s: trying again for %g s.", origin, self._patience)
            if time.monotonic() - lost_at >= self._patience:
                cause = f" {failure}" if failure else ""
                raise FrcnnError(f"{origin} did not come back in {self._patience:g} s.{cause}")
            self._closed.wait(min(_RETRY_S, self._patience))
