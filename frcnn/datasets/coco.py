"""Reads COCO JSON files, as labelling tools write them."""

import json
import os
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from frcnn.core.errors import FrcnnError, first_line
from frcnn.core.files import read_bytes
from frcnn.datasets.dataset import Dataset, Entry, Labelled, assemble, match_classes, number

Table = dict[Any, dict[str, Any]]


def read_coco(path: Path, folder: Path | None) -> Dataset:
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
        objects[_key(item["image_id"])].append(Labelled(name, corners, crowd, item.get("area")))
    entries = [
        Entry(
            _find(path, folder, image),
            f"{path} ({image['file_name']})",
            (image.get("height"), image.get("width")),
            objects[key],
        )
        for key, image in images.items()
    ]
    return assemble(entries, list(names.values()))


def result_ids(
    path: Path, sources: Sequence[str], class_names: Sequence[str]
) -> tuple[dict[str, Any], dict[int, Any]]:
    """The file's own id for each of `sources`, and for each of a model's labels that it has."""
    images, names, annotations = _parse(path)
    by_name = {_relative(image).as_posix(): image["id"] for image in images.values()}
    bare = {PurePosixPath(name).name: key for name, key in by_name.items()}
    if len(bare) == len(by_name):
        by_name = bare | by_name
    image_ids = {}
    for source in sources:
        parts = Path(source).absolute().parts
        endings = ("/".join(parts[i:]) for i in range(len(parts)))
        name = next((ending for ending in endings if ending in by_name), None)
        if name is None:
            raise FrcnnError(f"{source} is not among the images of {path}, so it has no id.")
        image_ids[source] = by_name[name]
    used = {_key(item.get("category_id")) for item in annotations}
    required = [i for i, key in enumerate(names, 1) if key in used]
    labels = match_classes(list(names.values()), class_names, required)[1:].tolist()
    return image_ids, {label: key for label, key in zip(labels, names, strict=True) if label}


def _parse(path: Path) -> tuple[Table, dict[Any, str], list[dict[str, Any]]]:
    """The images and the class names by their ids, and the annotations."""
    try:
        content = json.loads(read_bytes(path))
    except (ValueError, RecursionError) as error:
        raise FrcnnError(f"{path} is not valid JSON: {first_line(error)}.") from error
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


def _relative(image: dict[str, Any]) -> PurePosixPath:
    return PurePosixPath(image["file_name"].replace("\\", "/"))


def _find(path: Path, folder: Path | None, image: dict[str, Any]) -> Path:
    name = _relative(image)
    folders = [folder] if folder else [path.parent / "images", path.parent]
    for candidate in (place / form for form in (name, name.name) for place in folders):
        if os.path.isfile(candidate):
            return candidate
    raise FrcnnError(f"{path} lists {name}, which is not in {folders[0]}: give --images DIR.")
