"""Works out what kind of dataset a path holds, and which splits it has."""

import os
from pathlib import Path

from frcnn.core.errors import FrcnnError
from frcnn.core.files import StrPath
from frcnn.core.urls import shown
from frcnn.datasets.coco import read_coco
from frcnn.datasets.dataset import Dataset
from frcnn.datasets.labels import Reading
from frcnn.datasets.voc import child_folder, has_xml_files, read_voc, split_lists
from frcnn.datasets.yolo import find_yaml, has_yolo_files, read_yolo, yaml_splits
from frcnn.media.inputs import IMAGE_SUFFIXES
from frcnn.media.origins import VIDEO_SUFFIXES

_SPLIT_FOLDERS = ("train", "val", "valid", "test")
_OTHER_KINDS = {
    ".xml": "one XML file: give the folder of a Pascal VOC export",
    ".txt": "one text file: give the YOLO folder, or its data.yaml",
    **dict.fromkeys([".zip", ".tar", ".gz", ".tgz", ".7z", ".rar"], "an archive: unpack it first"),
    **dict.fromkeys([".csv", ".tsv", ".xlsx"], "a table: export the labels as COCO, YOLO or VOC"),
    **dict.fromkeys([".tfrecord", ".record"], "a TFRecord: export the labels as COCO, YOLO or VOC"),
    **dict.fromkeys([".jsonl", ".ndjson"], "JSON lines, and not a dataset"),
    **dict.fromkeys(
        [".onnx", ".engine", ".pt", ".pth", ".safetensors"], "a model: that comes first"
    ),
    **dict.fromkeys(IMAGE_SUFFIXES | VIDEO_SUFFIXES, "a picture or a video, and not its labels"),
}


def load_dataset(
    path: StrPath, split: str | None = None, reading: Reading | None = None
) -> Dataset:
    """Read a VOC or YOLO folder, a COCO JSON file, a `data.yaml`, or a folder that a labelling tool
    exported.

    `split` names a list in ImageSets/Main, a subfolder, or one of a folder's COCO files.
    """
    path, reading = Path(path), reading or Reading()
    for given in filter(None, (path, reading.images)):
        if not os.path.exists(given):
            raise FrcnnError(f"{shown(given)} does not exist.")
    if find_yaml(path) and not (path.is_dir() and has_xml_files(path)):
        return read_yolo(path, split, reading)
    if not path.is_dir():
        _refuse_other_kinds(path)
        if split:
            raise FrcnnError(f"A COCO file has no splits: name the file that holds '{split}'.")
        return read_coco(path, reading)
    files = _coco_files(path)
    if (
        split
        and split.lower() not in split_lists(path)
        and split not in files
        and (path / split).is_dir()
    ):
        return load_dataset(path / split, None, reading)
    if has_xml_files(path):
        return read_voc(path, split, reading)
    if has_yolo_files(path) and not any(map(_looks_like_coco, files.values())):
        return read_yolo(path, split, reading)
    if split in files or (len(files) == 1 and not split):
        return read_coco(files[split or min(files)], reading)
    if known := split_names(path):
        wanted = f"has no split named '{split}'" if split else "needs a --split"
        raise FrcnnError(f"{path} {wanted}. It has: {', '.join(known)}.")
    raise FrcnnError(
        f"{path} has no labels: expected VOC's XML files, YOLO's text files or a COCO JSON file."
    )


def split_names(root: Path) -> list[str]:
    if (file := find_yaml(root)) and (listed := yaml_splits(file)):
        return listed
    if not root.is_dir():
        return []
    folders = [x for x in _SPLIT_FOLDERS if (root / x).is_dir() or (root / "labels" / x).is_dir()]
    files = [] if has_xml_files(root) else _coco_files(root)
    return list(dict.fromkeys([*split_lists(root), *files, *folders]))


def _coco_files(root: Path) -> dict[str, Path]:
    """By split. Of COCO's own and CVAT's, only the `instances_` files hold boxes."""
    folders = filter(None, (root, child_folder(root, "annotations")))
    files = [x for folder in folders for x in sorted(folder.glob("[!.]*.[jJ][sS][oO][nN]"))]
    instances = [file for file in files if file.name.startswith("instances_")]
    return {file.stem.removeprefix("instances_"): file for file in instances or files}


def _refuse_other_kinds(path: Path) -> None:
    if kind := _OTHER_KINDS.get(path.suffix.lower()):
        raise FrcnnError(f"{path} is {kind}.")


def _looks_like_coco(file: Path) -> bool:
    """Label Studio puts a notes.json beside its YOLO labels."""
    return b'"images"' in file.read_bytes()
