import shutil

import numpy as np
import pytest
from PIL import Image

from frcnn.datasets import Reading, load_dataset
from tests.helpers import STORED_ONNX, run, scene, write_clip

STYLES = pytest.mark.parametrize(("style", "tolerance"), [("yolo", 0.01), ("voc", 0.501)])


def label(images, style, folder, *words, **options):
    return run("predict", STORED_ONNX, images, "--format", style, "-o", folder, *words, **options)


@STYLES
def test_we_read_back_what_we_write(tmp_path, detector, photos, style, tolerance):
    images = tmp_path / "images"
    for camera, name in (("one", "belt-0.png"), ("two", "belt-1.png")):
        (images / camera).mkdir(parents=True)
        shutil.copy(photos / name, images / camera / "a.png")
    (exif := Image.Exif())[274] = 3
    Image.fromarray(scene()).save(images / "turned.jpg", exif=exif)
    Image.new("RGB", (64, 48), "grey").save(images / "nothing.png")
    label(images, style, tmp_path / "out")
    data = load_dataset(tmp_path / "out", reading=Reading(images=images))
    assert len(data) == 4
    for sample in data.samples:
        found = detector.predict(sample.path, 0.5)
        assert [data.class_names[i - 1] for i in sample.labels] == list(found.names)
        np.testing.assert_allclose(sample.boxes, found.boxes, rtol=0, atol=tolerance)


@pytest.mark.parametrize("style", ["yolo", "voc"])
def test_supervision_reads_what_we_write(tmp_path, detector, photos, style):
    datasets = pytest.importorskip("supervision").DetectionDataset
    label(photos, style, tmp_path)
    if style == "yolo":
        data = datasets.from_yolo(str(photos), str(tmp_path), str(tmp_path / "data.yaml"))
    else:
        data = datasets.from_pascal_voc(str(photos), str(tmp_path))
    assert len(data) == 6
    for path, theirs in data.annotations.items():
        found = detector.predict(path, 0.5)
        assert [data.classes[i] for i in theirs.class_id] == list(found.names)
        # It takes VOC's pixels as numbered from 1, and labelling tools number them from 0.
        boxes = theirs.xyxy + np.array([1, 1, 0, 0]) * (style == "voc")
        np.testing.assert_allclose(boxes, found.boxes, rtol=0, atol=0.501)


@pytest.mark.parametrize("corrected", ["0 0.5 0.5 0.1 0.1\n", ""])
def test_corrected_labels_are_not_replaced(tmp_path, photos, corrected):
    label(photos, "yolo", tmp_path)
    label(photos, "yolo", tmp_path, "--conf", 0.9)
    (file := tmp_path / "belt-3.txt").write_text(corrected)
    assert "belt-3.txt" in label(photos, "yolo", tmp_path, code=1).output
    label(photos, "yolo", tmp_path, "--conf", 0.9, "--resume")
    assert file.read_text() == corrected
    label(photos, "yolo", tmp_path, "--force")
    assert file.read_text() != corrected


def test_inputs_that_no_label_file_can_describe_are_refused(tmp_path):
    clip = write_clip(tmp_path / "clip.mp4", 2)
    assert "is a video" in label(clip, "voc", tmp_path / "out", code=1).output
    (twins := tmp_path / "twins").mkdir()
    for name in ("a.png", "a.jpg"):
        Image.fromarray(scene()).save(twins / name)
    assert "a.txt" in label(twins, "yolo", tmp_path / "out", code=1).output
    assert not list(tmp_path.glob("out/*.txt"))
