import json
import shlex

import pytest

from frcnn import FrcnnError
from frcnn.datasets import load_dataset
from frcnn.datasets.scenes import make_scene
from frcnn.media.inputs import gather_images
from frcnn.runtime.backends.cuda.driver import gpu_names
from frcnn.runtime.model_files import read_model
from frcnn.shrinking import tune
from frcnn.sources.load import load_source
from tests.helpers import STORED_ONNX, run


@pytest.fixture(autouse=True)
def _small_search(monkeypatch):
    """With times made up from each variant's size, since a test cannot rely on a clock."""

    def latency(detector, images):
        spec = detector.spec
        ms = spec.transform.min_size * spec.levels / 100 + spec.proposals.top_n / 20
        return ms / 2 if spec.precision == "int8" else ms

    monkeypatch.setattr("frcnn.shrinking.meters.median_latency", latency)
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


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_with_no_gpu_a_slimmed_model_wins_by_its_count_of_work(belt_voc, tmp_path, monkeypatch):
    if gpu_names():
        pytest.skip("there is a GPU")
    monkeypatch.setitem(tune._PRECISIONS, "gpu", ("fp32",))
    for name, value in {
        "_SCALES": (),
        "_PROPOSALS": (),
        "_SLIM_STEPS": 10,
        "_FIRST_FACTOR": 1.5,
    }.items():
        monkeypatch.setattr(tune, name, value)
    monkeypatch.setattr(tune, "_levels", lambda source: [{}])
    for seed in range(8):
        make_scene(100 + seed, (240, 320)).image.save(tmp_path / f"{seed}.png")
    words = ["--target", "gpu", "--max-ap-drop", 40, "--slim-images", tmp_path]
    printed = run("tune", "demo", belt_voc, "-o", path := tmp_path / "out/m.onnx", *words).stdout
    assert "nothing was timed" in printed
    assert shlex.split(printed.splitlines()[-1])[2] == str(path.with_suffix(".slim.safetensors"))
    assert path.stat().st_size < 0.8 * STORED_ONNX.stat().st_size
