import html
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from frcnn import Detections
from frcnn.datasets import Dataset, Sample
from frcnn.evaluation.agreement import RULES, compare, draw_comparison
from frcnn.evaluation.mistakes import find_mistakes
from frcnn.evaluation.mistakes_page import mistakes_page
from tests.helpers import STORED_ONNX, records, run

BOXES = np.float32([[100 * i, 0, 100 * i + 40, 40] for i in range(4)])
RIGHT = [(box, 1 + i % 2, 0.9 - i / 10) for i, box in enumerate(BOXES)]


def found_of(rows, names=("a", "b")):
    boxes, labels, scores = zip(*sorted(rows, key=lambda row: -row[2]), strict=True)
    return Detections(np.float32(boxes), np.float32(scores), np.array(labels), (100, 400), names)


def mistakes_of(rows, names=("a", "b"), path=Path("x.png")):
    sample = Sample(path, (100, 400), BOXES, np.array([1, 2, 1, 2]), np.zeros(4, bool), np.ones(4))
    return find_mistakes(Dataset((sample,), names), [found_of(rows, names)], 0.5)


@pytest.mark.parametrize(
    ("kind", "rows"),
    [
        ("Wrong classes", [(BOXES[0], 2, 0.9), *RIGHT[1:]]),
        ("Loose boxes", [(BOXES[0] + 15, 1, 0.9), *RIGHT[1:]]),
        ("Duplicates", [*RIGHT, (BOXES[0] + 1, 1, 0.85)]),
        ("Background", [*RIGHT, (BOXES[0] + 55, 1, 0.95)]),
        ("Misses", RIGHT[1:]),
    ],
)
def test_all_that_is_lost_goes_to_the_one_kind_of_mistake_made(kind, rows):
    mistakes = mistakes_of(rows)
    assert mistakes.ap50 < 95
    assert mistakes.lost == pytest.approx(
        dict.fromkeys(mistakes.lost, 0) | {kind: 100 - mistakes.ap50}
    )


def test_the_matrix_counts_at_each_classs_best_threshold():
    weak = (BOXES[0] + 55, 1, 0.3)
    mistakes = mistakes_of([(BOXES[0], 2, 0.9), *RIGHT[1:], weak])
    assert [point.conf for point in mistakes.best.values()] == pytest.approx([0.7, 0.6])
    assert mistakes.confusion == {(1, 1): 1, (2, 2): 2, (1, 2): 1}


def test_names_stay_text(tmp_path):
    names = ("<script>alert(1)</script>", "\"'><b>&amp; $(x)")
    Image.new("RGB", (400, 100)).save(path := tmp_path / "<img src=x>.png")
    mistakes = mistakes_of([(BOXES[0], 2, 0.9), *RIGHT[1:]], names, path)
    page = mistakes_page(mistakes, "<i>model").decode()
    for name in (*names, path.name, "<i>model"):
        assert name not in page
        assert html.escape(name) in page
    assert all(name in shlex.split(mistakes.conf_option())[1] for name in names)


def test_the_page_needs_no_other_file_and_its_conf_can_be_pasted(tmp_path, belt_voc, photos):
    for _ in range(2):
        run("eval", STORED_ONNX, belt_voc, "--mistakes", tmp_path)
    (page,) = (file.read_text() for file in tmp_path.iterdir())
    assert all(link.startswith("data:") for link in re.findall(r'(?:href|src)="(.*?)"', page))
    option = shlex.split(html.unescape(re.search("<code>(.*?)</code>", page)[1]))
    bars = dict(re.findall(r"(\w+)=([\d.]+)", option[1]))
    lines = records(run("predict", STORED_ONNX, photos, *option).stdout)
    rows = [row for line in lines for row in line["detections"]]
    assert rows
    assert all(row["score"] >= float(bars[row["name"]]) for row in rows)


def test_a_comparison_marks_only_the_side_that_differs():
    comparison = compare(found_of(RIGHT), found_of(RIGHT[:-1]), RULES["fp32"])
    picture = np.array(draw_comparison(Image.new("RGB", (400, 100)), comparison, ["a", "b"]))
    red = np.flatnonzero((picture == (255, 0, 0)).all(2).any(0))
    assert 290 < red.min() < red.max() < 350
    assert picture.shape[0] > 100
