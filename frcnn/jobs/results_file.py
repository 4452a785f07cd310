"""Writes results to a file so that a stop of any kind loses nothing, and a rerun can carry on.

Results go to a journal of JSON lines as they come. That is the output itself where it can be.
For another format, or while an earlier output must stay whole, it is OUTPUT.partial.
"""

import enum
import itertools
import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

from frcnn.core.errors import FrcnnError, first_line
from frcnn.core.files import atomic_path, sha256_of, write_bytes
from frcnn.core.outputs import Kind, Output
from frcnn.core.records import dump_record
from frcnn.core.urls import shown
from frcnn.jobs.formats import Format, Result, read_results
from frcnn.jobs.run_record import Run, RunRecord, read_run_record
from frcnn.jobs.tasks import Task

log = logging.getLogger(__name__)


def encode(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # File names need not be valid Unicode.


class Start(enum.Enum):
    """What a run starts from."""

    NOTHING = enum.auto()
    UNFINISHED = enum.auto()
    """The journal of a run that was stopped."""
    FINISHED = enum.auto()
    """The output of a run that ended, to which it adds."""


class ResultsFile:
    """With `output` locked, call `earlier_run`, `begin`, `write` for each result, and `end`."""

    journal: Path
    _kept: Path | None
    """Where the results are that this run starts from."""
    _owns_output: bool
    """Whether the output is this run's to write at any time, and not an earlier run's."""

    def __init__(self, path: Path, *, resume: bool, force: bool) -> None:
        self.path, self._resume = path, resume
        self.output = Output(
            path, Kind("a file of results as frcnn wrote it", self._is_ours), force
        )
        self._partial = path.with_name(f"{path.name}.partial")
        self._file: BinaryIO | None = None
        self.failures: set[str] = set()
        """The sources that have an error among the results."""

    @cached_property
    def _record(self) -> RunRecord:
        """As it is now. It is first read under the lock."""
        return read_run_record(self.output.beside("run"))

    def _is_ours(self, path: Path) -> bool:
        record = read_run_record(self.output.beside("run"))
        if record.finished_sha256 and not record.output_is_unfinished:
            return sha256_of(path) == record.finished_sha256  # It may hold corrections by now.
        try:
            next(read_results(path), None)
        except ValueError:
            return False
        return True

    def earlier_run(self) -> Run | None:
        """Decides what to start from, and returns that run if it is known."""
        record, has_output = self._record, _has_content(self.path)
        stopped = _has_content(self._partial) or (record.output_is_unfinished and has_output)
        if stopped and not (self._resume or self.output.force):
            raise FrcnnError(
                f"{self._partial if self._partial.exists() else self.path} holds an unfinished "
                f"run: add --resume to go on with it, or --force to start again."
            )
        if not (self._resume and (stopped or has_output)):
            self._start, self._earlier = Start.NOTHING, None
        elif stopped:
            self._start, self._earlier = Start.UNFINISHED, record.unfinished
        else:
            self._start, self._earlier = Start.FINISHED, record.finished
        return self._earlier

    def begin(self, run: Run, style: Format, tasks: Sequence[Task]) -> list[Task]:
        """Returns the tasks that are left to do. Nothing on disk changes yet."""
        self._run, self._style, self._kept = run, style, None
        if self._earlier and (differences := run.differences_from(self._earlier)):
            raise FrcnnError(
                f"Cannot resume: {self.path} is from a run with another "
                f"{' and '.join(differences)}. Resume with the command that started it, or choose "
                f"another output."
            )
        is_lines = type(style) is Format
        has_partial = self._start is Start.UNFINISHED and _has_content(self._partial)
        continues_output = self._start is not Start.NOTHING and not has_partial
        self._owns_output = (
            not _has_content(self.path)
            or (continues_output and is_lines)
            or (self._start is Start.UNFINISHED and self._record.output_is_unfinished)
        )
        in_place = is_lines and self._owns_output and not has_partial
        self.journal = self.path if in_place else self._partial
        if self._start is Start.NOTHING:
            return list(tasks)
        self._kept = self.path if continues_output else self._partial
        return self._left_to_do(tasks)

    def _left_to_do(self, tasks: Sequence[Task]) -> list[Task]:
        self._videos = {task.source.name for task in tasks if task.source.is_video}
        whole: set[str] = set()
        frames: dict[str, int] = {}
        pages: defaultdict[str, set[int]] = defaultdict(set)
        for result in self._kept_results():
            name = result["source"]
            if name in self._videos:
                frames[name] = max(frames.get(name, 0), result.get("frame", -1) + 1)
            elif "frame" in result:
                pages[name].add(result["frame"])
            else:
                whole.add(name)
        # With no record of the run, its sources are all that can be checked.
        strangers = {*whole, *frames, *pages} - {task.source.name for task in tasks}
        if strangers and not self._earlier:
            raise FrcnnError(
                f"Cannot resume: {self._kept} has results for {shown(min(strangers))}, which is "
                f"not among these inputs. Name them as the first run did, or choose another output."
            )
        return [
            replace(
                task, frames_done=frames.get(name, 0), pages_done=frozenset(pages.get(name, ()))
            )
            for task in tasks
            if (name := task.source.name) not in whole
        ]

    def _kept_results(self) -> Iterator[Result]:
        """Errors are dropped, to be tried again, except for damage that a video has got past."""
        if self._kept is None:
            return
        try:
            read = self._style.read if self._kept == self.path else read_results
            for result, following in itertools.pairwise(itertools.chain(read(self._kept), [{}])):
                is_passed = "frame" in result and following.get("source") == result["source"]
                if "error" not in result or (is_passed and result["source"] in self._videos):
                    yield result
        except (ValueError, LookupError, TypeError) as error:
            raise FrcnnError(f"Cannot resume from {self._kept}: {first_line(error)}.") from error

    def write(self, result: Result) -> None:
        line = memoryview(encode(Format().add(result)))
        try:
            file = self._file or self._open_journal()
            whole = file.tell()
            try:
                while line:
                    line = line[file.write(line) :]
            finally:
                if line:
                    file.truncate(whole)
        except OSError as error:
            raise FrcnnError(f"Cannot write {self.journal}: {first_line(error)}.") from error
        if "error" in result:
            self.failures.add(result["source"])

    def _open_journal(self) -> BinaryIO:
        if self._kept != self._partial:  # Before the record, which would claim it for this run.
            self._partial.unlink(missing_ok=True)
        self._save(
            replace(self._record, unfinished=self._run, output_is_unfinished=self._owns_output)
        )
        with atomic_path(self.journal) as scratch, scratch.open("wb") as file:
            file.writelines(encode(Format().add(result)) for result in self._kept_results())
        self._file = self.journal.open("ab", buffering=0)
        return self._file

    def end(self, *, finished: bool) -> None:
        if not (self._file or (finished and self._start is Start.UNFINISHED)):
            return
        (self._file or self._open_journal()).close()
        if not finished:
            log.info("The results so far are in %s: --resume goes on.", self.journal)
        if self.journal != self.path and (finished or self._owns_output):
            if not (self._owns_output or self.output.force):
                self._refuse_to_lose_results()
            self._convert_journal()
        if finished:
            # In this order, a kill at any point leaves a run that --resume can finish.
            done = RunRecord(finished=self._run, finished_sha256=sha256_of(self.path))
            self._save(replace(done, unfinished=self._run))
            self._partial.unlink(missing_ok=True)
            self._save(done)

    def _convert_journal(self) -> None:
        with self.output.writing() as scratch, scratch.open("wb") as file:
            file.write(encode(self._style.start()))
            file.writelines(encode(self._style.add(x)) for x in read_results(self.journal))
            file.write(encode(self._style.end()))
            self.output.check()
            self._save(replace(self._record, finished_sha256=None))  # It is about to be untrue.

    def _refuse_to_lose_results(self) -> None:
        """A run in which a source failed is not whole, if the earlier output has more of it."""
        is_unknown = self._start is Start.UNFINISHED and not self._earlier
        if not (self.failures or is_unknown):
            return
        new, old = _count_by_source(read_results(self.journal)), Counter[str]()
        with suppress(ValueError, LookupError, TypeError):  # A list of ids from another dataset.
            old = _count_by_source(read_results(self.path)) or _count_by_source(
                self._style.read(self.path)
            )
        if not new:
            self._partial.unlink()
            self._save(replace(self._record, unfinished=None))
            raise FrcnnError(f"Every input failed, so {self.path} is as it was.")
        if worse := [x for x in (old if is_unknown else self.failures) if old[x] > new[x]]:
            raise FrcnnError(
                f"{self.path} has more results for {shown(worse[0])} than this run got, so it is "
                f"as it was, and this run's are in {self._partial}. Add --resume to try again, and "
                f"--force as well to replace it all the same."
            )

    def _save(self, record: RunRecord) -> None:
        write_bytes(self.output.beside("run"), dump_record(record).encode())
        self._record = record


def _has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def _count_by_source(results: Iterable[Result]) -> Counter[str]:
    return Counter(result["source"] for result in results if "error" not in result)
