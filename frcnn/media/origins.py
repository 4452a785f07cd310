"""Where an image or a video comes from, as a value that cannot print a URL's secrets."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from frcnn.core.errors import FrcnnError
from frcnn.core.files import StrPath
from frcnn.core.urls import fingerprint, looks_like_url, public_name, shown

VIDEO_SUFFIXES = frozenset(
    ".3gp .avi .flv .h264 .m2ts .m4v .mkv .mov .mp4 .mpeg .mpg .mts .ogv .ts .webm .wmv".split()
)


@dataclass(frozen=True)
class Origin:
    """`name` is for results, messages and file names. `address` is only for opening it."""

    kind: Literal["file", "camera", "url"]
    name: str
    address: str = field(repr=False)

    @classmethod
    def parse(cls, given: StrPath) -> "Origin":
        text = os.fspath(given)
        if re.match(r"[a-zA-Z][\w+]+://", text):
            return cls("url", public_name(text), text)
        if looks_like_url(text):
            raise FrcnnError(f"{shown(text)} is neither a file nor a URL: one starts as rtsp://.")
        if re.fullmatch(r"/dev/video\d+", text) or (text.isdecimal() and not os.path.exists(text)):
            return cls("camera", text, text)
        return cls("file", str(Path(text)), str(Path(text)))

    def __str__(self) -> str:
        return self.name

    @property
    def is_video(self) -> bool:
        return self.kind != "file" or Path(self.address).suffix.lower() in VIDEO_SUFFIXES

    @property
    def identity(self) -> str:
        """The same however the place is spelt. Two links to one file are two inputs."""
        if self.kind != "file":
            return fingerprint(self.address) if self.kind == "url" else self.name
        if os.path.isdir(self.address):
            return os.path.realpath(self.address)
        folder, name = os.path.split(self.address)
        return os.path.join(os.path.realpath(folder), name)
