"""Labelled images, from Pascal VOC folders and COCO files."""

from pathlib import Path

from frcnn.core.errors import FrcnnError
from frcnn.core.files import StrPath
from frcnn.datasets.coco import read_coco
from frcnn.datasets.dataset import Dataset, Sample
from frcnn.datasets.voc import read_voc, split_names

__all__ = ["Dataset", "Sample", "load_dataset", "split_names"]


def load_dataset(path: StrPath, split: str | None = None, images: StrPath | None = None) -> Dataset:
    """Read a VOC folder or a COCO JSON file.

    `split` names a list in ImageSets/Main, or a subfolder. `images` is where the images are, if
    they are not in the usual places.
    """
    path, folder = Path(path), Path(images) if images else None
    for given in filter(None, (path, folder)):
        if not given.exists():
            raise FrcnnError(f"{given} does not exist.")
    if split and (path / split).is_dir() and split not in split_names(path, folders=False):
        path, split = path / split, None
    if path.is_dir():
        listed = sorted(path.iterdir())
        files = [file for file in listed if file.suffix.lower() == ".json" and file.name[0] != "."]
        voc = any(x.suffix.lower() == ".xml" or x.name.lower() == "annotations" for x in listed)
        if voc or len(files) != 1:
            return read_voc(path, split, folder)
        path = files[0]
    if split:
        raise FrcnnError(f"A COCO file has no splits: name the file that holds '{split}'.")
    return read_coco(path, folder)
