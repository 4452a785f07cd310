"""Reads video files, cameras and streams as upright frames, and writes videos, through PyAV."""

import re
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from frcnn.core.errors import FrcnnError, first_line
from frcnn.core.files import StrPath, atomic_path

VIDEO_SUFFIXES = frozenset(
    ".3gp .avi .flv .h264 .m2ts .m4v .mkv .mov .mp4 .mpeg .mpg .mts .ogv .ts .webm .wmv".split()
)
_TIMEOUT_S = 15


def is_stream(source: str) -> bool:
    """Whether `source` is a URL, or a camera: its number or /dev/videoN."""
    return bool(re.match(r"[a-zA-Z][\w+]+://", source)) or _is_camera(source)


def is_video(source: str) -> bool:
    return is_stream(source) or Path(source).suffix.lower() in VIDEO_SUFFIXES


def public_name(source: str) -> str:
    """`source` without the password or tokens that a URL may carry."""
    return re.sub(r"(?<=://)[^/]*@|\?.*", "", source) if is_stream(source) else source


def _is_camera(source: str) -> bool:
    return bool(re.fullmatch(r"/dev/video\d+", source)) or (
        source.isdecimal() and not Path(source).exists()
    )


@dataclass(frozen=True)
class VideoFrame:
    """`pixels` are upright RGB. `time` is in seconds from the start."""

    pixels: NDArray[np.uint8]
    index: int
    time: Fraction


class Video:
    """Iterate it once for its frames. A live one skips to the newest each time."""

    def __init__(self, source: StrPath) -> None:
        import av

        source = str(source)
        self.name = public_name(source)
        kind = None
        if _is_camera(source):
            kind = "avfoundation" if sys.platform == "darwin" else "v4l2"
            source = f"/dev/video{source}" if source.isdecimal() and kind == "v4l2" else source
        remote = is_stream(source)
        # Before version 19, PyAV fails on tags that are not UTF-8 unless it is told not to.
        is_old = int(av.__version__.split(".")[0]) < 19
        lenient: dict[str, Any] = {"metadata_errors": "ignore"} if is_old else {}
        with self._reading():
            self._container = av.open(
                source if remote else f"file:{source}",
                format=kind,
                timeout=_TIMEOUT_S if remote else None,
                **lenient,
            )
        stream: Any = self._container.streams.best("video")
        if stream is None:
            self._container.close()
            raise FrcnnError(f"{self.name} has no video in it.")
        self._stream = stream
        self.live = remote and not self._container.duration
        self.rate = Fraction(stream.guessed_rate or stream.average_rate or 25)
        # Frame threads add delay.
        stream.codec_context.thread_type = "SLICE" if self.live else "AUTO"

    def __iter__(self) -> Iterator[VideoFrame]:
        decoded = _newest(self._decode()) if self.live else self._decode()
        for index, time, frame in decoded:
            with self._reading():
                pixels = np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
            yield VideoFrame(np.ascontiguousarray(pixels), index, time)

    def _decode(self) -> Iterator[tuple[int, Fraction, Any]]:
        index, packets, start, time = 0, 0, None, Fraction(0)
        with self._container, self._reading():
            for packet in self._container.demux(self._stream):
                packets += packet.size > 0
                for frame in packet.decode():
                    time = index / self.rate if frame.pts is None else frame.pts * frame.time_base
                    start = time if start is None else start
                    yield index, time - start, frame
                    index += 1
            if not index or self._stopped_early(packets, time):
                raise FrcnnError(f"{self.name} is cut short: it ends after {index} frames.")

    def _stopped_early(self, packets: int, time: Fraction) -> bool:
        """FFmpeg reports the end of a cut file as an ordinary end."""
        stream, container = self._stream, self._container
        if stream.frames and packets >= stream.frames:
            return False
        if stream.frames:  # An AVI counts its empty frames too, so look at the time.
            length = stream.frames / (stream.average_rate or self.rate)
        elif clock := re.fullmatch(r"(\d+):(\d+):([\d.]+)", stream.metadata.get("DURATION", "")):
            length = 3600 * int(clock[1]) + 60 * int(clock[2]) + float(clock[3])
        elif container.duration and len(container.streams) == 1:
            length = container.duration / 1e6
        else:
            return False
        return bool(time < length - (3 / self.rate if stream.frames else 1))

    @contextmanager
    def _reading(self) -> Iterator[None]:
        import av

        try:
            yield
        except (av.FFmpegError, OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or first_line(error)
            raise FrcnnError(f"Cannot read {self.name}: {reason}.") from error


def _newest(items: Iterator[Any]) -> Iterator[Any]:
    """Reads `items` on a thread, as fast as they come, and drops those that nobody took."""
    changed = threading.Condition()
    latest: list[Any] = []
    ending: list[Exception | None] = []

    def read() -> None:
        failure = None
        try:
            for item in items:
                with changed:
                    if ending:
                        break
                    latest[:] = [item]
                    changed.notify()
        except Exception as error:
            failure = error
        with changed:
            ending.append(failure)
            changed.notify()

    threading.Thread(target=read, daemon=True).start()
    try:
        while True:
            with changed:
                changed.wait_for(lambda: latest or ending)
                if not latest:
                    break
                item = latest.pop()
            yield item
        if ending[0]:
            raise ending[0]
    finally:
        ending.append(None)


class VideoWriter:
    """Writes H.264 in an MP4. The file appears at `close`, with the frames written so far."""

    def __init__(self, path: Path, rate: Fraction) -> None:
        self._path, self._rate = path, rate
        self._open = ExitStack()
        self._stream: Any = None
        self._tick = Fraction(1, rate.numerator * max(90000 // rate.numerator, 1))
        self._last = -1

    def write(self, pixels: NDArray[np.uint8], time: Fraction) -> None:
        import av

        # Players want 4:2:0, which wants even sides.
        pixels = np.pad(pixels, ((0, len(pixels) % 2), (0, pixels.shape[1] % 2), (0, 0)), "edge")
        frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
        frame.pts = self._last = max(round(time / self._tick), self._last + 1)
        frame.time_base = self._tick
        try:
            if self._stream is None:
                self._start(frame.width, frame.height)
            self._stream.container.mux(self._stream.encode(frame))
        except OSError as error:
            self._open.__exit__(type(error), error, None)
            raise

    def _start(self, width: int, height: int) -> None:
        import av

        scratch = self._open.enter_context(atomic_path(self._path))
        container = av.open(f"file:{scratch}", "w", options={"movflags": "+faststart"})
        self._open.enter_context(container)
        stream: Any = container.add_stream("libx264", self._rate, {"preset": "veryfast"})
        codec = stream.codec_context
        codec.width, codec.height, codec.pix_fmt = width, height, "yuv420p"
        stream.time_base = codec.time_base = self._tick
        self._open.callback(lambda: container.mux(stream.encode(None)))
        self._stream = stream

    def close(self) -> None:
        self._open.close()
