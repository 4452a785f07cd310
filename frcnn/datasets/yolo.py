"""Reads YOLO labels: a `data.yaml` as Ultralytics and Roboflow write it, or a plain folder."""

import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from frcnn.core.errors import FrcnnError
from frcnn.core.files import read_bytes, read_text
from frcnn.core.urls import shown
from frcnn.datasets.dataset import Dataset
from frcnn.datasets.labels import Entry, Labelled, Reading, assemble, number
from frcnn.datasets.paths import PathIndex, parts_of
from frcnn.datasets.voc import child_folder
from frcnn.media.images import read_header
from frcnn.media.inputs import IMAGE_SUFFIXES, find_images, gather_images, walk

_SPLITS = ("train", "val", "valid", "test")
_NAME_FILES = ("classes.txt", "obj.names", "classes.names", "labels.txt", "_darknet.labels")
_SLACK = 0.5
"""How far outside the image a coordinate may lie before it must be in other units."""


def find_yaml(path: Path) -> Path | None:
    if not path.is_dir():
        return path if path.suffix.lower() in (".yaml", ".yml") else None
    usual = (
        path / f"{stem}{suffix}" for stem in ("data", "dataset") for suffix in (".yaml", ".yml")
    )
    return next((file for file in usual if file.is_file()), None)


def yaml_splits(file: Path) -> list[str]:
    settings = _read_yaml(file)
    return [name for name in _SPLITS if settings.get(name)]


def has_yolo_files(root: Path) -> bool:
    """A names file, a `labels` folder of text files, or a text file beside an image of its name."""
    labels = child_folder(root, "labels")
    stems = {file.stem for file in root.iterdir() if file.suffix.lower() in IMAGE_SUFFIXES}
    return (
        any((root / name).is_file() for name in _NAME_FILES)
        or any(file.suffix.lower() == ".txt" for file in (walk(labels) if labels else ()))
        or any(file.stem in stems for file in root.glob("*.txt"))
    )


def read_yolo(path: Path, split: str | None, reading: Reading) -> Dataset:
    """With a `data.yaml` that has splits, the default is the validation one."""
    file, root = find_yaml(path), path if path.is_dir() else path.parent
    settings, known = (_read_yaml(file), yaml_splits(file)) if file else ({}, [])
    if file and known:
        names = {"val": ("val", "valid"), "valid": ("valid", "val"), None: ("val", "valid", *known)}
        chosen = next((x for x in names.get(split, [split]) if x in known), None)
        if chosen is None:
            raise FrcnnError(f"{file} has no split named '{split}'. It has: {', '.join(known)}.")
        pairs = [(x, _labels_beside(x)) for x in _listed_images(file, settings, chosen)]
    else:
        pairs = _pair_in_folder(root, split, reading.images)
    if not any(labels for _, labels in pairs):
        raise FrcnnError(f"None of the {len(pairs)} images of {path} has a YOLO label file.")
    class_names = _class_names(root, file, settings)
    entries = [_entry(*pair, class_names, reading, settings.get("kpt_shape")) for pair in pairs]
    files = [x for x in (file, *(labels for _, labels in pairs)) if x]
    return assemble(entries, reading, files, list(class_names.values()) if class_names else ())


