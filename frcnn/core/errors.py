"""The one exception that users see, and optional imports that raise it."""

import importlib
from typing import Any


class FrcnnError(Exception):
    """A problem with the user's input or set-up. The message says what to do about it."""


class NeedsOptions(FrcnnError):
    """The cure is to add one of some sets of options. `choices` has them under their headings."""

    def __init__(self, problem: str, choices: dict[str, list[str]]) -> None:
        super().__init__(problem, choices)

    def __str__(self) -> str:
        return self.explain("")

    def explain(self, command: str) -> str:
        """With each choice added to the user's own `command`."""
        problem, choices = self.args
        lines = [problem]
        for heading, options in choices.items():
            lines += [heading, *("  " + f"{command} {x}".strip() for x in options)]
        return "\n".join(lines)


def install_hint(extra: str) -> str:
    return f'run pip install ".[{extra}]" in a clone of frcnn'


def require(module: str, extra: str) -> Any:
    """Import an optional dependency, or name the extra that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise FrcnnError(
            f"This needs {module}, from the '{extra}' extra ({error}): {install_hint(extra)}."
        ) from error


def first_line(error: BaseException) -> str:
    """Another library's exception, cut down to fit inside one of our sentences."""
    text = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    return (text.strip() or type(error).__name__).splitlines()[0].rstrip(".")
