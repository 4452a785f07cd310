"""Turns results into JSON lines, CSV or COCO, a piece of text at a time, and reads them back."""

import csv
import io
import itertools
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from frcnn.core.masks import coco_masks

Result = dict[str, Any]
"""One JSON line of `frcnn predict`: an image, a page or a frame, or else an error."""


class Format:
    """JSON lines. Other formats add to it."""

    def start(self) -> str:
        return ""

    def add(self, result: Result) -> str:
        return json.dumps(result) + "\n"

    def end(self) -> str:
        return ""

    def read(self, path: Path) -> Iterator[Result]:
        """The results in a file that this wrote."""
        return read_results(path)


class Csv(Format):
    """A row for each detection, and one for each image that has none."""

    COLUMNS = tuple("source frame time width height x1 y1 x2 y2 score label name error".split())

    def start(self) -> str:
        return ",".join(self.COLUMNS) + "\n"

    def add(self, result: Result) -> str:
        lines = []
        for detection in result.get("detections") or [{}]:
            corners = dict(zip(("x1", "y1", "x2", "y2"), detection.get("box", ()), strict=False))
            cells = result | detection | corners
            line = io.StringIO()
            csv.writer(line).writerow(_as_text(cells.get(name)) for name in self.COLUMNS)
            lines.append(line.getvalue().removesuffix("\r\n") + "\n")
        return "".join(lines)


def _as_text(cell: Any) -> Any:
    """A spreadsheet would run these as formulas."""
    risky = isinstance(cell, str) and cell.lstrip(" ").startswith(tuple("=+-@\t\r\n"))
    return f"'{cell}" if risky else cell


class CocoResults(Format):
    """A list for `COCO.loadRes`, in a dataset's own ids. Labels it has no id for are left out."""

    def __init__(self, image_ids: Mapping[str, Any], category_ids: Mapping[int, Any]) -> None:
        self._image_ids, self._category_ids = image_ids, category_ids
        self._count = 0

    def _image_id(self, result: Result) -> Any:
        return self._image_ids[result["source"]]

    def read(self, path: Path) -> Iterator[Result]:
        """Images with no detection are not in the list, so a rerun does those again."""
        sources = {key: source for source, key in self._image_ids.items()}
        labels = {key: label for label, key in self._category_ids.items()}
        items = json.loads(path.read_bytes())
        for key, own in itertools.groupby(items, lambda item: item["image_id"]):
            if key not in sources:
                raise ValueError(f"its image {key} is not among the inputs")
            detections = [_detection(item, labels[item["category_id"]]) for item in own]
            yield {"source": sources[key], "detections": detections}

    def start(self) -> str:
        return "["

    def add(self, result: Result) -> str:
        if "error" in result:
            return ""
        image_id, pieces = self._image_id(result), []
        for detection in result["detections"]:
            if detection["label"] in self._category_ids:
                self._count += 1
                x1, y1, x2, y2 = detection["box"]
                width, height = round(x2 - x1, 4), round(y2 - y1, 4)
                annotation = {
                    "id": self._count,
                    "image_id": image_id,
                    "category_id": self._category_ids[detection["label"]],
                    "bbox": [x1, y1, width, height],
                    "score": detection["score"],
                    "area": round(width * height, 4),
                    "iscrowd": 0,
                } | _coco_shapes(detection)
                pieces.append(("\n" if self._count == 1 else ",\n") + json.dumps(annotation))
        return "".join(pieces)

    def end(self) -> str:
        return "\n]\n"


def _coco_shapes(detection: dict[str, Any]) -> dict[str, Any]:
    """An annotation's fields for a mask and keypoints. COCO has no place for the points' scores."""
    fields: dict[str, Any] = {}
    if mask := detection.get("mask"):
        fields |= {"segmentation": mask, "area": int(coco_masks().area(mask))}
    if points := detection.get("keypoints"):
        fields |= {
            # 2 is visible, and 1 hidden.
            "keypoints": [value for x, y, score in points for value in (x, y, 1 + (score > 0))],
            "num_keypoints": len(points),
            "keypoint_scores": [score for _, _, score in points],
        }
    return fields


