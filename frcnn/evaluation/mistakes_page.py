"""Writes a model's mistakes as one HTML page, which needs no other file and runs no script."""

import base64
import io
from collections import Counter
from collections.abc import Iterable
from html import escape
from pathlib import Path

from frcnn.core.boxes import Floats
from frcnn.core.outputs import Kind, Mark
from frcnn.evaluation.mistakes import Mistakes, Picture
from frcnn.evaluation.verdicts import Verdict
from frcnn.media.images import load_frame

_MARK = Mark('<meta name="generator" content="frcnn">')
MISTAKES_PAGE = Kind("a page of mistakes that frcnn wrote", _MARK)
_MOST_CLASSES = 25
_LONGEST_SIDE = 1100
_CURES = {
    "Wrong classes": "On an object, with another class. Look at the matrix for the pairs.",
    "Loose boxes": "The right class, but an IoU under 0.5. Look for inconsistent labels.",
    "Duplicates": "A second box on one object. Try a lower --nms-threshold.",
    "Background": "On no object of its class. Some may be objects that nobody labelled.",
    "Misses": "Objects with no box near them, at any score. frcnn anchors may say why.",
}
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2430; max-width: 76rem; margin: 2rem auto;
  padding: 0 1rem }
h2 { margin-top: 2.2rem } table { border-collapse: collapse } .wide { overflow-x: auto }
th, td { padding: .3rem .7rem; text-align: right; border-bottom: 1px solid #dde2e8 }
th:first-child, .text { text-align: left }
.bar { width: 12rem } .bar div { height: .8rem; background: #d1453b }
code { display: block; padding: .6rem; background: #f0f2f5; user-select: all;
  overflow-wrap: anywhere }
.pictures { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(30rem, 100%), 1fr));
  gap: 1.2rem }
