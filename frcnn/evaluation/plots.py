"""Charts, written as image files."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from frcnn.core.errors import FrcnnError, require
from frcnn.core.files import StrPath
from frcnn.core.outputs import Kind, Mark, Output

_MOST_CURVES = 10
_MARK = Mark("Chart drawn by frcnn")
CHART = Kind("a chart that frcnn drew", _MARK)
_SIGNATURES: dict[str, dict[str, Any]] = {
    ".png": {"metadata": {"Software": _MARK.text}},
    ".svg": {"metadata": {"Creator": _MARK.text}},
    ".pdf": {"metadata": {"Creator": _MARK.text}},
    ".jpg": {"pil_kwargs": {"comment": _MARK.text}},
}


def chart_output(path: StrPath, force: bool = False) -> Output:
    """Refuses, before the work that it would show, a chart that could not be drawn."""
    require("matplotlib", "plot")
    if Path(path).suffix.lower() not in _SIGNATURES:
        raise FrcnnError(f"A chart's name must end in .png, .svg, .pdf or .jpg, got {path}.")
    return Output(Path(path), CHART, force)


@contextmanager
def chart(output: Output, panels: int = 1, size: tuple[float, float] = (6, 4)) -> Iterator[Any]:
    """Yields a row of axes, and saves them afterwards."""
    matplotlib = require("matplotlib", "plot")
    style = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
    with matplotlib.rc_context(style):
        figure = require("matplotlib.figure", "plot").Figure(
            (size[0] * panels, size[1]), dpi=120, layout="constrained"
        )
        yield figure.subplots(1, panels, squeeze=False)[0]
        with output.writing() as scratch:
            figure.savefig(scratch, **_SIGNATURES[output.path.suffix.lower()])


def plot_precision_recall(output: Output, curves: Mapping[str, Any]) -> None:
    recall = np.linspace(0, 1, 101)
    with chart(output) as (axes,):
        few = len(curves) <= _MOST_CURVES
        for name, curve in curves.items():
            style = {"label": f"{name} {100 * curve.mean():.1f}"} if few else {"color": "0.8"}
            axes.plot(recall, curve, linewidth=1, **style)
        mean = np.mean(list(curves.values()), 0)
        axes.plot(recall, mean, "k", linewidth=2.5, label=f"all {100 * mean.mean():.1f}")
        axes.set(xlabel="Recall", ylabel="Precision", xlim=(0, 1), ylim=(0, 1.02))
        axes.legend(title="AP50")


def plot_bars(
    axes: Any, names: Sequence[str], values: Sequence[float], ours: Sequence[bool]
) -> None:
    """Milliseconds as horizontal bars, the first on top."""
    colours = ["tab:blue" if mine else "0.7" for mine in ours]
    bars = axes.barh(range(len(names)), values, color=colours, tick_label=names)
    axes.bar_label(
        bars, [f"{value:,.1f}" if value < 100 else f"{value:,.0f}" for value in values], padding=3
    )
    axes.invert_yaxis()
    axes.margins(x=0.15)
    axes.set_xlabel("ms an image, from pixels to boxes (p50)")
