"""Follows cameras and live streams together, each on a thread, and reconnects when they falter."""

import logging
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction

from frcnn.core.errors import FrcnnError
from frcnn.media.video import Damage, Video, VideoFrame

_RETRY_S = 1
log = logging.getLogger(__name__)
News = tuple[Video, VideoFrame | FrcnnError]
"""The video that was added, with its newest frame or with the reason why it has ended."""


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
