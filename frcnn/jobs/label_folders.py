"""Writes results as YOLO or VOC labels, a file for each image, for a labelling tool to correct."""

import hashlib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import yaml

from frcnn.core.errors import FrcnnError
from frcnn.core.outputs import Kind, Output
from frcnn.datasets.voc import UPRIGHT_MARK
from frcnn.jobs.formats import Result
from frcnn.jobs.results_file import encode
from frcnn.jobs.tasks import Task

_DESCRIPTION = "labels as frcnn wrote them"


class LabelFolder:
    """A hidden list in the folder has each file's hash, so that corrected labels are not
    replaced."""

    def __init__(
        self,
        folder: Path,
        style: str,
        class_names: Sequence[str],
        tasks: Sequence[Task],
        root: Path | None,
        force: bool,
    ) -> None:
        """Each file's place in `folder` is that of its image under `root`, or under all the
        images'."""
        self._folder, self._style, self._list = folder, style, folder / ".frcnn-labels"
        if videos := [task.source for task in tasks if task.source.is_video]:
            raise FrcnnError(f"--format {style} labels image files, and {videos[0]} is a video.")
        self._written = set(self._list.read_text().split()) if self._list.exists() else set()
        kind = Kind(
            _DESCRIPTION, lambda path: self._key(path, path.read_bytes()) in self._written, True
        )
        files = [os.path.abspath(task.source.address) for task in tasks]
        root = root or Path(os.path.commonpath(list(map(os.path.dirname, files))))
        suffix = ".txt" if style == "yolo" else ".xml"
        self._by_source = {
            task.source.name: Output(
                folder / Path(os.path.relpath(file, root)).with_suffix(suffix), kind, force
            )
            for task, file in zip(tasks, files, strict=True)
        }
        self._shared: dict[Output, str] = {}
        if style == "yolo":
            names = {"nc": len(class_names), "names": list(class_names)}
            self._shared = {
                Output(folder / "data.yaml", kind, force): yaml.safe_dump(
                    names, allow_unicode=True
                ),
                Output(folder / "classes.txt", kind, force): "".join(
                    " ".join(x.split()) + "\n" for x in class_names
                ),
            }

    def outputs(self, tasks: Sequence[Task]) -> list[Output]:
        return [*self._shared, *(self._by_source[task.source.name] for task in tasks)]

    def add(self, result: Result) -> Result:
        """Returns the result, or an error in its place."""
        if "error" in result:
            return result
        if "frame" in result:
            problem = (
                f"{result['source']} has several pages, and a label file describes one picture."
            )
            return {"source": result["source"], "error": problem}
        while self._shared:
            self._write(*self._shared.popitem())
        self._write(
            self._by_source[result["source"]], (_yolo if self._style == "yolo" else _voc)(result)
        )
        return result

    def _write(self, output: Output, text: str) -> None:
        data = encode(text)
        if (key := self._key(output.path, data)) not in self._written:
            self._written.add(key)
            with self._list.open("a") as file:  # First, so that a kill leaves no stranger.
                file.write(f"\n{key}")
        output.write(data)

    def _key(self, path: Path, data: bytes) -> str:
        return hashlib.sha256(
            os.fsencode(path.relative_to(self._folder)) + b"\0" + data
        ).hexdigest()


def _yolo(result: Result) -> str:
    lines, size = [], np.array([result["width"], result["height"]])
    for detection in result["detections"]:
        low, high = np.reshape(detection["box"], (2, 2)) / size
        numbers = " ".join(f"{x:.6f}" for x in (*(low + high) / 2, *(high - low)))
        lines.append(f"{detection['label'] - 1} {numbers}\n")
    return "".join(lines)


def _voc(result: Result) -> str:
    """In whole pixels, which is all that some tools read."""

    def add(parent: ElementTree.Element, tag: str, **children: object) -> ElementTree.Element:
        element = ElementTree.SubElement(parent, tag) if tag else parent
        for name, value in children.items():
            ElementTree.SubElement(element, name).text = re.sub(
                r"[\x00-\x1f\ud800-\udfff]", " ", str(value)
            )
        return element

    root = add(ElementTree.Element("annotation"), "", filename=Path(result["source"]).name)
    add(root, "source", annotation=UPRIGHT_MARK)
    add(root, "size", width=result["width"], height=result["height"], depth=3)
    for detection in result["detections"]:
        x1, y1, x2, y2 = map(round, detection["box"])
        item = add(root, "object", name=detection["name"], difficult=0)
        add(item, "bndbox", xmin=x1, ymin=y1, xmax=max(x2, x1 + 1), ymax=max(y2, y1 + 1))
    ElementTree.indent(root)
    return ElementTree.tostring(root, "unicode") + "\n"
