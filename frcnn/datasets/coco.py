"""Reads COCO JSON files, as labelling tools write them."""

import filecmp
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from frcnn.core.errors import FrcnnError, first_line
from frcnn.core.files import read_bytes
from frcnn.core.urls import shown
from frcnn.datasets.dataset import Dataset, match_classes
from frcnn.datasets.labels import Entry, Labelled, Reading, assemble, number
from frcnn.datasets.paths import PathIndex, parts_of
from frcnn.media.origins import Origin

_OTHER_JSON = {
    "shapes": "a LabelMe file",
    "bbox": "a list of COCO results",
    "data": "Label Studio's own export",
    "image": "a Create ML file",
    "_via_img_metadata": "a VGG Image Annotator project",
    "detections": "a result of frcnn predict",
}
"""Other tools' files, by a key that gives them away."""
Table = dict[Any, dict[str, Any]]


def read_coco(path: Path, reading: Reading) -> Dataset:
    images, names, annotations = _parse(path)
    objects: dict[Any, list[Labelled]] = {key: [] for key in images}
    for item in annotations:
        where = f"Annotation {item.get('id', '?')!s:.20} of {path}"
        for field, table in (("image_id", images), ("category_id", names)):
            if _key(item.get(field)) not in table:
                raise FrcnnError(
                    f"{where} has {field} {item.get(field)!r:.40}, which is not listed."
                )
        if not isinstance(item.get("bbox"), list) or len(item["bbox"]) != 4:
            raise FrcnnError(f"{where} needs a bbox of four numbers: x, y, width and height.")
        x, y, width, height = (number(value, where) for value in item["bbox"])
        crowd = item.get("iscrowd") in (1, "1")
        name, corners = names[_key(item["category_id"])], (x, y, x + width, y + height)
        attributes = item.get("attributes")  # CVAT's.
        rotation = attributes.get("rotation") if isinstance(attributes, dict) else None
        shapes = item.get("segmentation"), item.get("keypoints")
        labelled = Labelled(name, corners, crowd, item.get("area"), rotation, *shapes)
        objects[_key(item["image_id"])].append(labelled)
    finder = _Finder(path, reading.images, images)
    entries = [
        Entry(
            finder.require(image),
            f"{path} ({image['file_name']})",
            (image.get("height"), image.get("width")),
            objects[key],
        )
        for key, image in images.items()
    ]
    return assemble(entries, reading, [path], list(names.values()))


def result_ids(
    path: Path, sources: Sequence[Origin], class_names: Sequence[str]
) -> tuple[dict[str, Any], dict[int, Any]]:
    """The file's own id for each of `sources`, by name, and for each label of a model that it
    has."""
    images, names, annotations = _parse(path)
    by_path = PathIndex((parts_of(image["file_name"]), image) for image in images.values())
    finder = _Finder(path, None, images)
    owners: dict[Any, Origin] = {}
    for source in sources:
        file = Path(source.address).absolute()
        matches = (
            [] if source.is_video else by_path.find(parts_of(file)) or by_path.find((file.name,))
        )
        if len(matches) != 1:
            raise FrcnnError(f"{source} is not among the images of {path}, so it has no id.")
        (image,) = matches
        if not finder.could_be(image, file):
            raise FrcnnError(f"{source} is not in the folder that {path} gives for that name.")
        listed_file = finder.find(image)
        if listed_file and file.is_file() and not filecmp.cmp(listed_file, file, shallow=False):
            raise FrcnnError(
                f"{source} has no id in {path}, whose image of that name is {listed_file}."
            )
        if (other := owners.setdefault(image["id"], source)) != source:
            raise FrcnnError(
                f"{other} and {source} would share one id in {path}: give only its own images."
            )
    used = {_key(item.get("category_id")) for item in annotations}
    table = match_classes(list(names.values()), class_names, ())[1:]
    # Names left over on both sides are more likely spelt differently than different classes.
    is_misspelt = len(set(table[table > 0].tolist())) < len(class_names)
    required = [i for i, key in enumerate(names, 1) if key in used or is_misspelt]
    labels = match_classes(list(names.values()), class_names, required)[1:].tolist()
    if not any(labels):
        raise FrcnnError(f"{path} lists no categories, so the model's classes have no ids.")
    image_ids = {source.name: key for key, source in owners.items()}
    return image_ids, {label: key for label, key in zip(labels, names, strict=True) if label}


