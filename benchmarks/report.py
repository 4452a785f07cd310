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


def p50(row: dict[str, Any]) -> float:
    return float(row["latency_ms"]["p50"])


def table(result: dict[str, Any], *, full: bool) -> str:
    columns = ["Model", "Route", "Precision", "p50, ms", "Against the fastest peer", "Matched"]
    columns += ["p99, ms", "Peak memory, MB"] * full
    lines = [f"{result['device']}, {result['machine']['cores']} cores:", ""]
    lines += [f"| {' | '.join(columns)} |", "|---" * 3 + "|--:" * (len(columns) - 3) + "|"]
    for name, model in result["models"].items():
        rows = timed(model)
        fastest = min([row for row in rows if not is_ours(row)] or rows, key=p50)
        best = [min(g, key=p50) for g in _by_kind([row for row in rows if is_ours(row)])]
        for i, row in enumerate(rows if full else [fastest, *best]):
            matched = "-" if row["matched"] is None else f"{row['matched']:.1%}"
            cells = [name * (i == 0), row["route"], row["precision"], f"{p50(row):,.1f}"]
            cells += [f"{p50(fastest) / p50(row):.2f}\N{MULTIPLICATION SIGN}", matched]
            cells += [f"{row['latency_ms']['p99']:,.1f}", f"{row['host_mb']:,}"] * full
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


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
    panels = [(r["device"], name, m) for r in load() for name, m in r["models"].items()]
    with chart(
        chart_output(ROOT / "docs/speed.png", force=True), len(panels), size=(5.2, 3.4)
    ) as row_of_axes:
        for axes, (device, name, model) in zip(row_of_axes, panels, strict=True):
            rows = timed(model)
            names = [f"{row['route']}, {row['precision']}" for row in rows]
            plot_bars(axes, names, list(map(p50, rows)), list(map(is_ours, rows)))
            axes.set_title(f"{name}\n{device}", fontsize=10)
            axes.tick_params(labelsize=8)
            axes.set_xlabel("ms (p50)")


if __name__ == "__main__":
    main()
