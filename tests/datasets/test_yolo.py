import json
import shutil

import numpy as np
import pytest
from PIL import Image

from frcnn import FrcnnError
from frcnn.datasets import load_dataset
from tests.helpers import STORED_ONNX, run

LINES = "0 0.25 0.5 0.5 0.5\n1 0.75 0.25 0.1 0.2\n"
BOXES = [[0, 25, 100, 75], [140, 15, 160, 35]]


def write(root, files):
    for name, text in files.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if text is None:
            Image.new("RGB", (200, 100)).save(path)
        else:
            path.write_bytes(text.encode())


def assert_read(data, names=("cat", "no")):
    assert data.class_names == names
    np.testing.assert_allclose(data.samples[0].boxes, BOXES, atol=1e-3)
    assert data.samples[0].labels.tolist() == [1, 2]


@pytest.mark.parametrize(
    "text",
    [
        LINES,
        "\ufeff" + LINES.replace("\n", "\r\n"),
        "\n" + LINES.replace("\n", " \n\n").replace(" ", "\t").strip(),
        "0.0 2.5e-1 .5 .5 .5 0.93\n1 0.75 0.25 0.1 0.2 0.4",
        "0 0 0.5 0.25 0.25 0.5 0.5 0.25 0.75\n1 0.7 0.15 0.8 0.15 0.8 0.35",
    ],
    ids=["clean", "windows", "blanks", "scores", "polygons"],
)
def test_label_files_as_people_save_them(tmp_path, text):
    files = {"a.jpg": None, "a.txt": text, "b.jpg": None, "b.txt": "", "c.jpg": None}
    write(tmp_path, files | {"classes.txt": "\ufeffcat\r\nno\r\n\r\n"})
    assert_read(data := load_dataset(tmp_path))
    assert [len(sample.boxes) for sample in data.samples] == [2, 0, 0]


@pytest.mark.parametrize(
    ("settings", "images", "labels"),
    [
        ("path: .\nval: images/val\nnames:\n  1: no\n  0: cat", "images/val", "labels/val"),
        ("path: /content/x\nval: images/val\nnames: [cat, no]", "images/val", "labels/val"),
        ("val: ../valid/images\nnc: 2\nnames: ['cat', 'no']", "valid/images", "valid/labels"),
        (
            "\ufeffval: C:\\x\\val\\images\r\nnames:\r\n- cat\r\n- no\r\n",
            "val/images",
            "val/labels",
        ),
        ("val: val.txt\ntest:\nnames: [cat, no]", "images/all", "labels/all"),
        ("names: [cat, no]", "images", "labels"),
    ],
    ids=["ultralytics", "moved", "roboflow", "windows", "list", "no splits"],
)
def test_layouts_of_a_data_yaml(tmp_path, settings, images, labels):
    files = {"data.yaml": settings, f"{images}/a.jpg": None, f"{labels}/a.txt": LINES}
    write(tmp_path, files | {"val.txt": f"./{images}/a.jpg\n"})
    assert_read(load_dataset(tmp_path))
    assert_read(load_dataset(tmp_path / "data.yaml"))


def test_splits_of_a_plain_folder(tmp_path):
    for split, text in (("train", "0 0.5 0.5 1 1"), ("val", LINES)):
        write(tmp_path, {f"images/{split}/a.jpg": None, f"labels/{split}/a.txt": text})
    assert_read(load_dataset(tmp_path, "val"), ("1", "2"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("0 50 50 20 20", "not in shares"),
        ("2 0.5 0.5 0.1 0.1", "class 2"),
        ("0 0.5 0.5 0.1", "4 numbers"),
        ("cat 0.5 0.5 0.1 0.1", "cat"),
        ("0 nan 0.5 0.1 0.1", "nan"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, message):
    write(tmp_path, {"a.jpg": None, "a.txt": f"\n{line}", "classes.txt": "cat\ndog"})
    with pytest.raises(FrcnnError, match=rf"Line 2 of .*a\.txt.*{message}"):
        load_dataset(tmp_path)


@pytest.mark.parametrize(
    ("name", "text", "kind"),
    [
        ("labels.csv", "a,b", "a table"),
        ("export.zip", "PK", "an archive"),
        ("a.xml", "<annotation/>", "one XML file"),
        ("a.json", '{"shapes": []}', "LabelMe"),
        ("r.json", '[{"bbox": [1, 2, 3, 4]}]', "COCO results"),
        ("config.yaml", "lr: 0.1", "has no names"),
    ],
)
def test_a_file_of_another_kind_is_named_for_what_it_is(tmp_path, name, text, kind):
    write(tmp_path, {name: text})
    with pytest.raises(FrcnnError, match=kind):
        load_dataset(tmp_path / name)


def test_the_same_labels_give_the_same_ap_in_each_format(tmp_path, belt_voc):
    data, images, annotations = load_dataset(belt_voc), [], []
    shutil.copytree(belt_voc / "JPEGImages", tmp_path / "images")
    for number, sample in enumerate(data.samples):
        images.append({"id": number, "file_name": sample.path.name})
        lines, size = [], np.array(sample.size[::-1])
        for box, label in zip(sample.boxes.astype(float), sample.labels.tolist(), strict=True):
            corner, extent = box[:2], box[2:] - box[:2]
            shares = *(corner + extent / 2) / size, *extent / size
            lines.append(" ".join([str(label - 1), *(f"{x:.6f}" for x in shares)]))
            annotations.append(
                {"image_id": number, "category_id": label, "bbox": [*corner, *extent]}
            )
        write(tmp_path, {f"labels/{sample.path.stem}.txt": "\n".join(lines)})
    categories = [{"id": i, "name": name} for i, name in enumerate(data.class_names, 1)]
    coco = {"images": images, "annotations": annotations, "categories": categories}
    write(tmp_path, {"coco.json": json.dumps(coco), "data.yaml": f"names: {[*data.class_names]}"})
    voc, *others = (
        json.loads(run("eval", STORED_ONNX, path, "--json").stdout)["per_class"]
        for path in (belt_voc, tmp_path / "coco.json", tmp_path / "data.yaml")
    )
    assert min(voc.values()) > 30
    assert others == [pytest.approx(voc, abs=0.01)] * 2
