"""Detections that were saved where a model was trained: the real proof of an export."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from frcnn.core.boxes import Floats
from frcnn.core.detections import Detections
from frcnn.core.errors import FrcnnError, first_line
from frcnn.core.files import read_bytes, read_text
from frcnn.core.masks import Masks, RunLengths, checked_run_lengths
from frcnn.datasets.coco import read_ids
from frcnn.datasets.dataset import match_classes
from frcnn.datasets.paths import PathIndex, parts_of
from frcnn.media.images import read_header


class Row(NamedTuple):
    box: Sequence[float]
    score: float
    label: int
    mask: RunLengths | None
    keypoints: Floats | None


def is_answers_file(path: str) -> bool:
    return path.lower().endswith((".json", ".jsonl"))


class Answers:
    """Gives each of `images` its saved detections, as if it were the model itself.

    The file is our JSON lines. With `dataset`, it is a list of COCO results in that file's ids.
    """

    def __init__(
        self, path: Path, images: Sequence[Path], class_names: Sequence[str], dataset: Path | None
    ) -> None:
        self._class_names = tuple(class_names)
        try:
            saved = _read_coco(path, dataset, class_names) if dataset else _read_lines(path)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise FrcnnError(
                f"{path} is not a file of detections ({type(error).__name__}: "
                f"{first_line(error)}). Expected JSON lines as the manual's Checkpoints saves "
                f"them, or COCO results with --dataset."
            ) from error
        self._rows = _pair(path, saved, images)
        for rows in self._rows.values():
            if unknown := [row.label for row in rows if not 1 <= row.label <= len(class_names)]:
                raise FrcnnError(
                    f"{path} has the label {unknown[0]}, and the model's run from 1 to "
                    f"{len(class_names)}."
                )

    def predict(self, image: Path) -> Detections:
        rows, size = sorted(self._rows[image], key=lambda row: -row.score), read_header(image)[0]
        masks = [row.mask for row in rows if row.mask]
        if any(tuple(mask["size"]) != size for mask in masks):
            raise FrcnnError(f"The saved masks for {image} are for an image of another size.")
        points = [row.keypoints for row in rows if row.keypoints is not None]
        return Detections(
            np.array([row.box for row in rows], np.float32).reshape(-1, 4),
            np.array([row.score for row in rows], np.float32),
            np.array([row.label for row in rows], np.int64),
            size,
            self._class_names,
            Masks.from_run_lengths(masks, size) if len(masks) == len(rows) > 0 else None,
            np.array(points) if len(points) == len(rows) > 0 else None,
        )


def _row(box: Sequence[float], label: int, mask: Any, item: dict[str, Any]) -> Row:
    x1, y1, x2, y2 = map(float, box)
    points = np.array(item["keypoints"], np.float32).reshape(-1, 3) if "keypoints" in item else None
    mask = checked_run_lengths(mask) if mask else None
    return Row((x1, y1, x2, y2), float(item["score"]), int(label), mask, points)


def _read_lines(path: Path) -> dict[str, list[Row]]:
    lines = map(json.loads, filter(str.strip, read_text(path).split("\n")))
    return {
        line["source"]: [_row(x["box"], x["label"], x.get("mask"), x) for x in line["detections"]]
        for line in lines
        if "error" not in line
    }


def _read_coco(path: Path, dataset: Path, class_names: Sequence[str]) -> dict[str, list[Row]]:
    files, names = read_ids(dataset, len(class_names))
    items = json.loads(read_bytes(path))
    if all(map(str.isdecimal, class_names)):  # A model with no names.
        # detectron2 and MMDetection number the categories in order, and torchvision uses their ids.
        is_in_order = len(names) == len(class_names)
        labels = {key: i if is_in_order else key for i, key in enumerate(sorted(names), 1)}
    else:
        used = {item["category_id"] for item in items}
        required = [i for i, key in enumerate(names, 1) if key in used]
        table = match_classes(list(names.values()), class_names, required)
        labels = dict(zip(names, table[1:].tolist(), strict=True))
    saved: dict[str, list[Row]] = {name: [] for name in files.values()}
    for item in items:
        x, y, width, height = item["bbox"]
        box, label = (x, y, x + width, y + height), labels[item["category_id"]]
        row = _row(box, label, item.get("segmentation"), item)
        saved[files[item["image_id"]]].append(row)
    return saved


def _pair(path: Path, saved: dict[str, list[Row]], images: Sequence[Path]) -> dict[Path, list[Row]]:
    """The answers were saved on another machine, so only the ends of the paths can agree."""
    by_path = PathIndex((parts_of(name), name) for name in saved)
    owners: dict[str, Path] = {}
    for image in images:
        parts = parts_of(image.absolute())
        endings = (by_path.find(parts[start:]) for start in range(len(parts)))
        names = next(filter(None, endings), [])
        if len(names) != 1:
            raise FrcnnError(f"{path} has {'several' if names else 'no'} answers for {image}.")
        if (other := owners.setdefault(names[0], image)) != image:
            raise FrcnnError(
                f"The answer for {names[0]} in {path} could be for {other} or {image}."
            )
    return {image: saved[name] for name, image in owners.items()}
