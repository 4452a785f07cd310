"""Choosing detections by score and class, and the ways into and out of the Python API."""

import numpy as np
import pytest
from PIL import Image

import frcnn
from frcnn import Detections, FrcnnError
from frcnn.cli.options import THRESHOLDS
from tests.helpers import STORED_ONNX, assert_same, records, run, scene, write_clip


def test_only_and_thresholds_by_class(detector, photos):
    everything = detector.predict(path := photos / "belt-0.png")
    washers = everything[everything.names == "washer"]
    assert_same(detector.predict(path, only=["Washer"]), washers)
    bar = float(washers.scores[0])
    wanted = everything[everything.scores >= np.where(everything.names == "washer", bar, 0.5)]
    assert len(washers) > 1
    assert 1 < len(wanted) < len(everything)
    assert_same(detector.predict_batch([path], {"*": 0.5, "washer": bar})[0], wanted, 1e-5)
    words = "--only", "washer,bolt", "--conf", "0.5,bolt=1"
    (line,) = records(run("predict", STORED_ONNX, path, *words).stdout)
    assert [x["name"] for x in line["detections"]] == ["washer"] * (washers.scores >= 0.5).sum()


@pytest.mark.parametrize("options", [{"only": ["screw"]}, {"conf": {"screw": 0.5}}])
def test_an_unknown_class_is_answered_with_the_known_ones(detector, options):
    with pytest.raises(FrcnnError, match=r"screw.*washer, nut, bolt"):
        detector.predict(scene(), **options)


@pytest.mark.parametrize(
    ("text", "meaning"),
    [
        ("0.5", 0.5),
        ("nut=0.8", {"nut": 0.8}),
        ("0.5,nut=0.8, hex bolt = .6", {"*": 0.5, "nut": 0.8, "hex bolt": 0.6}),
        ("nut=0.8,0.5", {"*": 0.5, "nut": 0.8}),
        ("0.5,bolt, long=0.7,7=0.9", {"*": 0.5, "bolt, long": 0.7, "7": 0.9}),
    ],
)
def test_conf_on_the_command_line(text, meaning):
    assert THRESHOLDS.convert(text, None, None) == meaning


def test_tensors_on_the_cpu(detector):
    torch = pytest.importorskip("torch")
    hwc, expected = torch.from_numpy(scene()), detector.predict(scene(), 0.5)
    chw = hwc.permute(2, 0, 1).contiguous()
    for tensor in (hwc, chw, chw / 255, (chw / 255).double().requires_grad_()):
        assert_same(detector.predict(tensor, 0.5), expected, 1e-4)
    assert_same(detector.predict_batch(torch.stack([chw, chw]) / 255, 0.5)[1], expected, 1e-4)
    with pytest.raises(FrcnnError, match="unnormalised"):
        detector.predict(chw / 128 - 1)
    with pytest.raises(FrcnnError, match="use predict"):
        detector.stream(chw)


def test_every_nth_frame_of_a_video(detector, tmp_path):
    frames = list(frcnn.read_video(clip := write_clip(tmp_path / "clip.mp4", 7)))
    np.testing.assert_array_equal(list(frcnn.read_video(clip, every=3)), frames[::3])
    lines = records(
        run("predict", STORED_ONNX, clip, "--every", 3, "--draw", tmp_path / "out").stdout
    )
    assert [line["frame"] for line in lines] == [0, 3, 6]
    found = detector.stream(frcnn.read_video(clip, every=3))
    assert [len(line["detections"]) for line in lines] == list(map(len, found))


def test_a_wrong_call_names_the_one_that_works(detector, tmp_path):
    clip = write_clip(tmp_path / "clip.mp4", 2)
    for call, given, cure in (
        (detector.stream, str(clip), "read_video"),
        (detector.predict, clip, "read_video"),
        (detector.stream, "rtsp://127.0.0.1/live", "read_video"),
        (detector.stream, tmp_path, "glob"),
        (detector.stream, "photo.jpg", r"predict\(\)"),
        (detector.predict, [scene()], "predict_batch"),
    ):
        with pytest.raises(FrcnnError, match=cure):
            call(given)


def test_to_supervision(detector):
    pytest.importorskip("supervision")
    found = detector.predict(scene())
    theirs = found.to_supervision()
    np.testing.assert_array_equal(theirs.xyxy, found.boxes)
    assert [found.class_names[i] for i in theirs.class_id] == list(theirs["class_name"])
    assert len(found[:0].to_supervision()) == 0


def test_a_thousand_small_boxes_leave_the_picture_visible():
    corners = 60 * np.float32(list(np.ndindex(40, 25)))
    boxes, ones = np.hstack([corners, corners + 40]), np.ones(1000)
    found = Detections(boxes, ones, ones.astype(int), (1500, 2400), ("cell",))
    black = Image.new("RGB", (2400, 1500))
    assert 0.03 < np.array(found.draw(black)).any(2).mean() < 0.15
    assert not np.array(black).any()
