"""Writes records to a file so that a stop of any kind loses nothing, and a rerun can carry on.

Records go to a journal of JSON lines as they come. That is the output itself where it can be.
For another format, or while an earlier output must stay whole, it is OUTPUT.partial.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from frcnn.core.errors import FrcnnError, first_line
from frcnn.core.files import atomic_path
from frcnn.jobs.formats import Format
from frcnn.jobs.tasks import Result, Task
from frcnn.media.video import is_video


def encode(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # File names need not be valid Unicode.


class ResultsFile:
    def __init__(self, path: Path, style: Format, *, resume: bool) -> None:
        self.path, self._style = path, style
        partial = path.with_name(f"{path.name}.partial")
        fresh = resume or not path.exists()
        direct = type(style) is Format and fresh and not (resume and partial.exists())
        self.journal = path if direct else partial
        self._resume = resume and self.journal.exists()
        self._file: BinaryIO | None = None

    def unfinished(self, tasks: Sequence[Task]) -> list[Task]:
        """The tasks that an earlier run left. Its errors are dropped, and tried again."""
        if not self._resume:
            return list(tasks)
        done: dict[str, int] = {}
        with atomic_path(self.journal) as scratch, scratch.open("wb") as file:
            for record in self._records():
                if "error" not in record:
                    done[record["source"]] = record.get("frame", 0) + 1
                    file.write(encode(Format().add(record)))
        return [
            replace(task, frames_done=done.get(task.source, 0))
            for task in tasks
            if task.source not in done or is_video(task.source)
        ]

    def write(self, record: Result) -> None:
        line = memoryview(encode(Format().add(record)))
        try:
            if self._file is None:
                self.journal.parent.mkdir(parents=True, exist_ok=True)
                self._file = self.journal.open("ab" if self._resume else "wb", buffering=0)
            whole = self._file.tell()
            try:
                while line:
                    line = line[self._file.write(line) :]
            finally:
                if line:
                    self._file.truncate(whole)
        except OSError as error:
            raise FrcnnError(f"Cannot write {self.journal}: {first_line(error)}.") from error

    def close(self, *, finished: bool) -> None:
        if self._file:
            self._file.close()
        if self.journal == self.path or not (self._file or self._resume):
            return
        if finished or not self.path.exists():
            with atomic_path(self.path) as scratch, scratch.open("wb") as file:
                file.write(encode(self._style.start()))
                file.writelines(encode(self._style.add(record)) for record in self._records())
                file.write(encode(self._style.end()))
        if finished:
            self.journal.unlink()

    def _records(self) -> Iterator[Result]:
        with self.journal.open("rb") as file:
            for number, line in enumerate(file, 1):
                if not line.endswith(b"\n") and line[:11] == b'{"source": '[: len(line)]:
                    return  # A kill cut this line short.
                try:
                    record = json.loads(line)
                    valid = type(record["source"]) is str and type(record.get("frame", 0)) is int
                except (ValueError, TypeError, KeyError):
                    valid = False
                if not valid:
                    raise FrcnnError(
                        f"Cannot resume: line {number} of {self.journal} is not a result of "
                        "frcnn's."
                    )
                yield record
