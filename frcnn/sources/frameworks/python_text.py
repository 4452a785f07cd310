"""Reads the values in a config that is written in Python, and runs none of it."""

import ast
import warnings
from typing import Any

from frcnn.core.errors import FrcnnError, first_line
from frcnn.sources.frameworks.section import MAX_CONFIG_BYTES, Code


def read_assignments(text: str, origin: str) -> dict[str, Any]:
    """It may only assign to names. A value is `Code` unless it is a literal, an earlier name, or a
    `dict()`, list or tuple of those."""
    if len(text) > MAX_CONFIG_BYTES:
        raise FrcnnError(f"{origin} is over {MAX_CONFIG_BYTES >> 20} MB, which no config is.")
    names: dict[str, Any] = {}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Such as of the escapes in a Windows path.
            statements = ast.parse(text).body
        for statement in statements:
            match statement:
                case ast.Assign(targets=[ast.Name(id=name)], value=value):
                    names[name] = _value(value, names)
                case ast.Expr(value=ast.Constant()):
                    pass
                case _:
                    raise FrcnnError(
                        f"Line {statement.lineno} of {origin} is code, which frcnn never runs: "
                        f"give --config the copy that training wrote in its work_dir."
                    )
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise FrcnnError(f"{origin} is not valid Python: {first_line(error):.200}.") from error
    return names


def _value(node: ast.expr | None, names: dict[str, Any]) -> Any:
    match node:
        case ast.Constant(value=value):
            return value
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as number)):
            return -number
        case ast.Name(id=name) if name in names:
            return names[name]
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return tuple(_value(item, names) for item in items)
        case ast.Call(func=ast.Name(id="dict"), args=[], keywords=pairs) if all(
            x.arg for x in pairs
        ):
            return {pair.arg: _value(pair.value, names) for pair in pairs}
        case ast.Dict(keys=keys, values=values) if all(isinstance(x, ast.Constant) for x in keys):
            return {_value(k, names): _value(v, names) for k, v in zip(keys, values, strict=True)}
    return Code()
