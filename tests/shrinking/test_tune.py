import json
import shlex

import pytest

from frcnn import FrcnnError
from frcnn.datasets import load_dataset
from frcnn.media.inputs import gather_images
from frcnn.runtime.model_files import read_model
from frcnn.shrinking import tune
from frcnn.sources.load import load_source
from tests.helpers import run


@pytest.fixture(autouse=True)
def _small_search(monkeypatch):
    """With times made up from each variant's size, since a test cannot rely on a clock."""

    def latency(detector, data):
        spec = detector.spec
        ms = spec.transform.min_size * spec.levels / 100 + spec.proposals.top_n / 20
        return ms / 2 if spec.precision == "int8" else ms

    for module in ("tune", "estimates"):
        monkeypatch.setattr(f"frcnn.shrinking.{module}.latency", latency)
    monkeypatch.setattr(tune, "_SCALES", (0.9,))
    monkeypatch.setattr(tune, "_PROPOSALS", (50, 2))
    monkeypatch.setitem(tune._PRECISIONS, "cpu", ("fp32",))


def test_it_stays_within_the_budget_and_prints_the_command_that_repeats_it(
    belt_voc, tmp_path, export_demo
):
    path = tmp_path / "m.onnx"
    result = run("tune", "demo", belt_voc, "-o", path, "--target", "cpu", "--max-ap-drop", 5)
    command = shlex.split(result.stdout.splitlines()[-1])
    assert "--proposals 50" in shlex.join(command)
    before, after = (
        json.loads(run("eval", m, belt_voc, "--json").stdout)["AP"] for m in (export_demo(), path)
    )
    assert before - after <= 5
    assert path.with_suffix(".png").exists()
    tuned = path.read_bytes()
    path.unlink()
    run(*command[1:])
    assert path.read_bytes() == tuned


def test_a_finalist_that_fails_on_the_held_out_images_is_not_written(
    belt_voc, tmp_path, monkeypatch
):
    def lucky(trials, data, budget, slower_than):
        return (
            None
            if slower_than
            else next(t for t in trials if t.variant.overrides.get("proposals") == 2)
        )

    monkeypatch.setattr(tune, "_fastest_safe", lucky)
    result = tune.tune(load_source("demo"), load_dataset(belt_voc), tmp_path / "m.onnx")
    assert result.choice is result.baseline
    assert "150, from" in run("info", tmp_path / "m.onnx").stdout


def test_too_few_images_are_refused(belt_voc, tmp_path):
    with pytest.raises(FrcnnError, match="too few to tell"):
        tune.tune(load_source("demo"), load_dataset(belt_voc).subset(range(5)), tmp_path / "m.onnx")


def test_int8_can_win_and_its_command_lists_the_calibration_images(belt_voc, tmp_path, monkeypatch):
    monkeypatch.setitem(tune._PRECISIONS, "cpu", ("fp32", "int8"))
    monkeypatch.setattr(tune, "_levels", lambda source: [{}])
    monkeypatch.setattr(tune, "_SCALES", ())
    monkeypatch.setattr(tune, "_PROPOSALS", ())
    path = tmp_path / "m.onnx"
    result = run("tune", "demo", belt_voc, "-o", path, "--target", "cpu", "--max-ap-drop", 10)
    assert f"--calibration {tmp_path / 'm.calibration.txt'} --precision int8" in result.stdout
    assert read_model(path).spec.precision == "int8"
    assert len(gather_images(tmp_path / "m.calibration.txt")) == 8
