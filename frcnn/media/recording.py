"""Writes H.264 MP4s that can be played however the program stops."""

import itertools
import shutil
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from frcnn.core.errors import FrcnnError, first_line
from frcnn.core.outputs import Kind, Mark, Output, claim

_MARK = Mark("Video drawn by frcnn")
VIDEO = Kind("a video that frcnn drew", _MARK)
# A kill before the first fragment leaves only a few bytes, with no mark.
_PARTIAL = replace(VIDEO, recognises=lambda path: path.stat().st_size < 256 or _MARK(path))
_LIVE_MARK = "Recorded by frcnn"
"""Not a mark of any kind of output: a recording cannot be made again, so nothing replaces it."""
_MUXER_OPTIONS = {
    # Fragments are playable as they are written. Closing makes an ordinary MP4 of them.
    "movflags": "+hybrid_fragmented+delay_moov",
    "frag_duration": "250000",
    "flush_packets": "1",
}


@contextmanager
def drawn_video(output: Output, rate: Fraction) -> Iterator["VideoWriter"]:
    """It grows in NAME.partial.mp4, which takes the output's place if the block succeeds."""
    partial = Output(output.path.with_suffix(".partial.mp4"), _PARTIAL, output.force)
    with claim(output):
        partial.check()
        with closing(VideoWriter(lambda: partial.path, rate, live=False)) as writer:
            yield writer
        if writer.path:
            with output.writing() as scratch:
                shutil.move(writer.path, scratch)


def live_recording(path: Path, rate: Fraction) -> "VideoWriter":
    """It takes the first free name of NAME.mp4, NAME-2.mp4 and so on."""

    def create() -> Path:
        path.parent.mkdir(parents=True, exist_ok=True)
        for number in itertools.count(1):
            free = path.with_stem(f"{path.stem}-{number}") if number > 1 else path
            with suppress(FileExistsError):
                free.touch(exist_ok=False)
                break
        return free

    return VideoWriter(create, rate, live=True)


class VideoWriter:
    """`choose_path` is called at the first frame, so that no frames make no file."""

    def __init__(self, choose_path: Callable[[], Path], rate: Fraction, *, live: bool) -> None:
        self.path: Path | None = None
        self._choose_path, self._rate, self._live = choose_path, rate, live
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
        with self._writing():
            if self._stream is None:
                self._start(frame.width, frame.height)
            self._stream.container.mux(self._stream.encode(frame))

    def _start(self, width: int, height: int) -> None:
        import av

        self.path = self._choose_path()
        container = av.open(f"file:{self.path}", "w", options=_MUXER_OPTIONS)
        container.metadata["comment"] = _LIVE_MARK if self._live else _MARK.text
        # Left alone, the encoder holds a second or two of frames back, which a kill would lose.
        options = {"preset": "veryfast"} | ({"tune": "zerolatency"} if self._live else {})
        stream: Any = container.add_stream("libx264", self._rate, options)
        codec = stream.codec_context
        codec.width, codec.height, codec.pix_fmt = width, height, "yuv420p"
        stream.time_base = codec.time_base = self._tick
        self._stream = stream

    def close(self) -> None:
        stream, self._stream = self._stream, None
        if stream is not None:
            with self._writing(), stream.container as container:
                container.mux(stream.encode(None))

    @contextmanager
    def _writing(self) -> Iterator[None]:
        import av

        try:
            yield
        except (av.FFmpegError, OSError) as error:
            raise FrcnnError(f"Cannot write {self.path}: {first_line(error)}.") from error
