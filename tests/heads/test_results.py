"""Masks and keypoints, in every place that results go."""

import json

import numpy as np
import pytest
from PIL import ExifTags, Image
from pycocotools import mask as coco
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from frcnn import Detector
from frcnn.datasets import Reading, load_dataset
from frcnn.datasets.scenes import make_scene
from frcnn.jobs.formats import read_results
from tests.heads.scenes import write_coco
from tests.helpers import records, run, scene

SIGMAS = [0.03, 0.06, 0.09]


@pytest.fixture(scope="module")
def model(export_demo):
    return export_demo("fp32", "cpu", heads=True)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return write_coco(tmp_path_factory.mktemp("coco"), 24)


def evaluated(model, dataset):
    sigmas = ",".join(map(str, SIGMAS))
    return json.loads(run("eval", model, dataset, "--json", "--keypoint-sigmas", sigmas).stdout)


def test_mask_and_keypoint_ap_are_pycocotools(model, dataset):
    ours = evaluated(model, dataset)
    output = run("predict", model, dataset.parent, "--format", "coco", "--dataset", dataset).stdout
    for name, kind, field in (
        ("masks", "segm", "segmentation"),
        ("keypoints", "keypoints", "keypoints"),
    ):
        wanted = ("image_id", "category_id", "score", field)
        truth = COCO(dataset)
        found = truth.loadRes([{key: item[key] for key in wanted} for item in json.loads(output)])
        evaluator = COCOeval(truth, found, kind)
        evaluator.params.kpt_oks_sigmas = np.array(SIGMAS)
        evaluator.evaluate()
        evaluator.accumulate()
        evaluator.summarize()
        expected = [100 * x if x >= 0 else None for x in evaluator.stats[: len(ours[name])]]
        assert list(ours[name].values()) == pytest.approx(expected, abs=0.05)
        assert 40 < ours[name]["AP"] < 99
    assert run("eval", model, dataset).stdout.splitlines()[1].split() == [
        "boxes",
        "masks",
        "keypoints",
    ]


def test_fp16_loses_at_most_a_third_of_a_point(model, dataset, export_demo):
    whole, half = (evaluated(x, dataset) for x in (model, export_demo("fp16", heads=True)))
    assert half["masks"]["AP"] >= whole["masks"]["AP"] - 0.3


def test_a_dataset_of_boxes_says_so_and_bad_shapes_are_named(model, belt_voc, dataset, export_demo):
    assert "has no masks" in run("eval", model, belt_voc).stderr
    for field, value, message in (
        ("segmentation", {"size": [300, 400], "counts": [5, 10**9]}, "bad segmentation"),
        ("segmentation", [[1, 2, "x"]], "bad segmentation"),
        ("keypoints", [1, 2, 2], "1 keypoints for an object, and the model 3"),
    ):
        content = json.loads(dataset.read_text())
        content["annotations"][0][field] = value
        content["images"] = content["images"][:1]
        content["annotations"] = content["annotations"][:2]
        (broken := dataset.with_name("broken.json")).write_text(json.dumps(content))
        assert message in run("eval", model, broken, code=1).stderr
    run("eval", export_demo("fp32", "cpu"), broken)  # Boxes do not need them.


def test_labels_on_a_photo_that_is_stored_on_its_side_are_turned_with_it(tmp_path):
    path, reading = write_coco(tmp_path, 1), Reading(with_shapes=True, labels_are="stored")
    (stored,) = load_dataset(path, None, reading).samples
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    Image.open(tmp_path / "0.png").save(tmp_path / "0.png", exif=exif)
    (turned,) = load_dataset(path, None, reading).samples
    for i in range(3):
        a, b = np.rot90(coco.decode(stored.shapes.mask(i)), -1), coco.decode(turned.shapes.mask(i))
        assert (a != b).sum() <= 0.03 * a.sum()
        x, y, _ = stored.shapes.keypoints(i, 3)[0]
        assert turned.shapes.keypoints(i, 3)[0, :2] == pytest.approx((300 - y, x))


def test_yolos_polygons_and_points_are_read(tmp_path):
    Image.new("RGB", (100, 50)).save(tmp_path / "a.png")
    (tmp_path / "a.txt").write_text("0 0.1 0.2 0.5 0.2 0.5 0.6 0.1 0.6")
    shapes = load_dataset(tmp_path, None, Reading(with_shapes=True)).samples[0].shapes
    assert coco.toBbox(shapes.mask(0)).tolist() == [10, 10, 40, 20]
    (tmp_path / "data.yaml").write_text("names: [a]\nkpt_shape: [2, 2]")
    (tmp_path / "a.txt").write_text("0 0.5 0.5 0.4 0.4 0.4 0.6 0 0")
    shapes = load_dataset(tmp_path, None, Reading(with_shapes=True)).samples[0].shapes
    assert shapes.keypoints(0, 2).tolist() == [[40, 30, 2], [0, 0, 0]]


