"""The two parts of `torch.export` that have no public interface. pyproject.toml bounds torch for
their sake, and the tests of backbones that branch on their input's size fail if either changes."""

import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache

import torch
from torch.fx.experimental import _config as shape_config


def allowing_sizes_of_one() -> AbstractContextManager[object]:
    """Without this, a trace takes it that no dimension is ever 1."""
    return shape_config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined,no-any-return]


def size_assumptions(program: torch.export.ExportedProgram) -> Callable[[int, int, int], bool]:
    """A test of whether the trace holds for a batch size, a height and a width.

    Tracing assumes an answer wherever code branches on a size, and ONNX drops the assumption.
    """
    images = next(node for node in program.graph.nodes if node.name == "images").meta["val"]
    sides = [images.shape[axis] for axis in (0, 2, 3)]
    symbols = [side.node._expr if isinstance(side, torch.SymInt) else None for side in sides]
    shape_env = sides[0].node.shape_env
    asserted = [item for items in shape_env.deferred_runtime_asserts.values() for item in items]
    assumptions = [
        (guard.expr, [i for i, s in enumerate(symbols) if s in guard.expr.free_symbols])
        for guard in (*shape_env.guards, *asserted)
        # Every export is checked with a batch of one and of two.
        if guard.expr.free_symbols <= set(symbols) and guard.expr.free_symbols != {symbols[0]}
    ]

    @cache
    def holds(number: int, values: tuple[int, ...]) -> bool:
        expression, axes = assumptions[number]
        return bool(expression.xreplace({symbols[i]: v for i, v in zip(axes, values, strict=True)}))

    def all_hold(*shape: int) -> bool:
        values = (tuple(shape[i] for i in axes) for _, axes in assumptions)
        return all(map(holds, itertools.count(), values))

    return all_hold