def _read_yaml(file: Path) -> dict[str, Any]:
    """Every value is read as text, or a class named `no` or `007` would change."""
    import yaml

    try:
        settings = yaml.load(read_bytes(file), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise FrcnnError(
            f"{file} is not valid YAML: {' '.join(str(error).split()):.200}."
        ) from error
    if not isinstance(settings, dict) or "names" not in settings:
        raise FrcnnError(f"{file} is not a YOLO data.yaml: it has no names.")
    return {key: value for key, value in settings.items() if value not in ("null", "~")}


def _class_names(root: Path, file: Path | None, settings: dict[str, Any]) -> dict[int, str] | None:
    if file is None and (file := find_yaml(root.absolute().parent)):  # One split of an export.
        settings = _read_yaml(file)
    if file:
        names = settings.get("names")
        items = list(names.items() if isinstance(names, dict) else enumerate(names or ()))
        if isinstance(names, str) or not all(
            str(key).isdecimal() and isinstance(x, str) for key, x in items
        ):
            raise FrcnnError(f"The names in {file} must be a list, or a map from numbers.")
        return dict(sorted((int(key), name.strip()) for key, name in items))
    folders = (root, root / "labels", root.absolute().parent)
    listing = next(
        (x / name for x in folders for name in _NAME_FILES if (x / name).is_file()), None
    )
    lines = read_text(listing).splitlines() if listing else []
    return dict(enumerate(filter(None, map(str.strip, lines)))) or None


def _listed_images(file: Path, settings: dict[str, Any], split: str) -> list[Path]:
    places, stated_root = settings[split], str(settings.get("path") or ".")
    # `path` may be on another machine, and Roboflow's ../train/images lies beside the file.
    roots = [file.parent / stated_root, file.parent]
    found = []
    for place in map(str, places if isinstance(places, list) else [places]):
        parts = parts_of(place)
        endings = [file.parent.joinpath(*parts[n:]) for n in range(max(len(parts) - 1, 1))]
        whole = [root / place.replace("\\", "/") for root in roots]
        candidates = [endings[0], *whole] if place.startswith("../") else [*whole, *endings]
        existing = next((x for x in candidates if os.path.exists(x)), None)
        if existing is None:
            raise FrcnnError(
                f"{file} has its {split} images at {shown(place)}, which does not exist."
            )
        found += gather_images(existing)
    return found


def _labels_beside(image: Path) -> Path | None:
    """The last `images` in its path becomes `labels`. Darknet keeps them in one folder."""
    parts, candidates = image.with_suffix(".txt").parts, [image.with_suffix(".txt")]
    if places := [i for i, part in enumerate(parts[:-1]) if part.lower() == "images"]:
        candidates.insert(0, Path(*parts[: places[-1]], "labels", *parts[places[-1] + 1 :]))
    return next((x for x in candidates if x.is_file()), None)


def _pair_in_folder(
    root: Path, split: str | None, images: Path | None
) -> list[tuple[Path, Path | None]]:
    labels = child_folder(root, "labels") or root
    images = images or child_folder(root, "images") or root
    if split:
        if not (labels / split).is_dir():
            raise FrcnnError(f"{root} has no split named '{split}'.")
        labels, images = labels / split, images / split if (images / split).is_dir() else images
    pairs: dict[Path, Path | None] = dict.fromkeys(find_images(images))
    by_path = PathIndex((parts_of(x.relative_to(images).with_suffix("")), x) for x in pairs)
    for file in walk(labels):
        if file.suffix.lower() != ".txt":
            continue
        matches = by_path.find(parts_of(file.relative_to(labels).with_suffix("")))
        if len(matches) == 1 and not pairs[matches[0]]:
            pairs[matches[0]] = file
        elif matches:
            raise FrcnnError(f"It is ambiguous whether {file} describes {matches[0]}: names recur.")
        elif re.match(rb"\W*\d\S*(\s+[-\d.e]+){4}", file.read_bytes()[:200]):
            raise FrcnnError(f"{file} has no image in {images}: give --images DIR.")
    return list(pairs.items())


def _entry(
    image: Path,
    file: Path | None,
    names: dict[int, str] | None,
    reading: Reading,
    keypoint_shape: Any,
) -> Entry:
    """An image with no file has no objects. With no names, a class is named by its label."""
    size, orientation = read_header(image)
    height, width = size[::-1] if reading.labels_are == "stored" and orientation >= 5 else size
    objects = []
    text = read_text(file) if file and file.stat().st_size else ""
    for line_number, line in enumerate(text.splitlines(), 1):
        if not line.strip():
            continue
        where = f"Line {line_number} of {file}"
        index, *values = (number(word, where) for word in line.split())
        outline = keypoints = None
        if len(values) in (4, 5) or (keypoint_shape and len(values) > 4):  # A fifth is a score.
            centre, half = np.array(values[:2]), np.array(values[2:4]) / 2
            points = np.array([centre - half, centre + half])
            keypoints = _keypoints(values[4:], keypoint_shape, (width, height))
        elif len(values) >= 6 and len(values) % 2 == 0:
            points = np.reshape(values, (-1, 2))
            outline = [(points * (width, height)).ravel()]
        else:
            raise FrcnnError(
                f"{where} is neither a box nor a polygon: it has {len(values) + 1} numbers."
            )
        if not -_SLACK <= points.min() <= points.max() <= 1 + _SLACK:
            raise FrcnnError(f"{where} is not in shares of the image's size, from 0 to 1.")
        if index != int(index) or index < 0 or (names and index not in names):
            raise FrcnnError(f"{where} has the class {index:g}, which is not among the names.")
        corners = [*points.min(0) * (width, height), *points.max(0) * (width, height)]
        name = names[int(index)] if names else str(int(index) + 1)
        objects.append(Labelled(name, corners, False, segmentation=outline, keypoints=keypoints))
    return Entry(image, str(file or image), (None, None), objects, "upright")


def _keypoints(values: list[float], shape: Any, sides: tuple[int, int]) -> list[float] | None:
    """In COCO's form, if they fit `kpt_shape`. With two numbers each, (0, 0) is no point."""
    stated = list(map(str, shape)) if isinstance(shape, list) else None
    width = next((n for n in (2, 3) if stated == [f"{len(values) / n:g}", str(n)]), None)
    if not (width and values):
        return None
    points = np.reshape(values, (-1, width))
    visible = points[:, 2] if width == 3 else 2 * points.any(1)
    return list(np.column_stack([points[:, :2] * sides, visible]).ravel())
