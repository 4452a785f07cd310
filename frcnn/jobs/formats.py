"""Turns records into JSON lines, CSV or COCO, a piece of text at a time."""

import csv
import io
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from frcnn.jobs.tasks import Result


class Format:
    """JSON lines. Other formats add to it."""

    def start(self) -> str:
        return ""

    def add(self, record: Result) -> str:
        return json.dumps(record) + "\n"

    def end(self) -> str:
        return ""


class Csv(Format):
    """A row for each detection, and one for each image that has none."""

    COLUMNS = tuple("source frame time width height x1 y1 x2 y2 score label name error".split())

    def start(self) -> str:
        return ",".join(self.COLUMNS) + "\n"

    def add(self, record: Result) -> str:
        lines = []
        for detection in record.get("detections") or [{}]:
            corners = dict(zip(("x1", "y1", "x2", "y2"), detection.get("box", ()), strict=False))
            cells = record | detection | corners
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

    def __init__(self, image_id: Callable[[Result], Any], category_ids: Mapping[int, Any]) -> None:
        self._image_id, self._category_ids = image_id, category_ids
        self._count = 0

    def start(self) -> str:
        return "["

    def add(self, record: Result) -> str:
        if "error" in record:
            return ""
        image_id, pieces = self._image_id(record), []
        for detection in record["detections"]:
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
                }
                pieces.append(("\n" if self._count == 1 else ",\n") + json.dumps(annotation))
        return "".join(pieces)

    def end(self) -> str:
        return "\n]\n"


class CocoDataset(CocoResults):
    """A whole dataset, for `COCO()` or a labelling tool."""

    def __init__(self, class_names: Sequence[str]) -> None:
        self._categories = [{"id": i, "name": name} for i, name in enumerate(class_names, 1)]
        self._images: list[Result] = []
        super().__init__(self._add_image, {i: i for i in range(1, len(class_names) + 1)})

    def _add_image(self, record: Result) -> int:
        facts: Result = {
            key: record[key] for key in ("width", "height", "frame", "time") if key in record
        }
        self._images.append({"id": len(self._images) + 1, "file_name": record["source"], **facts})
        return len(self._images)

    def start(self) -> str:
        return f'{{"info": {{}}, "categories": {json.dumps(self._categories)}, "annotations": ['

    def end(self) -> str:
        return f'\n], "images": {json.dumps(self._images)}}}\n'
