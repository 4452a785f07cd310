"""The rule for outputs: nothing finished, and nothing of the user's, is lost."""

import itertools
import json
import os
import random
import shutil
import signal
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path

import click
import pytest
from PIL import Image

from frcnn.cli import main
from frcnn.cli.options import Parsed
from frcnn.core.outputs import Output, locked
from frcnn.datasets.scenes import CLASS_NAMES
from frcnn.jobs import predicting, running
from frcnn.jobs.formats import read_results
from frcnn.media.drawing import PICTURE
from tests.helpers import STORED, STORED_ONNX, records, run, scene, start, wait_for_lines
from tests.media.test_video import video_at, write_clip

FORMATS = ["jsonl", "csv", "coco"]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for first, day in enumerate(("mon", "tue")):
        Path(day).mkdir()
        for i in range(3):
            Image.fromarray(scene(3 * first + i, (120, 160))).save(f"{day}/{i}.jpg")


def predict(*words, **options):
    return run("predict", STORED_ONNX, *words, **options)


def snapshot():
    return {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}


@contextmanager
def stopped_after(count):
    """Ctrl-C, as if it came after that many results."""
    real = predicting.run_tasks

    def run_tasks(*arguments):
        yield from itertools.islice(real(*arguments), count)
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(predicting, "run_tasks", run_tasks)
        yield


@pytest.mark.parametrize(
    "words",
    [
        ["mon", "--draw", "tue"],
        ["mon", "-o", "tue/0.jpg"],
        ["-o", "mon/0.jpg", "mon/1.jpg", "mon/2.jpg"],
        ["mon", "-o", "notes.json", "--format", "coco"],
    ],
)
def test_a_file_of_the_users_is_replaced_only_with_force(words):
    Path("notes.json").write_text('{"images": [], "categories": [], "annotations": []}')
    before = snapshot()
    assert "--force" in predict(*words, code=1).stderr
    assert snapshot() == before
    predict(*words, "--force")
    assert any(file.read_bytes() != data for file, data in before.items())


def test_a_folder_inside_the_inputs_is_not_drawn_over():
    Path("tue").rename("mon/val")
    before = snapshot()
    assert "--force" in predict("mon", "--draw", "mon/val", code=1).stderr
    assert snapshot() == before


def test_not_even_force_replaces_an_input():
    os.link("mon/0.jpg", "same.jpg")
    assert "also an input" in predict("mon", "-o", "same.jpg", "--force", code=1).stderr


@pytest.mark.parametrize("style", FORMATS)
def test_a_command_runs_twice_but_keeps_results_that_were_corrected(style):
    for _ in range(2):
        predict("mon", "--format", style, "-o", "r", "--draw", "out")
    Path("r").write_text(
        Path("r")
        .read_text()
        .replace('"label": 1', '"label": 2')
        .replace(",1,", ",2,")
        .replace('_id": 1', '_id": 2')
    )
    assert "--force" in predict("mon", "--format", style, "-o", "r", code=1).stderr


@pytest.mark.parametrize("style", FORMATS)
def test_unfinished_results_are_resumed_or_forced_and_never_dropped(style):
    words = ["mon", "--format", style, "-o", "r"]
    with stopped_after(2):
        predict(*words, code=1)
    before = snapshot()
    assert "--resume" in predict(*words, code=1).stderr
    assert snapshot() == before
    predict(*words, "--resume")
    assert Path("r").read_text() == predict(*words[:3]).stdout
    with stopped_after(1):
        predict(*words, code=1)
    predict("tue", *words[1:], "--force")
    assert Path("r").read_text() == predict("tue", *words[1:3]).stdout
    assert not Path("r.partial").exists()


@pytest.mark.parametrize("style", [*FORMATS, "list"])
def test_resuming_a_finished_file_adds_only_what_is_new(style):
    options = ["--format", style]
    if style == "list":
        images = [{"id": 7 * i, "file_name": f"{i}.jpg"} for i in range(4)]
        names = [{"id": i, "name": name} for i, name in enumerate(CLASS_NAMES, 5)]
        Path("ids.json").write_text(json.dumps({"images": images, "categories": names}))
        options = ["--format", "coco", "--dataset", "ids.json"]
    predict("mon", *options, "-o", "r")
    shutil.copy("tue/0.jpg", "mon/3.jpg")
    expected = predict("mon", *options).stdout
    Path("mon/0.jpg").write_text("finished already, so never read again")
    predict(Path("tue/../mon").absolute(), *options, "-o", "r", "--resume")
    assert Path("r").read_text() == expected


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ([STORED / "demo-format-1-fp16.onnx", "mon"], "model"),
        ([STORED_ONNX, "mon", "--conf", 0.9], "--conf"),
        ([STORED_ONNX, "mon", "--draw", "out"], "--draw"),
        ([STORED_ONNX, "mon", "--format", "csv"], "--format"),
        ([STORED_ONNX, "tue"], "input (mon)"),
    ],
)
@pytest.mark.parametrize("stopped", [True, False])
def test_resume_refuses_a_different_run(words, named, stopped):
    with stopped_after(2) if stopped else nullcontext():
        predict("mon", "-o", "r", code=int(stopped))
    before = snapshot()
    assert f"another {named}" in run("predict", *words, "-o", "r", "--resume", code=1).stderr
    assert snapshot() == before