figure { margin: 0 } figcaption { overflow-wrap: anywhere }
figure svg { width: 100%; display: block }
rect { fill: none; pointer-events: all; stroke-width: 2.5; vector-effect: non-scaling-stroke }
text { fill: #fff; stroke: #000; stroke-width: .2em; paint-order: stroke }
.label { stroke: #fff; stroke-dasharray: 5 4; stroke-width: 1.5 }
.missed { stroke: #ffd400; stroke-dasharray: 8 4; stroke-width: 3.5 }
.right { stroke: #0a84ff; stroke-width: 1.5 } .wrong { stroke: #ff2d20 }
.key svg { background: #667; vertical-align: middle; margin: 0 .3rem }
.key span { margin-right: 1rem }
"""
_KEY = {
    "label": "label, found",
    "missed": "label, missed",
    "right": "detection, right",
    "wrong": "detection, wrong",
}


def mistakes_page(mistakes: Mistakes, title: str) -> bytes:
    key = "".join(
        f'<span><svg width="34" height="22"><rect class="{kind}" x="4" y="4" width="26" '
        f'height="14"/></svg>{text}</span>'
        for kind, text in _KEY.items()
    )
    page = f"""<!doctype html>
<html lang="en"><meta charset="utf-8">{_MARK.text}
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Mistakes of {escape(title)}</title><style>{_STYLE}</style>
<h1>Mistakes of {escape(title)}</h1>
<p>AP50 is {mistakes.ap50:.1f} on {mistakes.images} images. A detection is right if it has an
object's class, and an IoU of 0.5 with it.</p>
<h2>What each kind costs</h2>
<p>The AP50 that mending each kind alone would gain. They need not add up to all that is lost.</p>
{_costs(mistakes)}
<h2>The best threshold for each class</h2>
<p>These give each class its best F1 on these images. Paste this into <b>frcnn predict</b>:</p>
<code>{escape(mistakes.conf_option())}</code>
{_thresholds(mistakes)}
<h2>Confusion matrix</h2>
{_matrix(mistakes)}
<h2>The worst images</h2>
<p>At those thresholds. Labels are dashed, and detections solid. Point at a box for its name.</p>
<p class="key">{key}</p>
<div class="pictures">{"".join(map(_figure, mistakes.worst)) or "No image has a mistake."}</div>
</html>
"""
    return page.encode(errors="backslashreplace")


def _table(headings: Iterable[str], rows: Iterable[str]) -> str:
    head = "".join(f"<th>{escape(heading)}" for heading in headings)
    return (
        f'<div class="wide"><table><tr>{head}{"".join(f"<tr>{row}" for row in rows)}</table></div>'
    )


def _costs(mistakes: Mistakes) -> str:
    most = max(*mistakes.lost.values(), 1)
    rows = (
        f'<th>{name}<td>{ap:.1f}<td class="bar"><div style="width:{ap / most:.0%}"></div>'
        f'<td class="text">{_CURES[name]}'
        for name, ap in mistakes.lost.items()
    )
    return _table(["Kind", "AP50 lost", "", ""], rows)


def _thresholds(mistakes: Mistakes) -> str:
    rows = (
        f"<th>{escape(mistakes.class_names[label - 1])}<td>{x.conf_to_paste():.3f}<td>{x.f1:.3f}"
        f"<td>{x.precision:.3f}<td>{x.recall:.3f}"
        for label, x in mistakes.best.items()
    )
    return _table(["Class", "Threshold", "F1", "Precision", "Recall"], rows)


def _matrix(mistakes: Mistakes) -> str:
    counts, errors, totals = mistakes.confusion, Counter[int](), Counter[int]()
    for (truth, detected), count in counts.items():
        totals[truth] += count
        errors.update(dict.fromkeys({truth, detected} - {0}, count * (truth != detected)))
    labels = [*sorted(label for label, _ in errors.most_common(_MOST_CLASSES)), 0]
    names = [mistakes.class_names[label - 1] for label in labels[:-1]]

    def cell(truth: int, detected: int) -> str:
        count, colour = counts[truth, detected], "10,132,255" if truth == detected else "255,45,32"
        shade = 0.08 + 0.5 * count / totals[truth] if count else 0
        return f'<td style="background:rgba({colour},{shade:.2f})">{count or ""}'

    rows = (
        f"<th>{escape(name)}{''.join(cell(truth, detected) for detected in labels)}"
        for truth, name in zip(labels, [*names, "(no object)"], strict=True)
    )
    intro = "At those thresholds. A row is what was labelled, and a column what was detected."
    if len(errors) > _MOST_CLASSES:
        intro += f" Of {len(errors)} classes, these have the most mistakes."
    return f"<p>{intro}</p>" + _table(["", *names, "(missed)"], rows)


def _figure(picture: Picture) -> str:
    sample, found, judged = picture
    (height, width), missed, wrong = sample.size, picture.missed, picture.wrong
    image = load_frame(sample.path).to_pil()
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    image.save(jpeg := io.BytesIO(), "JPEG", quality=80)
    has_room = missed.sum() + wrong.sum() <= 20

    def box(corners: Floats, kind: str, text: str) -> str:
        x1, y1, x2, y2 = corners.tolist()
        shape = f'x="{x1:.1f}" y="{y1:.1f}" width="{x2 - x1:.1f}" height="{y2 - y1:.1f}"'
        drawn = f'<rect class="{kind}" {shape}><title>{escape(text)}</title></rect>'
        if kind not in ("missed", "wrong") or not has_room:
            return drawn
        y, anchor = y2 - width / 120 if kind == "missed" else y1 + width / 45, x1 > 0.7 * width
        place = f'x="{x2:.0f}" text-anchor="end"' if anchor else f'x="{x1:.0f}"'
        return f'{drawn}<text {place} y="{y:.0f}">{escape(text)}</text>'

    shapes = [
        box(
            corners,
            "missed" if is_missed else "label",
            found.class_names[label - 1] + ": missed" * int(is_missed),
        )
        for corners, label, is_missed in zip(sample.boxes, sample.labels, missed, strict=True)
    ]
    for i, name in enumerate(found.names):
        verdict = Verdict(int(judged.verdicts[i])).name.lower().replace("_", " ")
        shapes.append(
            box(
                found.boxes[i],
                "wrong" if wrong[i] else "right",
                f"{name} {found.scores[i]:.2f}: {verdict}",
            )
        )
    data = base64.b64encode(jpeg.getvalue()).decode()
    return (
        f'<figure><svg viewBox="0 0 {width} {height}" font-size="{width / 48:.1f}"><image '
        f'width="{width}" height="{height}" href="data:image/jpeg;base64,{data}"/>{"".join(shapes)}'
        f"</svg><figcaption><b>{missed.sum()} missed, {wrong.sum()} wrong</b> in "
        f"{escape(str(Path(*sample.path.parts[-2:])))}</figcaption></figure>"
    )
