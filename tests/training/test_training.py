import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from frcnn import Detector, FrcnnError
from frcnn.core.settings import Settings
from frcnn.datasets import load_dataset
from frcnn.datasets.labels import Reading
from frcnn.datasets.scenes import make_scene
from frcnn.models.conventions import Conventions
from frcnn.sources.load import load_source
from frcnn.sources.torch_detector import torch_detector
from frcnn.training import coverage
from frcnn.training.batches import Batches
from frcnn.training.losses import Losses, Truth
from frcnn.training.start import choose_splits, class_names_of, start_model
from tests.helpers import STORED, assert_matches, run, scene, start, write_voc
from tests.runtime.test_stored import assert_gives_its_old_answer
from tests.torch_helpers import ours_of, tiny


@pytest.mark.parametrize("seed", range(4))
def test_losses_and_gradients_equal_torchvisions(demo_model, seed):
    """On trained weights: with random ones, torchvision's own gradients move by 0.03 when only
    the memory format changes."""
    theirs = demo_model.train()
    theirs.backbone.eval()
    theirs.rpn._pre_nms_top_n["training"] = theirs.rpn._post_nms_top_n["training"] = 2000
    theirs.roi_heads.fg_bg_sampler.batch_size_per_image = 512
    scenes = [
        make_scene(seed + i, size) for i, size in enumerate([(120, 160), (150, 140), (96, 96)])
    ]
    images = [torch.tensor(np.array(s.image)).permute(2, 0, 1) / 255 for s in scenes]
    targets = [{"boxes": torch.tensor(s.boxes), "labels": torch.tensor(s.labels)} for s in scenes]
    targets[2] = {name: values[:0] for name, values in targets[2].items()}
    ours = ours_of(theirs).requires_grad_()

    batch, resized = theirs.transform(images, targets)
    # The transform draws numbers of its own, so the samplers are seeded after it.
    theirs.backbone.register_forward_hook(lambda *_: torch.manual_seed(seed) and None)
    expected = theirs(images, targets)
    torch.manual_seed(seed)
    found = Losses(ours)(
        batch.tensors, torch.tensor(batch.image_sizes), [Truth(**t) for t in resized]
    )
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    for losses in (found, expected):
        sum(losses.values()).backward()
    gradients = [{name: p.grad for name, p in model.named_parameters()} for model in (ours, theirs)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=0)


def test_boxes_follow_their_objects_through_flips_and_scales(tmp_path, demo_model):
    image = Image.new("RGB", (200, 100))
    image.paste("white", (20, 10, 60, 50))
    write_voc(
        tmp_path,
        "a",
        image,
        [("x", (20, 10, 60, 50)), ("x", (1, 1, 9, 9), "<difficult>1</difficult>")],
    )
    batches, seen = (
        Batches(load_dataset(tmp_path), ours_of(demo_model).spec.transform, 1, 0),
        set(),
    )
    for step in range(12):
        images, sizes, (target,) = batches[step]
        y, x = (images[0, 0] > 0.1).nonzero().T
        bright = torch.tensor([[x.min(), y.min(), x.max() + 1, y.max() + 1]]).float()
        torch.testing.assert_close(target.boxes, bright, atol=1, rtol=0)
        seen.add((bool(x.min() > sizes[0, 1] / 2), int(sizes[0, 0])))
    assert {flipped for flipped, _ in seen} == {True, False}
    assert len(seen) > 6


def words(dataset, output, epochs=6):
    return ["train", dataset, "--init", "demo", "--epochs", epochs, "--device", "cpu", "-o", output]


@pytest.fixture(scope="module")
def trained(belt_voc, tmp_path_factory):
    output = tmp_path_factory.mktemp("run") / "m.safetensors"
    process = start(*words(belt_voc, output), "--val", belt_voc, "--learning-rate", 0.002)
    return output, process.communicate()[1]


