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

_SPLIT_FOLDERS = ("train", "val", "valid", "test")


def load_dataset(
    path: StrPath, split: str | None = None, reading: Reading | None = None
) -> Dataset:
    """Read a VOC folder, a COCO JSON file, or a folder that a labelling tool exported.

    `split` names a list in ImageSets/Main, a subfolder, or one of a folder's COCO files.
    """
    path, reading = Path(path), reading or Reading()
    for given in filter(None, (path, reading.images)):
        if not os.path.exists(given):
            raise FrcnnError(f"{shown(given)} does not exist.")
    if not path.is_dir():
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
    if split in files or (len(files) == 1 and not split):
        return read_coco(files[split or min(files)], reading)
    if known := split_names(path):
        wanted = f"has no split named '{split}'" if split else "needs a --split"
        raise FrcnnError(f"{path} {wanted}. It has: {', '.join(known)}.")
    raise FrcnnError(f"{path} has no labels: expected Pascal VOC's XML files or a COCO JSON file.")


def split_names(root: Path) -> list[str]:
    folders = [name for name in _SPLIT_FOLDERS if (root / name).is_dir()]
    files = [] if has_xml_files(root) else _coco_files(root)
    return list(dict.fromkeys([*split_lists(root), *files, *folders]))


def _coco_files(root: Path) -> dict[str, Path]:
    """By split. Of COCO's own and CVAT's, only the `instances_` files hold boxes."""
    folders = filter(None, (root, child_folder(root, "annotations")))
    files = [x for folder in folders for x in sorted(folder.glob("[!.]*.[jJ][sS][oO][nN]"))]
    instances = [file for file in files if file.name.startswith("instances_")]
    return {file.stem.removeprefix("instances_"): file for file in instances or files}
