"""Reads Pascal VOC folders, as labelling tools write them."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from frcnn.core.errors import FrcnnError, first_line
from frcnn.core.files import read_bytes, read_text, refuse_special_file
from frcnn.datasets.dataset import Dataset
from frcnn.datasets.labels import Entry, Labelled, Reading, assemble
from frcnn.datasets.paths import Parts, PathIndex, parts_of
from frcnn.media.inputs import IMAGE_SUFFIXES, walk

log = logging.getLogger(__name__)


UPRIGHT_MARK = "Model-labelled by frcnn, on the upright image"
_GENERIC_FOLDERS = frozenset(
    "ann annotations data images img imgs jpegimages labels xml xmls".split()
)
"""Names that say what a folder holds, and not which set of pictures it is."""


def has_xml_files(root: Path) -> bool:
    return next(_xml_files(root), None) is not None


def read_voc(root: Path, split: str | None, reading: Reading) -> Dataset:
    labels, every_file = child_folder(root, "annotations") or root, list(_xml_files(root))
    folder = reading.images or child_folder(root, "jpegimages") or child_folder(root, "images")
    images = _Images(folder or root, labels, every_file)
    files = _in_split(root, split, labels, every_file) if split else every_file
    entries = [_entry(file, images) for file in files]
    described: dict[Path, str] = {}
    for entry in entries:
        if (other := described.setdefault(entry.image, entry.origin)) != entry.origin:
            raise FrcnnError(
                f"{other} and {entry.origin} both lead to {entry.image}: one's own image is "
                f"missing."
            )
    if images.count > len(entries) and not split:
        log.info("Left out %d images that have no XML file.", images.count - len(entries))
    return assemble(entries, reading, files)


def _xml_files(root: Path) -> Iterator[Path]:
    for file in walk(child_folder(root, "annotations") or root):
        if file.suffix.lower() == ".xml":
            yield file
        elif file.suffix.lower() not in IMAGE_SUFFIXES and os.path.isdir(file):
            refuse_special_file(file)  # It could not be listed.


def child_folder(folder: Path | None, name: str) -> Path | None:
    children = sorted(folder.iterdir()) if folder and folder.is_dir() else []
    return next((x for x in children if x.name.lower() == name and x.is_dir()), None)


def split_lists(root: Path) -> dict[str, Path]:
    sets = child_folder(root, "imagesets")
    folder = child_folder(sets, "main") or sets
    lists = walk(folder) if folder else ()
    return {file.stem.lower(): file for file in lists if file.suffix.lower() == ".txt"}


def _in_split(root: Path, split: str, labels: Path, files: list[Path]) -> list[Path]:
    listing = split_lists(root).get(split.lower())
    if listing is None:
        known = ", ".join(split_lists(root)) or "none"
        raise FrcnnError(f"{root} has no split named '{split}'. It has: {known}.")
    by_path = PathIndex(
        (_file_key(file.relative_to(labels).with_suffix("")), file) for file in files
    )
    chosen = []
    for name in filter(None, map(str.strip, read_text(listing).splitlines())):
        # Some lists hold the images' file names or paths, and VOC's class lists add a flag.
        forms = (name, _without_image_suffix(name), name.split()[0])
        matches = next(filter(None, (by_path.find(_file_key(form)) for form in forms)), [])
        if not matches:
            raise FrcnnError(f"{listing} lists '{name}', which has no XML file in {labels}.")
        if len(matches) > 1:
            raise FrcnnError(
                f"{listing} lists '{name}', which could be {matches[0]} or {matches[1]}."
            )
        chosen += matches
    if not chosen:
        raise FrcnnError(f"{listing} lists no images.")
    return list(dict.fromkeys(chosen))


def _entry(file: Path, images: "_Images") -> Entry:
    try:
        root = ElementTree.fromstring(read_bytes(file).strip(b" \t\r\n"))
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise FrcnnError(f"{file} is not valid XML: {first_line(error)}.") from error
    if root.tag != "annotation":
        raise FrcnnError(f"{file} is not Pascal VOC: its root is <{root.tag}>, not <annotation>.")
    objects = []
    for item in root.findall("object"):  # Not `iter`: a `part` has a box of its own.
        name, box = (item.findtext("name") or "").strip(), item.find("bndbox")
        if not name or box is None:
            raise FrcnnError(f"{file} has an <object> with no <name> or no <bndbox>.")
        corners = [box.findtext(tag) for tag in ("xmin", "ymin", "xmax", "ymax")]
        difficult = (item.findtext("difficult") or "").strip().lower() in ("1", "true")
        rotation = item.findtext("attributes/attribute[name='rotation']/value")  # CVAT's.
        objects.append(Labelled(name, corners, difficult, rotation=rotation))
    stated = root.findtext("size/height"), root.findtext("size/width")
    is_ours = root.findtext("source/annotation") == UPRIGHT_MARK
    named = (root.findtext("filename") or "").strip()
    return Entry(
        images.find(file, named), str(file), stated, objects, "upright" if is_ours else None
    )


class _Images:
    """Finds each XML file's image. Names recur from folder to folder, so the folder must agree."""

    def __init__(self, folder: Path, labels: Path, xml_files: list[Path]) -> None:
        self._folder, self._labels = folder, labels
        self._by_place: dict[tuple[Parts, str], list[Path]] = {}
        self._by_stem: dict[str, list[tuple[Parts, Path]]] = {}
        places = {
            x: self._place(x, root)
            for root in (labels, folder)
            for x in walk(root)
            if x.suffix.lower() in IMAGE_SUFFIXES
        }
        for image, place in places.items():
            self._by_place.setdefault((place, image.stem.casefold()), []).append(image)
            self._by_stem.setdefault(image.stem.casefold(), []).append((place, image))
        self.count = len(self._by_place)
        self._image_places = set(places.values())
        self._label_places = {self._place(file, labels) for file in xml_files}

    @staticmethod
    def _place(file: Path, root: Path) -> Parts:
        return _folder_key(file.parent.relative_to(root))

    def find(self, file: Path, named: str) -> Path:
        """The image with the XML file's own name comes first: `filename` outlives a renaming."""
        stated = parts_of(named.casefold()) or ("",)
        stems = (file.stem, _without_image_suffix(file.stem), _without_image_suffix(stated[-1]))
        place = self._place(file, self._labels)
        candidates = (self._candidates(place, stem.casefold(), stated) for stem in stems)
        matches = next(filter(None, candidates), [])
        if not matches:
            where = self._folder.joinpath(*place)
            raise FrcnnError(f"{file} has no image: there is none named {file.stem} in {where}.")
        for narrowed in (
            lambda image: image.parent == file.parent,
            lambda image: image.stem == file.stem,
            lambda image: image.name.casefold() == stated[-1],
        ):
            matches = list(filter(narrowed, matches)) or matches
        if len(matches) > 1:
            raise FrcnnError(f"{file} could describe {matches[0]} or {matches[1]}: remove one.")
        return matches[0]

    def _candidates(self, place: Parts, stem: str, stated: Parts) -> list[Path]:
        """Another folder's image will do only if it has no labels, and ours has no images."""
        stated_place = _folder_key("/".join(stated[:-1]))
        if not place and stated_place in self._image_places:
            place = stated_place
        own = self._by_place.get((place, stem), [])
        if own or (place and place in self._image_places):
            return own
        others = self._by_stem.get(stem, [])
        free = [(where, image) for where, image in others if where not in self._label_places]
        return PathIndex(free).find(place) or [image for _, image in free]


def _folder_key(path: object) -> Parts:
    return tuple(part for part in parts_of(str(path).casefold()) if part not in _GENERIC_FOLDERS)


def _file_key(path: object) -> Parts:
    *folders, name = parts_of(str(path).casefold()) or ("",)
    return (*_folder_key("/".join(folders)), name)


def _without_image_suffix(name: str) -> str:
    stem, suffix = os.path.splitext(name)
    return stem if suffix.lower() in IMAGE_SUFFIXES else name
