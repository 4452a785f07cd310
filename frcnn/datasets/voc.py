"""Reads Pascal VOC folders, as labelling tools write them."""

import contextlib
import logging
from pathlib import Path, PureWindowsPath
from xml.etree import ElementTree

from frcnn.core.errors import FrcnnError, first_line
from frcnn.core.files import read_bytes, read_text
from frcnn.datasets.dataset import Dataset, Entry, Labelled, assemble
from frcnn.media.inputs import IMAGE_SUFFIXES, walk

log = logging.getLogger(__name__)


def split_names(root: Path, *, folders: bool = True) -> list[str]:
    names = list(_split_lists(root))
    if folders:
        names += [name for name in ("train", "val", "valid", "test") if (root / name).is_dir()]
    return names


def read_voc(root: Path, split: str | None, images: Path | None) -> Dataset:
    labels = _child(root, "annotations") or root
    files = [file for file in walk(labels) if file.suffix.lower() == ".xml"]
    if not files:
        raise FrcnnError(
            f"There are no XML files in {labels}: expected a Pascal VOC folder or a COCO JSON file."
        )
    if split:
        files = _in_split(root, split, labels, files)
    folder = images or _child(root, "jpegimages") or _child(root, "images") or root
    by_stem: dict[str, list[Path]] = {}
    for image in dict.fromkeys([*walk(folder), *walk(labels)]):
        if image.suffix.lower() in IMAGE_SUFFIXES:
            by_stem.setdefault(image.stem.casefold(), []).append(image)
    entries = [_entry(file, by_stem, folder) for file in files]
    unlabelled = len(by_stem) - len({entry.image.stem.casefold() for entry in entries})
    if unlabelled and not split:
        log.info("Left out %d images that have no XML file.", unlabelled)
    return assemble(entries)


def _child(folder: Path | None, name: str) -> Path | None:
    children = sorted(folder.iterdir()) if folder and folder.is_dir() else []
    return next((x for x in children if x.name.lower() == name and x.is_dir()), None)


def _split_lists(root: Path) -> dict[str, Path]:
    sets = _child(root, "imagesets")
    folder = _child(sets, "main") or sets
    lists = walk(folder) if folder else ()
    return {file.stem.lower(): file for file in lists if file.suffix.lower() == ".txt"}


def _in_split(root: Path, split: str, labels: Path, files: list[Path]) -> list[Path]:
    listing = _split_lists(root).get(split.lower())
    if listing is None:
        known = ", ".join(split_names(root)) or "none"
        raise FrcnnError(f"{root} has no split named '{split}'. It has: {known}.")
    by_name = {file.stem.casefold(): file for file in files}
    by_name |= {file.relative_to(labels).with_suffix("").as_posix(): file for file in files}
    chosen = []
    for name in filter(None, map(str.strip, read_text(listing).splitlines())):
        # Some lists hold the images' file names or paths, and VOC's class lists add a flag.
        forms = (name, name.casefold(), PureWindowsPath(name).stem.casefold(), name.split()[0])
        file = next((by_name[form] for form in forms if form in by_name), None)
        if file is None:
            raise FrcnnError(f"{listing} lists '{name}', which has no XML file in {labels}.")
        chosen.append(file)
    if not chosen:
        raise FrcnnError(f"{listing} lists no images.")
    return list(dict.fromkeys(chosen))


def _entry(file: Path, by_stem: dict[str, list[Path]], folder: Path) -> Entry:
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
        objects.append(Labelled(name, corners, difficult))
    stated = (0.0, 0.0)
    with contextlib.suppress(ValueError):
        stated = float(root.findtext("size/height", "")), float(root.findtext("size/width", ""))
    named = PureWindowsPath((root.findtext("filename") or "").strip())
    return Entry(_image(file, named, by_stem, folder), str(file), stated, objects)


def _image(
    file: Path, named: PureWindowsPath, by_stem: dict[str, list[Path]], folder: Path
) -> Path:
    """The image with the XML file's own name comes first: `filename` outlives a renaming."""
    stems = (file.stem, Path(file.stem).stem if _is_image_name(file.stem) else "", named.stem)
    matches = next((by_stem[s.casefold()] for s in stems if s.casefold() in by_stem), None)
    if not matches:
        raise FrcnnError(f"{file} has no image: there is none named {file.stem} in {folder}.")
    for narrowed in (
        lambda image: image.parent == file.parent,
        lambda image: image.parent.name == file.parent.name,
        lambda image: image.stem == file.stem,
        lambda image: image.name.casefold() == named.name.casefold(),
    ):
        matches = list(filter(narrowed, matches)) or matches
    if len(matches) > 1:
        raise FrcnnError(f"{file} could describe {matches[0]} or {matches[1]}: remove one.")
    return matches[0]


def _is_image_name(name: str) -> bool:
    return Path(name).suffix.lower() in IMAGE_SUFFIXES
