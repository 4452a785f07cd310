"""Runs the manual's examples, and checks what else in it can go stale."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import report
from frcnn.cli import main
from frcnn.datasets.scenes import make_scene
from frcnn.runtime.backends.cuda.driver import gpu_names
from tests.helpers import ROOT, STORED_ONNX, write_clip

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"(?ms)^```(sh|python)\n(.*?)^```", page.read_text(encoding="utf-8"))


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, belt_voc):
    pytest.importorskip("tensorrt_rtx")
    (tmp_path / "model.py").write_text("from frcnn.sources.demo import demo as build")
    (tmp_path / "dataset").symlink_to(belt_voc)
    (tmp_path / "photos").mkdir()
    for seed in range(8):
        make_scene(seed).image.save(tmp_path / f"photos/belt-{seed}.jpg")
    shutil.copy(STORED_ONNX, tmp_path / "m.onnx")
    write_clip(tmp_path / "clip.mp4", 20)
    printed = ""
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    for language, code in examples(page):
        if code.startswith("make "):
            continue
        code = code if gpu_names() else code.replace("predict m.engine", "predict m.onnx")
        command = ["bash", "-ec"] if language == "sh" else [sys.executable, "-c"]
        done = subprocess.run(
            [*command, code], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, code + done.stderr
        printed += done.stdout
    if page.name == "recipes.md":
        middles = make_scene(0).boxes[:, ::2].mean(1)
        crossing = ((middles < 320) & (middles + 19 * 12 > 320)).sum()
        assert f"{crossing} went right, and 0 went left." in printed
        assert "'washer'" in printed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(
        r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")
    ):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", linked.read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_commands_in_the_manual_have_the_options_shown():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    for name, rest in re.findall(r"(?m)^\S*\s?frcnn (\w+) (.*--.*)$", text):
        if name in main.commands:
            known = {
                option for parameter in main.commands[name].params for option in parameter.opts
            }
            assert set(re.findall(r"--[\w-]+", rest)) <= known


def test_troubleshooting_quotes_real_messages():
    source = "".join(file.read_text() for file in ROOT.glob("frcnn/**/*.py"))
    source = re.sub(r'"\s+f?"', "", source)
    for message in re.findall(r"(?m)^\| `(.*?)`", (ROOT / "docs/troubleshooting.md").read_text()):
        assert message in source


def test_the_tables_come_from_the_results_files():
    for page, full in report.PAGES.items():
        assert page.read_text(encoding="utf-8") == report.filled(page, full=full)
