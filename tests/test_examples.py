"""`make test-examples` builds the programs in examples/, and runs these."""

import os
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import ExifTags, Image

from frcnn import Detections
from frcnn.datasets.scenes import CLASS_NAMES
from tests.helpers import ROOT, assert_matches, scene
from tests.torch_helpers import reference_of

pytestmark = pytest.mark.examples
PROGRAMS = {"C++": [ROOT / "out/cpp/detect"], "Node": ["node", ROOT / "examples/node/detect.js"]}
SIZES = [(360, 1280), (900, 500), (48, 64), (3000, 4000), (483, 641), (49, 49)]


@pytest.fixture(params=PROGRAMS)
def program(request):
    def run(*words):
        command = [*PROGRAMS[request.param], *words]
        quiet = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
        return subprocess.run(command, capture_output=True, text=True, env=quiet)

    return run


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    for seed, size in enumerate(SIZES):
        Image.fromarray(scene(seed, size)).save(folder / f"{seed}.{'jpg' if seed % 2 else 'png'}")
    turned = Image.Exif()
    turned[ExifTags.Base.Orientation] = 6
    Image.fromarray(scene(7)).save(folder / "turned.jpg", exif=turned)
    Image.fromarray(scene(8)).convert("L").save(folder / "grey.png")
    Image.fromarray(scene(9)).convert("RGBA").save(folder / "with alpha.png")
    return sorted(folder.iterdir())


@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_it_gives_torchvisions_detections(program, target, export_demo, demo_model, pictures):
    done = program(export_demo("fp32", target, standalone=True), *pictures)
    assert (done.returncode, done.stderr) == (0, "")
    rows = [line.split("\t") for line in done.stdout.splitlines()]

    def printed(picture):
        own = [row for row in rows if row[0] == str(picture)]
        numbers = np.array([row[2:] for row in own], np.float32).reshape(-1, 5)
        labels = np.array([CLASS_NAMES.index(row[1]) + 1 for row in own], np.int64)
        return Detections(numbers[:, 1:], numbers[:, 0], labels, (0, 0), CLASS_NAMES)

    agreement = assert_matches(reference_of(demo_model), SimpleNamespace(predict=printed), pictures)
    assert agreement.pairs > 50


def test_bad_input_gets_one_line(program, export_demo, tmp_path):
    (tmp_path / "notes.jpg").write_text("not a picture")
    for model in (export_demo("fp32", "cpu", standalone=True), tmp_path / "none.onnx"):
        done = program(model, tmp_path / "notes.jpg")
        assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
