"""Reading inputs with clear errors, and writing outputs whole or not at all."""

import hashlib
import logging
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from frcnn.core.errors import FrcnnError, first_line

StrPath = str | os.PathLike[str]
log = logging.getLogger(__name__)


def read_bytes(path: StrPath, size: int = -1) -> bytes:
    """The file, or its first `size` bytes. An empty file is an error."""
    try:
        with open(path, "rb") as file:
            data = file.read(size)
    except OSError as error:
        raise FrcnnError(f"Cannot read {path}: {first_line(error)}.") from error
    if not data:
        raise FrcnnError(f"{path} is empty.")
    return data


def read_text(path: StrPath) -> str:
    try:
        return read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise FrcnnError(f"{path} is not UTF-8 text: save it as UTF-8.") from error


def check_output(output: StrPath, inputs: Iterable[StrPath] = ()) -> None:
    """Refuse, before any long work, an output that cannot be written or is one of `inputs`."""
    path = Path(output)
    if path.is_dir():
        raise FrcnnError(f"{path} is a folder: name the file to write.")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)) and not path.is_char_device():
        raise FrcnnError(f"Cannot write {path}: {folder} is not a folder that you can write to.")
    if path.exists() and any(os.path.exists(other) and path.samefile(other) for other in inputs):
        raise FrcnnError(f"{path} is also an input: choose another output.")


@contextmanager
def atomic_path(path: StrPath) -> Iterator[Path]:
    """Yield a scratch path, with the same suffix, that replaces `path` if the block succeeds."""
    special = Path(path).is_char_device() or Path(path).is_fifo()
    target = Path(path).resolve()
    scratch = target.with_name(f".frcnn-{secrets.token_hex(6)}{Path(path).suffix}")
    try:
        if special:  # /dev/null and pipes are written to, never replaced.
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
