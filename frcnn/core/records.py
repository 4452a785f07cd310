"""Stores frozen dataclasses as JSON with a format number, and reads them back.

A format can grow: a field that has a default may be missing, so older files still open. A record
gets a higher number only if an older frcnn would misread it, which its `format_needed` then says.
"""

import dataclasses
import json
from typing import NoReturn, TypeVar

from frcnn.core.errors import FrcnnError, first_line

FORMAT = 2
"""The highest that this release reads."""
Record = TypeVar("Record")


@dataclasses.dataclass(frozen=True)
class _Header:
    format: int


def dump_record(record: object) -> str:
    assert dataclasses.is_dataclass(record)
    number = getattr(record, "format_needed", 1)
    return json.dumps({"format": number, **dataclasses.asdict(record)})  # type: ignore[arg-type]


def load_record(kind: type[Record], text: str, what: str) -> Record:
    """Parse what `dump_record` wrote, and check every type. `what` names the text in errors."""
    import msgspec

    try:
        fields = json.loads(text, parse_constant=_refuse_constant)
        found = msgspec.convert(fields, _Header).format
        if found <= FORMAT:
            return msgspec.convert(fields, kind)
    except (ValueError, OverflowError, RecursionError, FrcnnError) as error:
        raise FrcnnError(f"{what} is damaged: {first_line(error)}.") from error
    raise FrcnnError(
        f"{what} has format {found}, and this frcnn reads up to {FORMAT}: upgrade frcnn."
    )


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"it holds {name}")
