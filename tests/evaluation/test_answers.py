"""`frcnn verify` against detections that were saved where the model was trained."""

import json
import re
import shlex

import pytest
import torch

from frcnn.core.settings import as_options
from frcnn.datasets.scenes import CLASS_NAMES
from frcnn.sources.demo import demo
from tests.helpers import ROOT, STORED, STORED_ONNX, run
from tests.torch_helpers import ours_of


@pytest.fixture(scope="module")
def saved(tmp_path_factory, photos):
    """A checkpoint, and its answers, from the very lines that the manual gives."""
    folder = tmp_path_factory.mktemp("elsewhere")
    (folder / "photos").symlink_to(photos)
    manual = (ROOT / "docs/models.md").read_text()
    (lines,) = re.findall(r"(?s)```python notest\n(import json.*?)```", manual)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        exec(lines.replace("*.jpg", "*.png"), {"model": demo()})
    torch.save(demo().state_dict(), folder / "m.pth")
    return folder


def options(**wrong):
    right = vars(ours_of(demo()).design.settings)
    return shlex.split(as_options(right | wrong))


def test_the_right_export_is_proven_by_lines_or_by_coco_results(saved, photos, tmp_path):
    assert "(100.0%" in run("verify", saved / "answers.jsonl", STORED_ONNX, photos).stdout
    images = [{"id": 3 * i, "file_name": file.name} for i, file in enumerate(photos.iterdir())]
    names = [{"id": 9 - i, "name": name} for i, name in enumerate(CLASS_NAMES)]
    (ids := tmp_path / "ids.json").write_text(json.dumps({"images": images, "categories": names}))
    run(
        "predict",
        STORED_ONNX,
        photos,
        "--format",
        "coco",
        "--dataset",
        ids,
        "-o",
        results := tmp_path / "r.json",
    )
    assert "(100.0%" in run("verify", results, STORED_ONNX, photos, "--dataset", ids).stdout
    assert "--dataset" in run("verify", results, STORED_ONNX, photos, code=1).stderr
    assert (
        "no answers for"
        in run("verify", saved / "answers.jsonl", STORED_ONNX, STORED / "belt.png", code=1).stderr
    )


def test_wrong_guesses_are_not_called_proof_and_the_right_options_are_found(
    saved, photos, tmp_path
):
    wrong = options(aspect_ratios=(0.33, 1, 3), min_size=288, image_mean=(0.5,), image_std=(0.5,))
    exported = run(
        "export", saved / "m.pth", "-o", path := tmp_path / "m.onnx", *wrong, "--check", photos
    )
    assert "against the rebuilt model" in exported.stderr
    assert "frcnn verify ANSWERS" in exported.stderr
    assert (
        "cannot show that they are right"
        in run("verify", saved / "m.pth", path, photos, *wrong).stdout
    )
    verdict = run("verify", saved / "answers.jsonl", path, photos, code=1).stdout.splitlines()[-1]
    cure = shlex.split(verdict.partition("exported with: ")[2])
    assert {"--aspect-ratios", "--min-size", "--image-mean"} <= set(cure)
    run("verify", saved / "answers.jsonl", saved / "m.pth", photos, *wrong, *cure)


def test_a_wrong_eps_is_found_on_the_checkpoint(saved, photos):
    words = ["verify", saved / "answers.jsonl", saved / "m.pth", photos, *options(norm_eps=0.01)]
    assert run(*words, code=1).stdout.endswith("with: --norm-eps 1e-05\n")
