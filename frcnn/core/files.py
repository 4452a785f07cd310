"""Reads files with clear errors, and writes them whole or not at all.

Users' files are written through `outputs`, which decides what may be replaced.
"""

import hashlib
import logging
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from frcnn.core.errors import FrcnnError, first_line
from frcnn.core.urls import shown

StrPath = str | os.PathLike[str]
log = logging.getLogger(__name__)


def read_bytes(path: StrPath, size: int = -1) -> bytes:
    """The file, or its first `size` bytes. An empty file is an error."""
    try:
        with open(path, "rb") as file:
            data = file.read(size)
    except OSError as error:
        raise FrcnnError(f"Cannot read {shown(path)}: {first_line(error)}.") from None
    if not data:
        raise FrcnnError(f"{path} is empty.")
    return data


def read_text(path: StrPath) -> str:
    try:
        return read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise FrcnnError(f"{path} is not UTF-8 text: save it as UTF-8.") from error


def sha256_of(path: StrPath) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def is_device(path: StrPath) -> bool:
    """Whether this is a pipe, or the like of /dev/null: written to, and never replaced."""
    return _is_descriptor(path) or Path(path).is_char_device() or Path(path).is_fifo()


@contextmanager
def atomic_path(path: StrPath) -> Iterator[Path]:
    """Yield a scratch path, with the same suffix, that replaces `path` if the block succeeds."""
    target = Path(os.path.realpath(path))
    scratch = target.with_name(f".frcnn-{secrets.token_hex(6)}{Path(path).suffix}")
    try:
        if is_device(path):
            yield Path(path)
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
            with scratch.open("rb+") as file:
                os.fsync(file.fileno())
            scratch.replace(target)
        finally:
            scratch.unlink(missing_ok=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise FrcnnError(f"Cannot write {path}: {first_line(error)}.") from error


def write_bytes(path: StrPath, data: bytes | memoryview) -> None:
    with atomic_path(path) as scratch:
        scratch.write_bytes(data)


class CacheEntry:
    """A file in the user's cache folder. Losing it only ever costs time."""

    def __init__(self, kind: str, *key: object) -> None:
        root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        self.path = root / "frcnn" / kind / hashlib.sha256(repr(key).encode()).hexdigest()[:32]

    def read(self) -> bytes:
        """The stored bytes, or none."""
        try:
            return self.path.read_bytes()
        except OSError:
            return b""

    def write(self, data: bytes | memoryview) -> None:
        try:
            write_bytes(self.path, data)
        except FrcnnError as error:
            log.debug("%s", error)


def refuse_special_file(path: StrPath) -> None:
    """Reading a pipe or a device may never end. A shell's own pipes, such as /dev/stdin, do."""
    try:
        mode = os.stat(path).st_mode
        if stat.S_ISDIR(mode):
            os.listdir(path)  # The reason why a folder cannot be listed says more.
    except (OSError, ValueError) as error:
        raise FrcnnError(f"Cannot read {shown(path)}: {first_line(error)}.") from None
    if not (stat.S_ISREG(mode) or _is_descriptor(path)):
        raise FrcnnError(f"Cannot read {path}: it is a folder, a pipe or a device, and not a file.")


def _is_descriptor(path: StrPath) -> bool:
    return os.path.abspath(path).startswith(("/dev/std", "/dev/fd/", "/proc/self/fd/"))