def read_ids(path: Path, classes: int) -> tuple[dict[Any, str], dict[Any, str]]:
    """The images' file names and the class names, by their ids.

    An unused category 0 counts if a model of that many `classes` must have been given it.
    """
    images, names, _ = _parse(path)
    if len(names) == classes - 1 and 0 not in names:
        names = _parse(path, keeps_unused_zero=True)[1]
    return {key: image["file_name"] for key, image in images.items()}, names


def _parse(
    path: Path, *, keeps_unused_zero: bool = False
) -> tuple[Table, dict[Any, str], list[dict[str, Any]]]:
    """The images and the class names by their ids, and the annotations."""
    try:
        content = json.loads(read_bytes(path))
    except (ValueError, RecursionError) as error:
        raise FrcnnError(f"{path} is not valid JSON: {first_line(error)}.") from error
    first = content[0] if isinstance(content, list) and content else content
    for key, kind in _OTHER_JSON.items():
        if isinstance(first, dict) and key in first and "images" not in first:
            raise FrcnnError(f"{path} is {kind}, and not a dataset in COCO, YOLO or VOC.")
    parts = {"annotations": [], **content} if isinstance(content, dict) else {}
    for name in ("images", "categories", "annotations"):
        items = parts.get(name)
        if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
            raise FrcnnError(f"{path} is not a COCO dataset: it needs a list named '{name}'.")
    images = _by_id(path, parts["images"], "file_name")
    categories = _by_id(path, parts["categories"], "name")
    if not images:
        raise FrcnnError(f"{path} lists no images.")
    used = {_key(item.get("category_id")) for item in parts["annotations"]}
    used |= {0} if keeps_unused_zero else set()
    # An unused category 0 is a parent or the background.
    names = {key: item["name"].strip() for key, item in categories.items() if key or key in used}
    return images, names, parts["annotations"]


def _by_id(path: Path, items: list[dict[str, Any]], text_field: str) -> Table:
    table: Table = {}
    for item in items:
        key = _key(item.get("id"))
        if key is None or not isinstance(item.get(text_field), str):
            raise FrcnnError(f"{path} has an entry with no id or no {text_field}: {item!r:.80}.")
        if table.setdefault(key, item) != item:
            raise FrcnnError(f"{path} uses the id {key} for two things with a {text_field}.")
    return table


def _key(value: Any) -> Any:
    """Ids are numbers or text, and tools mix 7 with "7"."""
    if isinstance(value, str):
        return int(value) if value.isdecimal() and len(value) < 20 else value
    return value if isinstance(value, int | float) else None


class _Finder:
    """Finds the files that a COCO file names, in the places where tools put them."""

    def __init__(self, path: Path, folder: Path | None, images: Table) -> None:
        self._path = path
        split, beside = path.stem.removeprefix("instances_"), path.parent
        roots = [
            beside,
            *([beside.absolute().parent] if beside.absolute().name == "annotations" else []),
        ]
        usual = [
            root / x for root in roots for x in (f"images/{split}", split, "images", "data", "")
        ]
        self._folders = [folder] if folder else [x for x in usual if x.is_dir()]
        self._listed = PathIndex((parts_of(x["file_name"]), x) for x in images.values())

    def require(self, image: dict[str, Any]) -> Path:
        if found := self.find(image):
            return found
        raise FrcnnError(
            f"{self._path} lists {shown(image['file_name'])}, which is not in {self._folders[0]}: "
            f"give --images DIR."
        )

    def find(self, image: dict[str, Any]) -> Path | None:
        name: str = image["file_name"].replace("\\", "/")
        for folder in self._folders:
            if os.path.isfile(folder / name):
                return folder / name
        # It may have been written on another machine, or relative to another folder.
        parts = parts_of(name)
        endings = (
            folder.joinpath(*parts[n:]) for n in range(1, len(parts)) for folder in self._folders
        )
        return next((x for x in endings if os.path.isfile(x) and self.could_be(image, x)), None)

    def could_be(self, image: dict[str, Any], file: Path) -> bool:
        """Not if the part of the path that agrees fits another image too, or if the folder that
        does not agree exists there: then `file` is only a namesake."""
        stated, actual = parts_of(image["file_name"]), file.absolute()
        shared = 0
        while shared < len(stated) and stated[-1 - shared :] == actual.parts[-1 - shared :]:
            shared += 1
        if shared == len(stated):
            return True
        folder, other = actual.parents[shared - 1], stated[-1 - shared]
        is_elsewhere = os.path.isdir(folder / other) or os.path.isdir(folder.parent / other)
        return not is_elsewhere and self._listed.find(stated[-shared:]) == [image]
