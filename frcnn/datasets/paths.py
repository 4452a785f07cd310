"""Finds the file that a path from another machine or folder means."""

import re
from collections.abc import Iterable
from typing import Generic, TypeVar

Item = TypeVar("Item")
Parts = tuple[str, ...]


def parts_of(path: object) -> Parts:
    """A path's names, whichever way its slashes lean."""
    return tuple(part for part in re.split(r"[/\\]", str(path)) if part not in ("", ".", ".."))


class PathIndex(Generic[Item]):
    """Two paths may mean one file only if one is the end of the other.

    So `cam1/1.jpg` matches `1.jpg` and `/data/cam1/1.jpg`, and never `cam2/1.jpg`.
    """

    def __init__(self, items: Iterable[tuple[Parts, Item]]) -> None:
        self._whole: dict[Parts, list[Item]] = {}
        self._endings: dict[Parts, list[Item]] = {}
        for parts, item in items:
            self._whole.setdefault(parts, []).append(item)
            for start in range(1, len(parts)):
                self._endings.setdefault(parts[start:], []).append(item)

    def find(self, parts: Parts) -> list[Item]:
        """The items that agree with the most of `parts`. Several means that it is ambiguous."""
        shorter = (self._whole.get(parts[start:]) for start in range(1, len(parts)))
        return self._whole.get(parts) or self._endings.get(parts) or next(filter(None, shorter), [])