def test_a_stale_journal_does_not_replace_more_results():
    predict("mon", "tue", "-o", "r")
    whole = Path("r").read_text()
    Path("r.partial").write_text(whole.splitlines(keepends=True)[0])
    assert "is as it was" in predict("mon", "-o", "r", "--resume", code=1).stderr
    assert Path("r").read_text() == whole


def test_a_rerun_in_which_an_image_fails_keeps_its_earlier_result():
    predict("mon", "-o", "r")
    earlier = Path("r").read_text()
    Path("mon/1.jpg").write_text("broken")
    assert "is as it was" in predict("mon", "-o", "r", code=1).stderr
    assert Path("r").read_text() == earlier
    predict("mon", "-o", "r", "--resume", "--force", code=1)
    assert "1 of 3 inputs failed" in predict("mon", "-o", "r", code=1).stderr


@pytest.mark.parametrize("style", FORMATS)
def test_results_from_the_first_release_resume(style):
    shutil.copy(STORED / f"results-format-1.{style}", "r")
    stored = list(read_results(Path("r")))
    Path("belt.png").write_text("finished already, so never read again")
    predict("belt.png", "mon", "--format", style, "-o", "r", "--resume")
    results = list(read_results(Path("r")))
    assert (len(results), results[:1]) == (4, stored)
    assert len(stored[0]["detections"]) > 3


def test_two_runs_cannot_share_an_output():
    with locked(Output(Path("r"), PICTURE)):
        assert (
            "Another run is writing"
            in start("predict", STORED_ONNX, "mon", "-o", "r").communicate()[1]
        )
    predict("mon", "-o", "r")


def test_a_stopped_redrawing_leaves_the_finished_video():
    write_clip("c.mp4", [scene(0, (120, 160))] * 12)
    predict("c.mp4", "--draw", "out")
    with stopped_after(2):
        predict("c.mp4", "--draw", "out", code=1)
    assert len(list(video_at("out/c.mp4"))) == 12


def test_odd_files_in_a_folder_give_one_error_each(monkeypatch):
    os.mkfifo("mon/1-pipe.jpg")
    Path("mon/1-loop.jpg").symlink_to("1-loop.jpg")
    Image.open("mon/0.jpg").save(f"mon/{'1' * 251}.bmp")
    Path("mon/1-locked").mkdir()
    scandir, draw = os.scandir, running.draw

    def as_another_user(path):
        if str(path).endswith("locked"):
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    def vanishing(image, *more, **options):
        if image.endswith("1.jpg"):
            os.remove(image)
        return draw(image, *more, **options)

    monkeypatch.setattr(os, "scandir", as_another_user)
    monkeypatch.setattr(running, "draw", vanishing)
    lines = records(predict("mon", "--draw", "out", code=1).stdout)
    assert ["error" in line for line in lines] == [False, *[True] * 5, False]


def test_a_link_loop_a_closed_stdout_and_huge_numbers_are_errors():
    Path("loop").symlink_to("loop")
    assert "symbolic links" in predict("mon", "-o", "loop", code=1).stderr
    closed = start("predict", STORED_ONNX, "mon", preexec_fn=lambda: os.close(1))
    assert closed.communicate()[1].splitlines()[1:] == [
        "Error: Cannot print the results: stdout is closed."
    ]
    for command in main.commands.values():
        for parameter in command.params:
            if isinstance(parameter.type, click.IntRange | click.FloatRange | Parsed):
                with pytest.raises(click.BadParameter):
                    parameter.type.convert(str(10**30), parameter, None)


def test_stopping_at_random_moments_loses_nothing_finished():
    rng = random.Random(0)
    for i in range(30):
        Path(f"mon/more-{i}.jpg").symlink_to("0.jpg")
    write_clip("mon/clip.mp4", [scene(i, (120, 160)) for i in range(30)])
    stops = itertools.cycle([signal.SIGKILL, signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
    for style in FORMATS:
        words = [
            "predict",
            STORED_ONNX,
            "mon",
            "--format",
            style,
            "-o",
            style,
            "--draw",
            f"{style}-out",
        ]
        expected = run(*words[:5]).stdout
        output, partial = Path(style), Path(f"{style}.partial")
        for has_finished_before in (False, True):
            journal, kept = partial if has_finished_before or style != "jsonl" else output, []
            for resume in ([], ["--resume"]):
                process = start(*words, *resume)
                wait_for_lines(journal, len(kept) + rng.randint(1, 20))
                time.sleep(rng.uniform(0, 0.02))
                process.send_signal(next(stops))
                assert "Traceback" not in process.communicate()[1]
                if output.exists() and output.read_text() == expected and not partial.exists():
                    break  # It was too quick to be stopped.
                assert not has_finished_before or output.read_text() == expected
                assert "--resume" in run(*words, code=1).stderr
                earlier, kept = kept, list(read_results(journal))
                assert kept[: len(earlier)] == earlier
                if has_finished_before:
                    assert len(list(video_at(f"{style}-out/clip.mp4"))) == 30
            run(*words, "--resume")
            assert output.read_text() == expected
            assert len(list(Path(f"{style}-out").glob("[!.]*"))) == 34
