"""Reads a config by a list of the settings that we understand, and refuses all others by name."""

import reprlib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, NoReturn

import msgspec

from frcnn.core.errors import FrcnnError
from frcnn.core.files import read_text, refuse_special_file

Count = Annotated[int, msgspec.Meta(ge=1, le=10**6)]
CountOrZero = Annotated[int, msgspec.Meta(ge=0, le=10**6)]
Fraction = Annotated[float, msgspec.Meta(ge=0, le=1)]
Positive = Annotated[float, msgspec.Meta(ge=1e-6, le=1e6)]
Number = Annotated[float, msgspec.Meta(ge=-1e6, le=1e6)]
Positives = Annotated[tuple[Positive, ...], msgspec.Meta(min_length=1, max_length=64)]
Numbers = Annotated[tuple[Number, ...], msgspec.Meta(min_length=1, max_length=64)]
Four = tuple[Positive, Positive, Positive, Positive]
Length = Annotated[float, msgspec.Meta(ge=0, le=1e6)]
PoolSide = Annotated[int, msgspec.Meta(ge=1, le=128)]
SamplingRatio = Annotated[int, msgspec.Meta(ge=0, le=16)]
MAX_CONFIG_BYTES = 1 << 20
REQUIRED: Any = object()


def read_config_text(path: Path) -> str:
    refuse_special_file(path)
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise FrcnnError(f"{path} is over {MAX_CONFIG_BYTES >> 20} MB, which no config is.")
    return read_text(path)


class Code:
    """Stands for a value that only running the config would give."""

    def __repr__(self) -> str:
        return "code, which frcnn never runs"


class Section:
    """One dict of a config. Where there are several `layers`, the first that has a key wins.

    `origin` names the config in errors, and `name` the place in it.
    """

    def __init__(self, layers: Sequence[Any], origin: str, name: str = "") -> None:
        self._layers, self._origin, self._name = layers, origin, name
        self._understood: set[Any] = set()
        self._children: list[Section] = []
        if wrong := [layer for layer in layers if not isinstance(layer, dict)]:
            self._fail(f"{name or 'its content'} should hold settings", wrong[0])

    def has(self, key: str) -> bool:
        return any(layer.get(key) is not None for layer in self._layers)

    def get(self, key: str, kind: Any, default: Any = REQUIRED) -> Any:
        value = self._value(key, default)
        try:
            return value if value is default else msgspec.convert(value, kind)
        except (msgspec.ValidationError, TypeError, RecursionError) as error:
            self._fail(f"{self._place(key)} is not valid ({error})", value)

    def allow(self, key: str, *allowed: Any, default: Any = REQUIRED) -> Any:
        """One of the `allowed` values. With no `default`, a missing key has the first."""
        value = self._value(key, allowed[0] if default is REQUIRED else default)
        for choice in allowed:
            if _equal(value, choice):
                return choice
        self.refuse(key, f"it can be {' or '.join(map(repr, allowed))}", value)

    def ignore(self, keys: str) -> None:
        """These change nothing in inference, or only what the tensors' shapes show anyway."""
        self._understood.update(keys.split())

    def section(self, key: str) -> "Section":
        self._understood.add(key)
        layers = [layer[key] for layer in self._layers if layer.get(key) is not None]
        return self._child(layers, self._place(key))

    def sections(self, key: str) -> list["Section"]:
        """For a key that has a list of them, or just one."""
        value = self._value(key, REQUIRED)
        if not isinstance(value, list | tuple):
            return [self.section(key)]
        if not 1 <= len(value) <= 64:
            self._fail(f"{self._place(key)} should have 1 to 64 entries", value)
        return [self._child([x], f"{self._place(key)}[{i}]") for i, x in enumerate(value)]

    def refuse(self, key: str, reason: str, value: Any = REQUIRED) -> NoReturn:
        value = self._value(key, None) if value is REQUIRED else value
        raise FrcnnError(
            f"{self._origin} has {self._place(key)} = {reprlib.repr(value)}, which frcnn cannot "
            f"reproduce: {reason}."
        )

    def refuse_the_rest(self) -> None:
        """Every key that nothing has asked for, here or in a section below."""
        for key in (key for layer in self._layers for key in layer):
            if key not in self._understood:
                cure = "If only training uses it, give --config a copy without it"
                self.refuse(key, f"it does not know that setting. {cure}")
        for child in self._children:
            child.refuse_the_rest()

    def _value(self, key: str, default: Any) -> Any:
        self._understood.add(key)
        value = next((layer[key] for layer in self._layers if key in layer), default)
        if value is REQUIRED:
            raise FrcnnError(f"{self._origin} lacks {self._place(key)}.")
        return value

    def _child(self, layers: Sequence[Any], name: str) -> "Section":
        self._children.append(Section(layers, self._origin, name))
        return self._children[-1]

    def _place(self, key: object) -> str:
        return f"{self._name}.{key!s:.60}".removeprefix(".")

    def _fail(self, problem: str, value: Any) -> NoReturn:
        raise FrcnnError(f"In {self._origin}, {problem}: it is {reprlib.repr(value)}.")


def _equal(value: Any, choice: Any) -> bool:
    if isinstance(choice, tuple) and isinstance(value, list):
        value = tuple(value)
    return bool(value == choice)
