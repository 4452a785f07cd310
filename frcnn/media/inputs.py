"""Expands the files and folders that a user names into a list of files."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from frcnn.core.errors import FrcnnError
from frcnn.core.files import StrPath, read_text
from frcnn.core.urls import shown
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

    Hidden files are passed over, and so is the folder `skip`. A subfolder that cannot be listed
    is given as if it were a file, so that reading it reports the cause in its turn.
    """
    found = []
    for path in map(Path, [inputs] if isinstance(inputs, str | os.PathLike) else inputs):
        if not os.path.lexists(path):
            raise FrcnnError(f"{shown(path)} does not exist.")
        if not os.path.isdir(path):
            found.append(path)
            continue
        inside = [x for x in walk(path, skip) if x.suffix.lower() in suffixes or os.path.isdir(x)]
        if not inside:
            raise FrcnnError(f"There are no images in {path}.")
        found += inside
    return found


def walk(folder: Path, skip: StrPath | None = None) -> Iterator[Path]:
    """The files under `folder` that are not hidden, in a stable order, and unlistable folders."""
    return _walk(folder, set() if skip is None else {os.path.realpath(skip)})


def _walk(folder: Path, seen: set[str]) -> Iterator[Path]:
    seen.add(os.path.realpath(folder))  # Links may lead in a circle.
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError:
        yield folder
        return
    for entry in entries:
        if entry.name.startswith(".") or entry.name in _JUNK_FOLDERS:
            continue
        if not (os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()):
            yield Path(entry)
        elif os.path.realpath(entry) not in seen:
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
            images += find_images([Path(item).parent / x for x in lines if not x.startswith("# ")])
        else:
            images += find_images(item)
    return images
