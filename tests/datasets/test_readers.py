import json

import numpy as np
import pytest
from PIL import ExifTags, Image

from frcnn import FrcnnError
from frcnn.datasets import load_dataset
from tests.helpers import mutations, voc_xml, write_voc

BLANK = Image.new("RGB", (100, 80))
OBJECTS = [("dog", (1, 2, 30, 40)), ("Cat", (5.5, 6, 20, 25.25))]


def summary(dataset):
    return [
        (s.path.stem, s.size, [dataset.class_names[i - 1] for i in s.labels], s.boxes.tolist())
        for s in dataset.samples
    ]


EXPECTED = [
    ("a", (80, 100), ["dog", "Cat"], [[1, 2, 30, 40], [5.5, 6, 20, 25.25]]),
    ("b", (80, 100), [], []),
]


@pytest.fixture
def voc(tmp_path):
    write_voc(tmp_path, "a", BLANK, OBJECTS)
    write_voc(tmp_path, "b", BLANK, [])
    return tmp_path


@pytest.fixture
def coco(tmp_path):
    (tmp_path / "images").mkdir()
    for name in "ab":
        BLANK.save(tmp_path / f"images/{name}.png")
    return {
        "images": [{"id": 7, "file_name": "a.png"}, {"id": "b", "file_name": "C:\\data\\b.png"}],
        "categories": [
            {"id": 0, "name": "dog"},
            {"id": 1, "name": "dog"},
            {"id": 18, "name": "Cat"},
        ],
        "annotations": [
            {"image_id": 7, "category_id": 1, "bbox": [1, 2, 29, 38]},
            {"image_id": "7", "category_id": 18, "bbox": [5.5, 6, 14.5, 19.25], "iscrowd": 1},
        ],
    }


def test_voc_with_no_image_sets(voc):
    dataset = load_dataset(voc)
    assert (summary(dataset), dataset.class_names) == (EXPECTED, ("Cat", "dog"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_voc_as_other_editors_save_it(voc, encoding):
    text = voc_xml(OBJECTS).replace("<name>", "<name>\n ").replace("\n", "\r\n\r\n")
    (voc / "Annotations/a.xml").unlink()
    (voc / "Annotations/A.XML").write_bytes(text.encode(encoding))
    (voc / "JPEGImages/a.png").rename(voc / "JPEGImages/a.PNG")
    (voc / "ImageSets/Main").mkdir(parents=True)
    (voc / "ImageSets/Main/Val.txt").write_bytes(b"\xef\xbb\xbfa \r\n\r\nb.png\r\n")
    assert summary(load_dataset(voc, "val")) == EXPECTED
    with pytest.raises(FrcnnError, match=r"no split named 'test'\. It has: val"):
        load_dataset(voc, "test")


def test_an_image_beside_its_xml_is_paired_whatever_the_xml_claims(tmp_path):
    claims = "<filename>other.jpg</filename><size><width>0</width><height>0</height></size>"
    part = "<part><name>head</name><bndbox><xmin>1</xmin></bndbox></part><difficult>1</difficult>"
    (tmp_path / "a_jpg.rf.01.xml").write_text(voc_xml([("dog", (30, 40, 1, 2), part)], claims))
    BLANK.save(tmp_path / "a_jpg.rf.01.jpg")
    BLANK.resize((5, 5)).save(tmp_path / "other.jpg")
    dataset = load_dataset(tmp_path)
    assert summary(dataset) == [("a_jpg.rf.01", (80, 100), ["dog"], [[1, 2, 30, 40]])]
    assert dataset.samples[0].ignored.tolist() == [True]


def test_boxes_with_no_area_are_dropped_and_their_files_named(voc, caplog):
    write_voc(
        voc,
        "c",
        BLANK,
        [("dog", (5, 5, 5, 9)), ("dog", (200, 0, 300, 9)), ("DOG", (90, 0, 120, 9))],
    )
    with caplog.at_level("INFO", "frcnn"):
        dataset = load_dataset(voc)
    assert (dataset.dropped, summary(dataset)[2][3]) == (2, [[90, 0, 120, 9]])
    assert len(dataset.class_names) == 2
    assert "c.xml" in caplog.text


def test_labels_that_may_predate_an_exif_rotation_are_not_guessed(voc):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    BLANK.save(voc / "JPEGImages/a.png", exif=exif)
    assert load_dataset(voc).samples[0].size == (100, 80)
    (voc / "Annotations/a.xml").write_text(
        voc_xml(OBJECTS, "<size><width>100</width><height>80</height></size>")
    )
    with pytest.raises(FrcnnError, match="EXIF"):
        load_dataset(voc)


@pytest.mark.parametrize(
    "text", ["", "<annotation><object>", voc_xml([("dog", ("1,5", 2, 3, 4))]), "<a/>"]
)
def test_a_broken_xml_file_is_named(voc, text):
    (voc / "Annotations/b.xml").write_text(text)
    with pytest.raises(FrcnnError, match=r"b\.xml"):
        load_dataset(voc)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_coco_with_gaps_a_parent_category_and_a_crowd(tmp_path, coco, encoding):
    (tmp_path / "labels.json").write_bytes(
        json.dumps(coco, indent=1).replace("\n", "\r\n").encode(encoding)
    )
    for path in (tmp_path / "labels.json", tmp_path):
        dataset = load_dataset(path)
        assert (summary(dataset), dataset.class_names) == (EXPECTED, ("dog", "Cat"))
        assert dataset.samples[0].ignored.tolist() == [False, True]


def test_a_category_0_with_boxes_is_a_class(tmp_path, coco):
    coco["categories"][0]["name"], coco["annotations"][0]["category_id"] = "fox", 0
    (path := tmp_path / "labels.json").write_text(json.dumps(coco))
    assert summary(load_dataset(path))[0][2] == ["fox", "Cat"]


def test_classes_are_matched_by_name(voc):
    assert load_dataset(voc).for_classes(["bird", "dog", "cat"]).samples[0].labels.tolist() == [
        2,
        3,
    ]
    with pytest.raises(
        FrcnnError, match=r"no class named Cat\. The dataset has: Cat, dog\. The model has: dog"
    ):
        load_dataset(voc).for_classes(["dog"])


def test_fuzzed_files_load_or_give_our_error(tmp_path, coco, voc):
    rng, refused = np.random.default_rng(0), 0
    xml = voc_xml(OBJECTS, "<filename>a.png</filename><size><width>1</width></size>").encode()
    for changed in mutations(coco, rng, 600):
        (tmp_path / "labels.json").write_text(json.dumps(changed))
        start = rng.integers(len(xml))
        junk = [b"", b"nan", b"-", b"9" * 50, b"\xff", b"<x/>"][rng.integers(6)]
        (voc / "Annotations/a.xml").write_bytes(xml[:start] + junk + xml[start + rng.integers(3) :])
        for path in (tmp_path / "labels.json", voc):
            try:
                assert all(np.isfinite(sample.boxes).all() for sample in load_dataset(path).samples)
            except FrcnnError:
                refused += 1
    assert 600 < refused < 1200


def test_real_datasets(material):
    bccd, voc = (load_dataset(material / "data" / name) for name in ("bccd", "voc"))
    assert (len(bccd), bccd.dropped, bccd.class_names) == (364, 2, ("Platelets", "RBC", "WBC"))
    assert len(voc) == 20
    assert any(sample.ignored.any() for sample in voc.samples)