def test_it_learns_and_its_checkpoint_exports_with_no_options(trained, belt_voc, tmp_path):
    checkpoint, log = trained
    assert sorted(file.name for file in checkpoint.parent.iterdir()) == ["m.png", "m.safetensors"]
    run("export", checkpoint, "-o", path := tmp_path / "m.onnx")
    ap50 = json.loads(run("eval", path, belt_voc, "--json").stdout)["AP50"]
    assert ap50 > 80
    assert f"AP50 {ap50:.1f}" in log
    assert Detector(path, "cpu").spec.trained_on == (240, 320)
    assert_matches(load_source(str(checkpoint)).reference, Detector(path, "cpu"), [scene(99)])


def test_a_run_stopped_at_random_moments_resumes_to_the_same_weights(trained, belt_voc, tmp_path):
    rng, output = random.Random(0), tmp_path / "m.safetensors"
    shutil.copy(earlier := STORED / "trained-format-1.safetensors", output)
    command, unfinished = (
        [*words(belt_voc, output), "--learning-rate", 0.002],
        Path(f"{output}.resume"),
    )
    for stop in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT):
        process = start(*command, *["--resume"] * unfinished.exists())
        saved = unfinished.exists() and unfinished.stat().st_mtime_ns
        while process.poll() is None and not (
            unfinished.exists() and unfinished.stat().st_mtime_ns != saved
        ):
            time.sleep(0.01)
        time.sleep(rng.uniform(0, 0.3))
        process.send_signal(stop)
        assert "Traceback" not in process.communicate()[1]
        assert output.read_bytes() == earlier.read_bytes()
        assert "add --resume" in run(*command, code=1).stderr
    relabelled = shutil.copytree(belt_voc, tmp_path / "relabelled")
    labels = relabelled / "Annotations/00.xml"
    labels.write_text(labels.read_text().replace("<xmin>", "<xmin>-", 1))
    for other in ([*command, "--seed", 1], ["train", relabelled, *command[2:]]):
        assert "other data, settings" in run(*other, "--resume", code=1).stderr
    assert "Epoch 1" not in start(*command, "--resume").communicate()[1]
    torch.testing.assert_close(load_file(output), load_file(trained[0]), atol=1e-5, rtol=0)


def test_the_chart_never_replaces_a_photo(belt_voc, tmp_path):
    photo = shutil.copy(STORED / "belt.png", tmp_path)
    assert "belt.png exists" in run(*words(belt_voc, tmp_path / "belt.safetensors"), code=1).stderr
    assert Path(photo).read_bytes() == (STORED / "belt.png").read_bytes()


def test_a_cut_image_is_named_before_the_first_step(tmp_path):
    write_voc(tmp_path, "cut", make_scene(0).image, [("x", (5, 5, 50, 50))])
    (path := tmp_path / "JPEGImages/cut.png").unlink()
    make_scene(0).image.save(path := path.with_suffix(".jpg"))
    path.write_bytes(path.read_bytes()[:9000])
    message = run(*words(tmp_path, tmp_path / "m.safetensors"), code=1).stderr
    assert re.search(r"these images first.*cut\.jpg", message)


def test_validation_has_its_own_folder_and_the_same_classes(tmp_path):
    for split, name in {"a": "rbc", "b": "RBC"}.items():
        (tmp_path / f"{split}-photos").mkdir()
        make_scene(0, (96, 128)).image.save(tmp_path / f"{split}-photos/0.png")
        content = {
            "images": [{"id": 1, "file_name": "0.png"}],
            "categories": [{"id": 1, "name": name}],
        }
        (tmp_path / f"{split}.json").write_text(json.dumps(content))
    given = (
        tmp_path / "a.json",
        None,
        str(tmp_path / "b.json"),
        Reading(images=tmp_path / "a-photos"),
        0,
    )
    with pytest.raises(FrcnnError, match="--val-images"):
        choose_splits(*given)
    assert choose_splits(*given, tmp_path / "b-photos")[1].samples[0].path.parent.name == "b-photos"
    (tmp_path / "b-photos").rename(tmp_path / "b")
    training, validation = choose_splits(*given)
    assert validation.samples[0].path.parent.name == "b"
    assert class_names_of(training, validation) == ["rbc"]


