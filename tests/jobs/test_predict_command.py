import csv
import io
import json
import os
import resource
import shutil
import signal
import subprocess
import sys

import onnx
import pytest
from PIL import Image

from frcnn.cli import main
from frcnn.core.spec import METADATA_KEY
from tests.helpers import STORED_ONNX, records, run, start, wait_for_lines


def predict(*words, **options):
    return run("predict", STORED_ONNX, *words, **options)


@pytest.fixture
def many(tmp_path, photos):
    (folder := tmp_path / "many").mkdir()
    for i in range(200):
        (folder / f"{i:03}.png").symlink_to(photos / f"belt-{i % 6}.png")
    return folder


def test_a_json_line_holds_what_the_api_finds(detector, photos):
    lines = records(predict(photos).stdout)
    assert [line["source"] for line in lines] == sorted(map(str, photos.iterdir()))
    found, first = detector.predict(lines[0]["source"]), lines[0]["detections"][0]
    assert list(lines[0]) == ["source", "width", "height", "detections"]
    assert (lines[0]["width"], len(lines[0]["detections"])) == (640, len(found))
    assert first["box"] == pytest.approx(found.boxes[0].tolist(), abs=1e-3)
    assert (first["label"], first["name"]) == (found.labels[0], found.names[0])


def test_a_broken_image_gives_one_error_line_and_the_rest_go_on(tmp_path, photos):
    folder = shutil.copytree(photos, tmp_path / "in")
    (folder / "belt-2.png").write_bytes(b"broken")
    lines = records(predict(folder, code=1).stdout)
    assert ["error" in line for line in lines] == [i == 2 for i in range(6)]


def test_pictures_never_overwrite_an_input_or_each_other(tmp_path, photos):
    for name in ("a/x.png", "b/x.png", "b/x.bmp", "b/x.bmp.jpg"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.open(photos / "belt-0.png").save(tmp_path / name)
    for _ in range(2):  # The second run must not take the first one's pictures as inputs.
        assert len(records(predict(tmp_path, "--draw", tmp_path / "out").stdout)) == 4
    assert len(list((tmp_path / "out").rglob("*.*"))) == 4
    before = (tmp_path / "a/x.png").read_bytes()
    assert "overwrite" in predict(tmp_path / "a/x.png", "--draw", tmp_path / "a", code=1).stderr
    assert "also an input" in predict(tmp_path / "a", "-o", tmp_path / "a/x.png", code=1).stderr
    assert (tmp_path / "a/x.png").read_bytes() == before


def test_csv_keeps_formulas_as_text(tmp_path, photos, monkeypatch):
    model = onnx.load(STORED_ONNX)
    entry = next(entry for entry in model.metadata_props if entry.key == METADATA_KEY)
    entry.value = json.dumps(json.loads(entry.value) | {"class_names": ["=1+1", "@a", '-b,"c"\r']})
    onnx.save(model, tmp_path / "m.onnx")
    monkeypatch.chdir(tmp_path)
    shutil.copy(photos / "belt-1.png", "+x.png")
    run("predict", "m.onnx", "+x.png", "--format", "csv", "-o", "out.csv")
    rows = list(
        csv.DictReader(io.StringIO((tmp_path / "out.csv").read_bytes().decode(), newline=""))
    )
    assert {row["source"] for row in rows} == {"'+x.png"}
    assert {row["name"] for row in rows} == {"'=1+1", "'@a", '\'-b,"c"\r'}


def test_pycocotools_loads_both_forms_of_coco(tmp_path, photos):
    coco = pytest.importorskip("pycocotools.coco")
    predict(photos, "--format", "coco", "-o", whole := tmp_path / "whole.json")
    content = coco.COCO(whole).dataset
    assert len(content["images"]) == 6
    for image in content["images"]:
        image.update(id=image["id"] * 7, file_name=os.path.basename(image["file_name"]))
    content["categories"] = [{"id": 10 * c["id"], "name": c["name"]} for c in content["categories"]]
    (labels := tmp_path / "labels.json").write_text(json.dumps(content | {"annotations": []}))
    predict(photos, "--format", "coco", "--dataset", labels, "-o", out := tmp_path / "found.json")
    found = coco.COCO(labels).loadRes(str(out)).dataset["annotations"]
    ids = [(7 * a["image_id"], 10 * a["category_id"]) for a in content["annotations"]]
    assert [(a["image_id"], a["category_id"]) for a in found] == ids


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.parametrize("style", ["jsonl", "csv"])
def test_a_stopped_run_keeps_its_results_and_resumes(tmp_path, many, stop, style):
    out = tmp_path / f"out.{style}"
    words = ["predict", STORED_ONNX, many, "--format", style, "-o", out]
    process = start(*words)
    wait_for_lines(journal := out if style == "jsonl" else tmp_path / "out.csv.partial", 5)
    process.send_signal(stop)
    assert "Traceback" not in process.communicate()[1]
    assert process.returncode != 0
    assert 5 <= len(records(journal.read_text())) < 200
    expected = run(*words[:-2]).stdout
    (many / "000.png").unlink()
    (many / "000.png").write_text("finished already, so never read again")
    with journal.open("a") as file:
        file.write('{"source": "cut sho')
    run(*words, "--resume")
    assert out.read_text() == expected
    assert not list(tmp_path.glob("*.partial"))


def test_an_earlier_output_outlives_a_stopped_run(tmp_path, many):
    predict(many / "000.png", "-o", out := tmp_path / "out.jsonl")
    earlier = out.read_text()
    process = start("predict", STORED_ONNX, many, "-o", out)
    wait_for_lines(tmp_path / "out.jsonl.partial", 2)
    process.terminate()
    process.communicate()
    assert out.read_text() == earlier


def test_resume_refuses_a_file_that_is_not_ours(tmp_path, photos):
    (out := tmp_path / "notes.txt").write_text("my notes")
    assert "--force" in predict(photos, "-o", out, "--resume", code=1).stderr
    assert out.read_text() == "my notes"


def test_a_full_disk_leaves_whole_lines(tmp_path, many):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))

    process = start(
        "predict", STORED_ONNX, many, "-o", out := tmp_path / "o.jsonl", preexec_fn=limit
    )
    assert "Cannot write" in process.communicate()[1]
    assert len(records(out.read_text())) > 2


def test_a_closed_pipe_ends_quietly(many):
    process = start("predict", STORED_ONNX, many)
    process.stdout.readline()
    process.stdout.close()
    assert process.stderr.read().splitlines()[1:] == []


@pytest.mark.parametrize("command", main.commands)
def test_every_command_has_help(command):
    assert "Usage:" in run(command, "--help").stdout


def test_the_runtime_imports_no_torch_and_help_no_numpy(photos):
    code = f"""
import sys, frcnn.cli
assert "numpy" not in sys.modules
from frcnn import Detector
from frcnn.export import build_engine
import frcnn.evaluation.accuracy, frcnn.export.triton
Detector({str(STORED_ONNX)!r}, "cpu").predict({str(photos / "belt-0.png")!r})
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)
