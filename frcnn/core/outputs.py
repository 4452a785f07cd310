"""The one rule for every file that frcnn writes for a user.

An output replaces only a finished output of its own kind, and only once the new one is whole. It
never replaces an input. It replaces another file, or unfinished work, only with `force`.
"""

import errno
import hashlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from frcnn.core.errors import FrcnnError, first_line
from frcnn.core.files import StrPath, atomic_path, is_device

_HEAD, _TAIL = 4096, 1 << 18


@dataclass(frozen=True)
class Kind:
    """`recognises` says whether an existing file is a finished output of this kind.

    An empty file holds nothing to lose, unless being empty says something, as a label file does.
    """

    description: str
    recognises: Callable[[Path], bool]
    empty_means_something: bool = False


@dataclass(frozen=True)
class Mark:
    """Recognises a file by some text that we put in its metadata, which is near one of its ends."""

    text: str

    def __call__(self, path: Path) -> bool:
        with path.open("rb") as file:
            if self.text.encode() in file.read(_HEAD):
                return True
            file.seek(max(path.stat().st_size - _TAIL, 0))
            return self.text.encode() in file.read()


@dataclass(frozen=True)
class Output:
    path: Path
    kind: Kind
    force: bool = False

    def check(self) -> None:
        """Raise unless the file can be written, and whatever is there may be replaced."""
        path = self.path
        try:
            if is_device(path):
                return
            if path.is_dir():
                raise FrcnnError(f"{path} is a folder: name the file to write.")
            folder = next(x for x in Path(os.path.realpath(path)).parents if os.path.lexists(x))
            if not (folder.is_dir() and os.access(folder, os.W_OK)):
                raise FrcnnError(
                    f"Cannot write {path}: {folder} is no folder that you can write to."
                )
            holds_something = path.stat().st_size or self.kind.empty_means_something
            if holds_something and not (self.force or self.kind.recognises(path)):
                raise FrcnnError(
                    f"{path} exists, and is not {self.kind.description}: choose another name, or "
                    f"add --force to replace it."
                )
        except FileNotFoundError:
            pass
        except OSError as error:
            raise FrcnnError(f"Cannot write {path}: {first_line(error)}.") from error

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yields a scratch path, which takes the output's place if the block succeeds."""
        with atomic_path(self.path) as scratch:
            yield scratch
            self.check()  # Something may have appeared there since the run began.

    def write(self, data: bytes) -> None:
        with self.writing() as scratch:
            scratch.write_bytes(data)

    def beside(self, purpose: str) -> Path:
        """A hidden file that belongs to this output."""
        real = Path(os.path.realpath(self.path))
        fits = len(os.fsencode(real.name)) < 200
        name = real.name if fits else hashlib.sha256(os.fsencode(real.name)).hexdigest()
        return real.with_name(f".{name}.frcnn-{purpose}")


def write_all(contents: Mapping[Output, bytes]) -> None:
    """In order."""
    for output, data in contents.items():
        output.write(data)


def check_outputs(outputs: Iterable[Output], inputs: Iterable[StrPath] = ()) -> None:
    """Refuse, before any work, all that the rule would refuse afterwards."""
    seen: set[str] = set()
    existing: dict[tuple[int, int], Path] = {}
    outputs = [output for output in outputs if not is_device(output.path)]
    for output in outputs:
        if (real := os.path.realpath(output.path)) in seen:
            raise FrcnnError(f"{output.path} would be written twice: choose another name.")
        seen.add(real)
        if identity := _identity(output.path):
            existing[identity] = output.path
    for identity in map(_identity, inputs if existing else ()):
        if identity in existing:
            raise FrcnnError(
                f"{existing[identity]} is also an input, which frcnn will not overwrite: choose "
                f"another output."
            )
    for output in outputs:
        output.check()


@contextmanager
def claim(*outputs: Output | None, inputs: Iterable[StrPath] = ()) -> Iterator[None]:
    """Check the outputs, and keep other runs from them until the block ends."""
    wanted = [output for output in outputs if output and not is_device(output.path)]
    check_outputs(wanted, inputs)
    with ExitStack() as locks:
        for output in wanted:
            locks.enter_context(locked(output))
        yield


@contextmanager
def locked(output: Output) -> Iterator[None]:
    """The system frees the lock when the process ends, however it ends."""
    path = output.beside("lock")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("a")
    except OSError as error:
        raise FrcnnError(f"Cannot write {output.path}: {first_line(error)}.") from error
    with file:
        # The last holder removes the file, and may have done so since it was opened here.
        if not _lock(file.fileno()) or _identity(file.fileno()) != _identity(path):
            raise FrcnnError(f"Another run is writing {output.path}: wait for it, or stop it.")
        try:
            yield
        finally:
            with suppress(OSError):
                path.unlink()


def _lock(descriptor: int) -> bool:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno in (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP)  # A disk with no locks.
    return True


def _identity(path: StrPath | int) -> tuple[int, int] | None:
    try:
        facts = os.stat(path)
    except (OSError, ValueError):
        return None
    return facts.st_dev, facts.st_ino
