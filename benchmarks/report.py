"""Writes the tables and the chart in the README and the manual from `results/`.

python -m benchmarks.report
"""

import json
import re
from pathlib import Path
from typing import Any

from frcnn.evaluation.plots import chart, chart_output, plot_bars

ROOT = Path(__file__).parent.parent


def load() -> list[dict[str, Any]]:
    files = sorted((ROOT / "benchmarks/results").glob("*.json"))
    return [json.loads(file.read_text()) for file in files]


def timed(model: dict[str, Any]) -> list[dict[str, Any]]:
    return [row for row in model["routes"] if "error" not in row]


def is_ours(row: dict[str, Any]) -> bool:
    return str(row["route"]).startswith("frcnn")


def p50(row: dict[str, Any], shape: str | None = None) -> float:
    """At `shape`, or else at the first that was timed."""
    times = row["latency_ms"]
    return float(times[shape or next(iter(times))]["p50"])


def peers_of(row: dict[str, Any], rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Those in the same precision, if there are any."""
    peers = [x for x in rows if not is_ours(x)]
    return [x for x in peers if x["precision"] == row["precision"]] or peers or rows


def accuracy(row: dict[str, Any], model: dict[str, Any]) -> str:
    if "ap" in row:
        return f"AP {row['ap']:.1f} of {model['ap']:.1f}, {model['ap_images']} images"
    if row.get("matched") is None:
        return "-"
    return f"{row['matched']:.1%} the same, {model['images']} images"


def table(result: dict[str, Any], *, full: bool) -> str:
    shapes = list(dict.fromkeys(x for model in result["models"].values() for x in model["shapes"]))
    shapes = shapes if full else shapes[:1]
    columns = ["Model", "Route", "Precision", *(f"{shape}, ms" for shape in shapes), "Accuracy"]
    columns += ["Peak memory, MB"] * full
    lines = [f"{result['device']}, {result['machine']['cores']} cores:", ""]
    lines += [f"| {' | '.join(columns)} |", "|---" * 3 + "|--:" * (len(columns) - 3) + "|"]
    for name, model in result["models"].items():
        rows = timed(model)
        for i, row in enumerate(rows if full else _headlines(rows)):
            cells = [name * (i == 0), row["route"], row["precision"]]
            cells += [_time(row, rows, x) if x in model["shapes"] else "" for x in shapes]
            cells += [accuracy(row, model), *[f"{row['host_mb']:,}"] * full]
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def _time(row: dict[str, Any], rows: list[dict[str, Any]], shape: str) -> str:
    ratio = min(p50(peer, shape) for peer in peers_of(row, rows)) / p50(row, shape)
    return f"{p50(row, shape):,.1f}" + f" ({ratio:.2f}\N{MULTIPLICATION SIGN})" * is_ours(row)


def _headlines(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The fastest peer in each precision, and the fastest backend for each of our files."""
    best = [min(alike, key=p50) for alike in _by_kind([row for row in rows if is_ours(row)])]
    best += [min(peers_of(row, rows), key=p50) for row in best]
    return sorted((row for row in rows if row in best), key=lambda row: row["precision"])


def _by_kind(rows: list[dict[str, Any]]) -> list[list[dict[str, Any]]]:
    """Routes that run the same export on different backends."""
    kinds: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for row in rows:
        kinds.setdefault((row["route"].split(",")[0], row["precision"]), []).append(row)
    return list(kinds.values())


def filled(page: Path, *, full: bool) -> str:
    """The page's text, with fresh tables between its two markers."""
    tables = "\n\n".join(table(result, full=full) for result in load())
    pattern = r"(?s)(?<=<!-- results -->\n).*?(?=<!-- /results -->)"
    return re.sub(pattern, lambda _: tables + "\n", page.read_text(encoding="utf-8"))


PAGES = {ROOT / "README.md": False, ROOT / "docs/speed.md": True}


def main() -> None:
    for page, full in PAGES.items():
        page.write_text(filled(page, full=full), encoding="utf-8")
    panels = [(r["device"], name, m) for r in load() for name, m in r["models"].items()][:3]
    with chart(
        chart_output(ROOT / "docs/speed.png", force=True), len(panels), size=(5.2, 3.4)
    ) as row_of_axes:
        for axes, (device, name, model) in zip(row_of_axes, panels, strict=True):
            rows = timed(model)
            names = [f"{row['route']}, {row['precision']}" for row in rows]
            plot_bars(axes, names, list(map(p50, rows)), list(map(is_ours, rows)))
            axes.set_title(f"{name}\n{device}", fontsize=10)
            axes.tick_params(labelsize=8)
            axes.set_xlabel("ms for a 4:3 photo (p50)")


if __name__ == "__main__":
    main()
