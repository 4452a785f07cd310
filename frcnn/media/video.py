"""Reads a video file, a camera or a stream, as the frames that a player would show."""

import heapq
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from frcnn.core.errors import FrcnnError
from frcnn.core.files import refuse_special_file
from frcnn.media.origins import Origin

_TIMEOUT_S = 15


@dataclass(frozen=True)
class VideoFrame:
    """`index` counts every frame, lost ones too. `time` is in seconds from the start."""

    index: int
    time: Fraction
    decoded: Any = field(repr=False)
    pixel_aspect: Fraction = Fraction(1)

    @cached_property
    def pixels(self) -> NDArray[np.uint8]:
        """Upright RGB, with square pixels. Made on demand, since a live source drops most
        frames."""
        width = max(round(self.decoded.width * self.pixel_aspect), 1)
        rgb = self.decoded.to_ndarray(format="rgb24", width=width)
        return np.ascontiguousarray(np.rot90(rgb, round(self.decoded.rotation / 90)))


@dataclass(frozen=True)
class Damage:
    """At frame `index`, where `lost` frames are missing."""

    index: int
    lost: int

    def describe(self, name: object) -> str:
        lost = f"{self.lost} lost, and " if self.lost else ""
        return (
            f"{name} is damaged at frame {self.index}: {lost}the picture may be smeared until the "
            f"next key frame."
        )


class Video:
    """One connection to `origin`. Iterate it once, for its frames and any damage, in order."""

    def __init__(self, origin: Origin) -> None:
        import av

        self.origin = origin
        address, kind = origin.address, None
        if origin.kind == "camera":
            kind = "avfoundation" if sys.platform == "darwin" else "v4l2"
            address = f"/dev/video{address}" if address.isdecimal() and kind == "v4l2" else address
        elif origin.kind == "file":
            refuse_special_file(address)
            address = f"file:{address}"
        # Before version 19, PyAV fails on tags that are not UTF-8 unless it is told not to.
        is_old = int(av.__version__.split(".")[0]) < 19
        lenient: dict[str, Any] = {"metadata_errors": "ignore"} if is_old else {}
        timeout = None if origin.kind == "file" else _TIMEOUT_S
        with self._reading():
            self._container = av.open(address, format=kind, timeout=timeout, **lenient)
        stream: Any = self._container.streams.best("video")
        if stream is None:
            self._container.close()
            raise FrcnnError(f"{origin} has no video in it.")
        self._stream = stream
        # A playlist's size is only that of its own text.
        has_size = (self._container.size or 0) > 0 and self._container.format.name not in (
            "hls",
            "dash",
        )
        self.live = origin.kind != "file" and not (self._container.duration or has_size)
        self.rate = Fraction(stream.guessed_rate or stream.average_rate or 25)
        # Frame threads add delay.
        stream.codec_context.thread_type = "SLICE" if self.live else "AUTO"

    def __iter__(self) -> Iterator[VideoFrame | Damage]:
        stream, losses = self._stream, _Losses(self._stream, self.rate)
        shape = stream.sample_aspect_ratio or stream.codec_context.sample_aspect_ratio or 1
        aspect = (
            Fraction(shape.numerator, shape.denominator) if 1 / 8 <= shape <= 8 else Fraction(1)
        )
        index, start, time = 0, None, Fraction(0)
        with self._container, self._reading():
            for frame in self._decode(losses):
                if (lost := losses.before(frame)) is not None:
                    yield Damage(index, lost)
                    index += lost
                time = index / self.rate if frame.pts is None else _seconds(frame)
                start = time - index / self.rate if start is None else start
                yield VideoFrame(index, time - start, frame, aspect)
                index += 1
            if not index or self._stopped_early(losses.packets, time):
                raise FrcnnError(f"{self.origin} is cut short: it ends after {index} frames.")
            if (lost := losses.at_the_end()) is not None:
                yield Damage(index, lost)

    def _decode(self, losses: "_Losses") -> Iterator[Any]:
        import av

        for packet in self._container.demux():
            losses.note(packet)
            if packet.stream is self._stream:
                try:
                    yield from packet.decode()
                except av.InvalidDataError:
                    losses.note_failure()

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
            # Its own text, and so its traceback, has the whole address.
            reason = getattr(error, "strerror", None) or type(error).__name__
            raise FrcnnError(f"Cannot read {self.origin}: {reason}.") from None


def _seconds(frame: Any) -> Fraction:
    return Fraction(frame.pts * frame.time_base.numerator, frame.time_base.denominator)


class _Losses:
    """Tells frames that were lost from the pauses of a video whose rate varies.

    A packet that was read and gave no frame is one lost. Where the container itself is damaged,
    packets vanish unread, and only the time that has passed says how many.
    """

    def __init__(self, stream: Any, rate: Fraction) -> None:
        self._stream, self._rate = stream, rate
        self._is_matroska = "matroska" in stream.container.format.name
        self.packets = 0
        self._awaited: list[int] = []
        """A heap of the times of the packets that have given no frame yet."""
        self._failures = 0
        self._hole_ends: int | None = None
        """The time of the first packet after the last damaged part of the container."""
        self._last: Any = None
        self._next_position: int | None = None

    def note(self, packet: Any) -> None:
        is_ours = packet.stream is self._stream
        if is_ours and packet.size:
            self.packets += 1
            if packet.pts is not None and not packet.is_discard:
                heapq.heappush(self._awaited, packet.pts)
                if packet.is_corrupt or self._follows_a_hole(packet):
                    self._hole_ends = packet.pts
            self._next_position = packet.pos
        if self._next_position is not None:
            self._next_position += packet.size + 16  # And room for its header.

    def _follows_a_hole(self, packet: Any) -> bool:
        """FFmpeg skips to Matroska's next cluster without a word."""
        if not (self._is_matroska and packet.pos and self._next_position):
            return False
        return bool(packet.pos > self._next_position + 48)

    def note_failure(self) -> None:
        self._failures += 1

    def before(self, frame: Any) -> int | None:
        """How many frames were lost just before this one. None means no damage at all."""
        if frame.pts is None:
            failures, self._failures = self._failures, 0
            return failures or None
        skipped = 0
        while self._awaited and self._awaited[0] <= frame.pts:
            skipped += heapq.heappop(self._awaited) < frame.pts
        lost = skipped if self._failures else 0  # An interlaced frame may simply have two packets.
        if self._last and self._hole_ends is not None and self._last.pts < self._hole_ends:
            lost = max(lost, round((_seconds(frame) - _seconds(self._last)) * self._rate) - 1)
        self._last = frame
        self._failures = max(self._failures - lost, 0)
        return lost if lost or frame.is_corrupt else None

    def at_the_end(self) -> int | None:
        return len(self._awaited) if self._failures else None