class CocoDataset(CocoResults):
    """A whole dataset, for `COCO()` or a labelling tool."""

    HEAD = '{"info": {}, "categories": '

    def __init__(self, class_names: Sequence[str], keypoints: int = 0) -> None:
        points = {"keypoints": [str(i + 1) for i in range(keypoints)]} if keypoints else {}
        self._categories = [{"id": i, "name": x, **points} for i, x in enumerate(class_names, 1)]
        self._images: list[Result] = []
        super().__init__({}, {i: i for i in range(1, len(class_names) + 1)})

    def _image_id(self, result: Result) -> int:
        facts: Result = {
            key: result[key] for key in ("width", "height", "frame", "time") if key in result
        }
        self._images.append({"id": len(self._images) + 1, "file_name": result["source"], **facts})
        return len(self._images)

    def start(self) -> str:
        return f'{self.HEAD}{json.dumps(self._categories)}, "annotations": ['

    def end(self) -> str:
        return f'\n], "images": {json.dumps(self._images)}}}\n'

    def read(self, path: Path) -> Iterator[Result]:
        return read_results(path)


def read_results(path: Path) -> Iterator[Result]:
    """The results in a file of any of our formats. Raises ValueError if it is not one.

    COCO's results list names no files, so it reads as empty.
    """
    with path.open(encoding="utf-8", errors="surrogateescape", newline="") as file:
        head = file.read(200)
        file.seek(0)
        try:
            if head.startswith(Csv().start()):
                yield from _read_csv(file)
            elif head.startswith(CocoDataset.HEAD):
                yield from _read_coco_dataset(file)
            elif not (head == "[\n]\n" or head.startswith('[\n{"id": 1, "image_id": ')):
                yield from _read_lines(file)
        except (LookupError, TypeError, csv.Error) as error:
            raise ValueError("it is not laid out as frcnn writes it") from error


def _read_lines(file: Iterable[str]) -> Iterator[Result]:
    for number, line in enumerate(file, 1):
        if not line.endswith("\n") and line[:11] == '{"source": '[: len(line)]:
            return  # A kill cut this line short.
        try:
            result = json.loads(line)
            named = type(result["source"]) is str and type(result.get("frame", 0)) is int
            valid = named and ("error" in result or type(result["detections"]) is list)
        except (ValueError, TypeError, KeyError, RecursionError):
            valid = False
        if not valid:
            raise ValueError(f"line {number} is not a result of frcnn's")
        yield result


def _read_csv(file: Iterable[str]) -> Iterator[Result]:
    rows = ({k: _from_text(k, v) for k, v in row.items() if v} for row in csv.DictReader(file))
    facts = ("source", "frame", "time", "width", "height", "error")
    for result, own in itertools.groupby(rows, lambda r: {k: r[k] for k in facts if k in r}):
        detections = [
            {"box": [row[x] for x in ("x1", "y1", "x2", "y2")]}
            | {key: row.get(key, "") for key in ("score", "label", "name")}
            for row in own
            if "score" in row
        ]
        yield result if "error" in result else result | {"detections": detections}


def _from_text(column: str, cell: str) -> Any:
    if column not in ("source", "name", "error"):
        return json.loads(cell)
    return cell[1:] if _as_text(cell[1:]) == cell else cell


def _read_coco_dataset(file: IO[str]) -> Iterator[Result]:
    content = json.load(file)
    names = {category["id"]: category["name"] for category in content["categories"]}
    found = defaultdict(list)
    for item in content["annotations"]:
        label = item["category_id"]
        found[item["image_id"]].append(_detection(item, label) | {"name": names[label]})
    for image in content["images"]:
        facts = {key: image[key] for key in ("frame", "time", "width", "height") if key in image}
        yield {"source": image["file_name"], **facts, "detections": found[image["id"]]}


def _detection(annotation: dict[str, Any], label: int) -> dict[str, Any]:
    x, y, width, height = annotation["bbox"]
    box = [x, y, round(x + width, 4), round(y + height, 4)]
    detection = {"box": box, "score": annotation["score"], "label": label}
    if "segmentation" in annotation:
        detection["mask"] = annotation["segmentation"]
    if points := annotation.get("keypoints"):
        rows = zip(points[::3], points[1::3], annotation["keypoint_scores"], strict=True)
        detection["keypoints"] = list(map(list, rows))
    return detection
