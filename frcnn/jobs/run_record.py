"""What a results file's runs were, kept in a hidden file beside it, for `--resume` to check."""

from dataclasses import dataclass
from pathlib import Path

from frcnn.core.files import read_text
from frcnn.core.records import load_record


@dataclass(frozen=True, kw_only=True)
class Run:
    """`options` holds all that changes the results or the pictures, by the name that users know.

    `inputs` has the name that the results use for each input, by its `Origin.identity`.
    """

    options: dict[str, str]
    inputs: dict[str, str]

    def differences_from(self, earlier: "Run") -> list[str]:
        """More inputs are no difference: their results are simply added."""
        names = dict.fromkeys([*earlier.options, *self.options])
        changed = [x for x in names if self.options.get(x) != earlier.options.get(x)]
        lacking = [name for key, name in earlier.inputs.items() if key not in self.inputs]
        return changed + [f"input ({name})" for name in lacking[:1]]


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    finished: Run | None = None
    finished_sha256: str | None = None
    """Of the output, as the finished run left it."""
    unfinished: Run | None = None
    output_is_unfinished: bool = False
    """Whether the output belongs to the unfinished run, and not to an earlier one."""


def read_run_record(path: Path) -> RunRecord:
    """With none, as for results that were copied without it, nothing is known."""
    if not path.exists():
        return RunRecord()
    return load_record(RunRecord, read_text(path), f"{path}, which can be deleted,")
