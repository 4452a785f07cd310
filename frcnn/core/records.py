"""Turns stored JSON back into frozen dataclasses, checking every field's type."""

import dataclasses
import json
import math
import types
import typing
from typing import Any, Literal, TypeVar

from frcnn.core.errors import FrcnnError, first_line

Record = TypeVar("Record")


def dump_record(record: Any, version: int) -> str:
    return json.dumps({"format": version, **dataclasses.asdict(record)})


def load_record(kind: type[Record], text: str, version: int, what: str) -> Record:
    """Parse what `dump_record` wrote. `what` names the text in errors."""
    try:
        fields = json.loads(text)
        found = _convert(
            int, fields.pop("format", None) if type(fields) is dict else None, "format"
        )
        if found <= version:
            return typing.cast(Record, _convert(kind, fields, kind.__name__))
    except (ValueError, OverflowError, RecursionError, FrcnnError) as error:
        raise FrcnnError(f"{what} is damaged: {first_line(error)}.") from error
    raise FrcnnError(
        f"{what} has format {found}, and this frcnn reads up to {version}: upgrade frcnn."
    )


def _convert(kind: Any, value: Any, name: str) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):  # Only ever `X | None`.
        return None if value is None else _convert(arguments[0], value, name)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and type(value) is dict:
        hints = typing.get_type_hints(kind)
        return kind(**{key: _convert(hint, value.get(key), key) for key, hint in hints.items()})
    if origin is tuple and type(value) is list:
        kinds = arguments[:1] * len(value) if arguments[-1] is ... else arguments
        if len(kinds) == len(value):
            return tuple(_convert(k, item, name) for k, item in zip(kinds, value, strict=True))
    elif origin is Literal:
        if value in arguments:
            return value
    elif kind is float:
        if type(value) in (int, float) and math.isfinite(value):
            return float(value)
    elif type(value) is kind:
        return value
    raise ValueError(f"'{name}' cannot be {value!r:.40}")
