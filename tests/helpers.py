"""Helpers that need no torch."""

import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from xml.sax.saxutils import escape

import numpy as np
import pytest
from click.testing import CliRunner

from frcnn.cli import main
from frcnn.datasets.scenes import make_scene
from frcnn.evaluation.agreement import measure_agreement

ROOT = Path(__file__).parent.parent
STORED = Path(__file__).with_name("stored")
STORED_ONNX = STORED / "demo-format-1.onnx"
FRCNN = [sys.executable, "-m", "frcnn"]


def scene(seed=0, size=(480, 640)):
    """Pixels of any size, which `make_scene` alone cannot fill when they are very thin."""
    drawn = make_scene(seed, size if min(size) >= 64 else (480, 640)).image
    return np.array(drawn.resize(size[::-1]))


def write_clip(path, frames):
    """A belt that moves to the right, 12 pixels a frame."""
    import av

    pixels = scene()
    with av.open(path, "w") as file:
        stream = file.add_stream("libx264", 10, width=640, height=480)
        for i in range(frames):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(pixels, 12 * i, 1))))
        file.mux(stream.encode())
    return path


def run(*words, code=0):
    """Run a command in this process. Whatever the outcome, it must not be a traceback."""
    result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == code, result.output[-1500:]
    return result


def start(*words, **options):
    """Start a command in a process of its own."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # A test runner that was started in the background ignores Ctrl-C, and so would its children.
    hears = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    return subprocess.Popen([*FRCNN, *map(str, words)], **pipes | hears | options)


def records(text):
    return [json.loads(line) for line in text.splitlines()]


def assert_same(a, b, tolerance=0):
    assert a.image_size == b.image_size
    np.testing.assert_array_equal(a.labels, b.labels)
    np.testing.assert_allclose(a.boxes, b.boxes, rtol=0, atol=100 * tolerance)
    np.testing.assert_allclose(a.scores, b.scores, rtol=0, atol=tolerance)


def assert_matches(reference, candidate, images, precision="fp32"):
    agreement = measure_agreement(reference, candidate, images, precision)
    assert agreement.holds, [agreement.summary(), *agreement.details()][:1]
    return agreement


def random_boxes(rng, count, side=200):
    corner = rng.uniform(0, side, (count, 2))
    return np.hstack([corner, corner + rng.uniform(1, side / 2, (count, 2))]).astype(np.float32)


def chain(count):
    """Boxes that each overlap only the next, at an IoU of 0.54."""
    left = 3.0 * np.arange(count)
    return np.stack([left, 0 * left, left + 10, 0 * left + 10], 1).astype(np.float32)


def voc_xml(objects, extra=""):
    items = "".join(
        f"<object><name>{escape(name)}</name>{''.join(more)}<bndbox><xmin>{box[0]}</xmin>"
        f"<ymin>{box[1]}</ymin><xmax>{box[2]}</xmax><ymax>{box[3]}</ymax></bndbox></object>\n"
        for name, box, *more in objects
    )
    return f"<annotation>\n{extra}{items}</annotation>\n"


def write_voc(root, stem, image, objects, extra=""):
    for folder in ("Annotations", "JPEGImages"):
        (root / folder).mkdir(parents=True, exist_ok=True)
    image.save(root / "JPEGImages" / f"{stem}.png")
    (root / "Annotations" / f"{stem}.xml").write_text(voc_xml(objects, extra), encoding="utf-8")


def mutations(value, rng, count):
    """Copies of JSON data, each with one part removed or replaced by something unlikely."""
    odd = [None, True, -1, 0, 1.5, 10**30, 1e308, float("nan"), "", "x", "\0", [], [[]], {}, [1, 2]]
    for _ in range(count):
        copy = parent = json.loads(json.dumps(value))
        while True:
            keys = list(parent) if isinstance(parent, dict) else range(len(parent))
            key = keys[rng.integers(len(keys))]
            if not (isinstance(parent[key], dict | list) and parent[key] and rng.random() < 0.8):
                break
            parent = parent[key]
        if rng.random() < 0.2:
            del parent[key]
        else:
            parent[key] = odd[rng.integers(len(odd))]
        yield copy


def stored_repository(folder):
    """A Triton repository from release 0.1.0. Its model is kept only once, as STORED_ONNX."""
    repository = shutil.copytree(STORED / "triton-format-1", folder / "repository")
    shutil.copy(STORED_ONNX, repository / "frcnn/1/model.onnx")
    return repository


def wait_for_lines(path, count):
    for _ in range(3000):
        if path.exists() and path.read_text().count("\n") >= count:
            return
        time.sleep(0.02)
    pytest.fail(f"{path} never had {count} lines")
