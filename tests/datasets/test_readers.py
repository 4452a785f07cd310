import cProfile
import json
import shutil

import numpy as np
import pytest
from PIL import ExifTags, Image

from frcnn import FrcnnError
from frcnn.datasets import load_dataset
from frcnn.datasets.labels import Reading
from frcnn.datasets.scenes import CLASS_NAMES
from tests.helpers import STORED_ONNX, mutations, run, scene, voc_xml, write_voc
from tests.media.test_images import STORED_AS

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


def stating(width, height):
    return f"<size><width>{width}</width><height>{height}</height></size>"


def turned_photo(root, orientation, frame):
    """A white patch that is at (10, 20, 30, 50) when the photo is upright, labelled in `frame`."""
    upright, exif = BLANK.copy(), Image.Exif()
    upright.paste("white", (10, 20, 30, 50))
    exif[ExifTags.Base.Orientation] = orientation
    stored = upright.transpose(STORED_AS[orientation])
    seen = stored if frame == "stored" else upright
    write_voc(root, str(orientation), stored, [("x", seen.getbbox())], stating(*seen.size))
    stored.save(root / f"JPEGImages/{orientation}.png", exif=exif)


@pytest.mark.parametrize("frame", ["upright", "stored"])
def test_photos_that_are_upside_down_follow_those_on_their_side(tmp_path, frame):
    turned_photo(tmp_path, 3, frame)
    with pytest.raises(FrcnnError, match=r"ambiguous.*3\.xml.*--labels-are"):
        load_dataset(tmp_path)
    told = load_dataset(tmp_path, None, Reading(labels_are=frame))
    for orientation in STORED_AS:
        turned_photo(tmp_path, orientation, frame)
    for sample in (*told.samples, *load_dataset(tmp_path).samples):
        assert (sample.size, sample.boxes.tolist()) == ((80, 100), [[10, 20, 30, 50]])


def test_labels_for_another_size_are_refused_or_rescaled(voc):
    write_voc(voc, "c", BLANK, [("dog", (20, 40, 60, 80))], stating(200, 320))
    with pytest.raises(FrcnnError, match=r"c\.xml states 320x200.*80x100.*--rescale-labels"):
        load_dataset(voc)
    assert summary(load_dataset(voc, None, Reading(rescale_labels=True)))[2][3] == [
        [10, 10, 30, 20]
    ]


@pytest.fixture
def cameras(tmp_path):
    """Two folders whose files share their names, in VOC and in COCO."""
    names = [f"{camera}/{i}.png" for camera in ("cam1", "cam2") for i in range(2)]
    for name in names:
        for folder in ("images", "Annotations"):
            (tmp_path / folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(scene(names.index(name), (80, 100))).save(tmp_path / "images" / name)
        (tmp_path / "Annotations" / name).with_suffix(".xml").write_text(voc_xml(OBJECTS))
    images = [{"id": i, "file_name": name} for i, name in enumerate(names)]
    categories = [{"id": i, "name": name} for i, name in enumerate(CLASS_NAMES, 1)]
    (tmp_path / "all.json").write_text(json.dumps({"images": images, "categories": categories}))
    return tmp_path


def test_a_missing_image_is_never_replaced_by_its_namesake(cameras):
    for path in (cameras, cameras / "all.json"):
        assert len({sample.path for sample in load_dataset(path).samples}) == 4
    with pytest.raises(FrcnnError, match=r"cam2/0\.png|cam1/0\.png"):
        load_dataset(cameras / "all.json", None, Reading(images=cameras / "images/cam1"))
    for remove in (
        lambda: (cameras / "images/cam2/1.png").unlink(),
        lambda: shutil.rmtree(cameras / "images/cam2"),
    ):
        remove()
        for path in (cameras, cameras / "all.json"):
            with pytest.raises(FrcnnError, match=r"cam2/[01]\."):
                load_dataset(path)


def test_a_split_list_means_the_folder_that_it_names(cameras):
    (lists := cameras / "ImageSets/Main").mkdir(parents=True)
    for split, text in {
        "a": "cam1/0.png",
        "b": "C:\\set\\images\\cam1\\0.png",
        "bare": "0",
        "gone": "cam3/0.png",
    }.items():
        (lists / f"{split}.txt").write_text(text)
    for split in "ab":
        assert load_dataset(cameras, split).samples[0].path == cameras / "images/cam1/0.png"
    for split, message in {"bare": "could be", "gone": "no XML file"}.items():
        with pytest.raises(FrcnnError, match=message):
            load_dataset(cameras, split)


def test_results_get_only_the_ids_of_their_own_images_and_classes(cameras):
    def predict(*folders, code=1):
        inputs = [cameras / "images" / folder for folder in folders]
        return run(
            "predict", STORED_ONNX, *inputs, "--format", "coco", "--dataset", path, code=code
        )

    path = cameras / "all.json"
    assert {item["image_id"] for item in json.loads(predict("cam2", code=0).stdout)} == {2, 3}
    content = json.loads(path.read_text())
    content["images"] = [{"id": i, "file_name": f"{i}.png"} for i in range(2)]
    path.write_text(json.dumps(content))
    assert "would share one id" in predict("cam1", "cam2").stderr
    content["categories"][0]["name"] = "washers"
    path.write_text(json.dumps(content))
    assert "no class named washers" in predict("cam1").stderr


@pytest.mark.parametrize(
    ("labels", "images"),
    [
        ("annotations/instances_default.json", "images/default"),
        ("labels.json", "data"),
        ("valid/_annotations.coco.json", "valid"),
    ],
    ids=["CVAT", "FiftyOne", "Roboflow"],
)
def test_exports_of_labelling_tools_are_read_as_they_are(tmp_path, coco, labels, images):
    root = tmp_path / "export"
    shutil.copytree(tmp_path / "images", root / images)
    (root / labels).parent.mkdir(exist_ok=True)
    coco["annotations"][0]["attributes"] = {"rotation": 90}
    (root / labels).write_text(json.dumps(coco))
    if images == "valid":
        with pytest.raises(FrcnnError, match=r"needs a --split\. It has: valid"):
            load_dataset(root)
    dataset = load_dataset(root, "valid" if images == "valid" else None)
    assert dataset.samples[0].boxes[0].tolist() == pytest.approx([-3.5, 6.5, 34.5, 35.5])


def test_pairing_files_takes_work_in_proportion_to_their_number(tmp_path):
    def calls(folders):
        for i in range(folders):
            (folder := tmp_path / str(folders) / str(i)).mkdir(parents=True)
            BLANK.save(folder / "0.png")
            (folder / "0.xml").write_text(voc_xml(OBJECTS))
        with cProfile.Profile() as profile:
            load_dataset(tmp_path / str(folders))
        return sum(entry.callcount for entry in profile.getstats())

    calls(1)  # The first also imports things.
    assert calls(300) < 12 * calls(30)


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