def test_json_and_coco_hold_them_and_verify_reads_both(model, dataset, tmp_path):
    image = dataset.with_name("0.png")
    found, lines = Detector(model).predict(image), run("predict", model, image).stdout
    detections = records(lines)[0]["detections"]
    np.testing.assert_array_equal([coco.decode(x["mask"]) for x in detections], found.masks)
    np.testing.assert_allclose([x["keypoints"] for x in detections], found.keypoints, atol=1e-3)

    run("predict", model, image, "--format", "coco", "-o", whole := tmp_path / "whole.json")
    assert COCO(whole).annToMask(COCO(whole).anns[1]).sum() == COCO(whole).anns[1]["area"]
    for field in ("mask", "keypoints"):
        again = next(read_results(whole))["detections"]
        assert [x[field] for x in again] == [x[field] for x in detections]

    run(
        "predict", model, image, "--format", "coco", "--dataset", dataset, "-o", tmp_path / "r.json"
    )
    said = run("verify", tmp_path / "r.json", model, image, "--dataset", dataset).stdout
    assert "with their masks and keypoints" in said
    swapped = lines.replace(detections[0]["mask"]["counts"].replace("\\", "\\\\"), "X").replace(
        '"X"', json.dumps(detections[1]["mask"]["counts"])
    )
    (tmp_path / "a.jsonl").write_text(swapped)
    assert "1 missing" in run("verify", tmp_path / "a.jsonl", model, image, code=1).stdout


def test_they_are_selected_drawn_and_handed_to_supervision(model):
    image = scene(1)
    found = Detector(model).predict(image)
    bolts = found[found.names == "bolt"]
    assert 0 < len(bolts) == len(bolts.masks) == len(bolts.keypoints) < len(found)
    np.testing.assert_array_equal(bolts.masks[0], found.masks[found.names.index("bolt")])
    theirs = bolts.to_supervision()
    np.testing.assert_array_equal(theirs.mask, bolts.masks)
    np.testing.assert_array_equal(theirs.data["keypoints"], bolts.keypoints)

    one = bolts[0]
    drawn = np.array(one.draw(image))
    changed = (drawn != image).any(2)
    assert changed[one.masks[0]].mean() > 0.99
    assert changed[~one.masks[0]].mean() < 0.03
    x, y = one.keypoints[0, :2, :2].astype(int).T
    assert len({tuple(colour) for colour in drawn[y, x]} & {(89, 137, 255), (185, 255, 89)}) == 2


def test_tiles_join_the_parts_of_a_mask(model):
    truth = make_scene(3, (600, 800))
    found = Detector(model).predict(truth.image, 0.5, tile=(400, 440), overlap=24)
    assert np.array(found.masks).shape == (len(found), 600, 800)
    across_a_seam = 0
    for mask, box, points in zip(truth.masks, truth.boxes, truth.keypoints, strict=True):
        overlaps = [(mask & own).sum() / (mask | own).sum() for own in found.masks]
        best = int(np.argmax(overlaps))
        is_cut = (box[0] < 360 and box[2] > 440) or (box[1] < 200 and box[3] > 400)
        across_a_seam += is_cut and overlaps[best] > 0.7
        assert overlaps[best] > 0.5
        assert np.abs(found.keypoints[best, 0] - points[0])[:2].max() < 0.25 * np.ptp(box[::2])
    assert across_a_seam


def test_slimming_keeps_them_right(dataset, tmp_path):
    output = tmp_path / "small.safetensors"
    words = (
        "tests.heads.models:both",
        dataset.parent,
        "-o",
        output,
        "--factor",
        1.5,
        "--steps",
        25,
    )
    report = json.loads(
        run("slim", *words, "--classes", "washer,nut,bolt", "--val", dataset, "--json").stdout
    )
    for name in ("mask AP", "keypoint AP"):
        assert report[name]["slimmed"] > report[name]["original"] - 8 > 30
    again = json.loads(run("eval", output, dataset, "--json").stdout)
    assert again["masks"]["AP"] == pytest.approx(report["mask AP"]["slimmed"], abs=0.05)
    assert "masks" not in json.loads(run("eval", output, dataset, "--json", "--boxes-only").stdout)
