"""Expands the files and folders that a user names into a list of files."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from frcnn.core.errors import FrcnnError, first_line
from frcnn.core.files import StrPath, read_text
from frcnn.media.images import ImageLike

IMAGE_SUFFIXES = frozenset(
    ".avif .bmp .gif .heic .heif .jfif .jp2 .jpe .jpeg .jpg .mpo .pgm .png .pnm .ppm .tif .tiff "
    ".webp".split()
)
_JUNK_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN")
Images = StrPath | Iterable[ImageLike]
Item = TypeVar("Item")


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


def spread(items: Sequence[Item], most: int) -> list[Item]:
    """Up to `most` of `items`, evenly spaced."""
    count = min(most, len(items))
    return [items[i * len(items) // count] for i in range(count)]


def gather_images(given: Images | None) -> list[ImageLike]:
    """Files, folders and text files of paths become paths. Other images stay as they are."""
    if isinstance(given, str | os.PathLike):
        given = [given]
    images: list[ImageLike] = []
    for item in () if given is None else given:
        if not isinstance(item, str | os.PathLike):
            images.append(item)
        elif Path(item).suffix.lower() == ".txt":
            lines = filter(None, map(str.strip, read_text(item).splitlines()))
            images += find_images([Path(item).parent / line for line in lines])
        else:
            images += find_images(item)
    return images