def test_it_trains_under_torchrun(belt_voc, tmp_path):
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *loopback]
    command = [*torchrun, "-m", "frcnn", *words(belt_voc, output := tmp_path / "m.safetensors", 2)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Epoch 2") == 1
    assert load_source(str(output)).model.spec.class_names == ("bolt", "nut", "washer")


def test_bad_boxes_and_empty_images_give_finite_losses(tmp_path):
    image = make_scene(0, (96, 128)).image
    bad = [("x", (5, 5, 5, 50)), ("x", (60, 60, 20, 20)), ("x", (500, 0, 600, 9))]
    for name, objects in {"bad": bad, "empty": [], "also empty": []}.items():
        write_voc(tmp_path / "data", name, image, objects)
    log = run(*words(tmp_path / "data", tmp_path / "m.safetensors", 2)).stderr
    assert "Dropped 2 boxes" in log
    assert "bad.xml" in log
    assert "nan" not in log


@pytest.mark.usefixtures("material")  # A stand-in for "downloads are welcome here".
@pytest.mark.parametrize("backbone", ["resnet18", "mobilenet_v3_large"])
def test_a_pretrained_backbone_trains_and_reloads(backbone, belt_voc, tmp_path):
    options = [
        "--backbone",
        backbone,
        "--min-size",
        96,
        "--anchor-sizes",
        "8,16,32,64,128",
        "--epochs",
        1,
    ]
    run("train", belt_voc, "-o", output := tmp_path / "m.safetensors", "--batch-size", 8, *options)
    spec = load_source(str(output)).model.spec
    assert (spec.levels, spec.transform.min_size) == (5, 96)


def test_a_model_that_no_checkpoint_could_describe_is_refused_at_the_start():
    with pytest.raises(FrcnnError, match="--init needs"):
        start_model(["a"], init=ours_of(tiny()))


def test_a_models_own_box_coder_is_kept(demo_model):
    demo_model.roi_heads.box_coder.weights = (1, 1, 1, 1)
    source = ours_of(demo_model)
    started = start_model(["a"], init=source)
    assert started.design.conventions == source.design.conventions != Conventions()


def test_validation_never_shares_an_image_with_training(material):
    for split, sizes in {"trainval": (292, 72), "train": (205, 87), None: (205, 87)}.items():
        training, validation = choose_splits(material / "data/bccd", split, None, Reading(), 0)
        assert (len(training), len(validation)) == sizes
    assert tuple(map(len, choose_splits(material / "data/voc", None, None, Reading(), 0))) == (
        18,
        2,
    )


def test_coverage_equals_a_search_of_every_anchor(belt_voc, demo_model):
    from frcnn.models.anchors import measure
    from frcnn.models.boxes import box_iou

    model, grid = ours_of(demo_model), coverage.grid_of(ours_of(demo_model))
    images = torch.zeros(1, 3, 384, 448)
    anchors = model.rpn.anchors.everywhere(measure(model.features(images)), measure([images]))
    boxes, _ = coverage.resized_boxes(load_dataset(belt_voc), grid.transform)
    torch.testing.assert_close(grid.best_iou(boxes), box_iou(boxes, anchors).amax(1))


def test_suggested_anchors_cover_more_and_can_be_pasted(belt_voc, tmp_path):
    sizes = ["--min-size", 128, "--max-size", 200]
    report = json.loads(
        run("anchors", belt_voc, *sizes, "--json", "--draw", tmp_path / "a.png").stdout
    )
    assert report["covered"] < 0.7 < 0.95 < report["suggested"]["covered"]
    assert set(report["by_class"]) == {"washer", "nut", "bolt"}
    pasted = run("anchors", belt_voc, *sizes, "--json", *report["suggested"]["options"].split())
    assert json.loads(pasted.stdout)["covered"] == report["suggested"]["covered"]
    assert Image.open(tmp_path / "a.png").size == (320, 240)
    assert coverage.default_grid(Settings()).cells.shape == (5, 3, 4)


def test_a_checkpoint_from_the_first_release_gives_its_old_answer_and_resumes(belt_voc, tmp_path):
    path = shutil.copy(STORED / "trained-format-1.safetensors", tmp_path)
    detector = torch_detector(load_source(path).model, device="cpu")
    assert_gives_its_old_answer(detector, "trained-format-1.safetensors")
    log = run(*words(belt_voc, path, 4), "--resume").stderr
    assert ("Epoch 3" in log, "Epoch 4" in log) == (False, True)
