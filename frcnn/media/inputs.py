"""Expands the files and folders that a user names into a list of files."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from frcnn.core.errors import FrcnnError, first_line
from frcnn.core.files import StrPath

IMAGE_SUFFIXES = frozenset(
    ".avif .bmp .gif .heic .heif .jfif .jp2 .jpe .jpeg .jpg .mpo .pgm .png .pnm .ppm .tif .tiff "
    ".webp".split()
)
_JUNK_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN")


def find_images(
    inputs: StrPath | Iterable[StrPath],
    *,
    suffixes: frozenset[str] = IMAGE_SUFFIXES,
    skip: StrPath | None = None,
) -> list[Path]:
    """Named files as they are, and the files under named folders in a stable order.

    Hidden files are passed over, and so is the folder `skip`.
    """
    found = []
    for path in map(Path, [inputs] if isinstance(inputs, str | os.PathLike) else inputs):
        if not path.exists():
            raise FrcnnError(f"{path} does not exist.")
        if not path.is_dir():
            found.append(path)
            continue
        inside = [file for file in walk(path, skip) if file.suffix.lower() in suffixes]
        if not inside:
            raise FrcnnError(f"There are no images in {path}.")
        found += inside
    return found


def walk(folder: Path, skip: StrPath | None = None) -> Iterator[Path]:
    """The files under `folder` that are not hidden, in a stable order."""
    return _walk(folder, set() if skip is None else {Path(skip).resolve()})


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    seen.add(folder.resolve())  # Links may lead in a circle.
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise FrcnnError(f"Cannot list {folder}: {first_line(error)}.") from error
    for entry in entries:
        if entry.name.startswith(".") or entry.name in _JUNK_FOLDERS:
            continue
        if not entry.is_dir():
            yield Path(entry)
        elif Path(entry).resolve() not in seen:
            yield from _walk(Path(entry), seen)
