"""Draws boxes, labels, masks and keypoints on an image."""

import colorsys
import itertools
from collections import Counter
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont, PngImagePlugin

from frcnn.core.boxes import Floats
from frcnn.core.detections import Detections
from frcnn.core.errors import FrcnnError, first_line
from frcnn.core.outputs import Kind, Mark, Output
from frcnn.media.images import ImageLike, load_frame

CONFIDENT = 0.5
_MARK = Mark("Picture drawn by frcnn")
PICTURE = Kind("a picture that frcnn drew", _MARK)
Colour = tuple[int, int, int]
_MOST_LABELS = 100
_MASK_OPACITY = 128
_CHAINS = ((3, 1, 0, 2, 4), (9, 7, 5, 6, 8, 10), (15, 13, 11, 12, 14, 16), (5, 11), (6, 12))
_LIMBS = [pair for chain in _CHAINS for pair in itertools.pairwise(chain)]
_GOLDEN_RATIO = 0.618034  # Stepping the hue by this keeps neighbouring labels far apart.


def draw(
    image: ImageLike,
    found: Detections,
    *,
    bgr: bool = False,
    label_from: float = CONFIDENT,
    font: str | None = None,
) -> Image.Image:
    """An upright RGB copy of `image` with its detections.

    Those that score under `label_from` are only faint boxes. `font` is a TrueType file. With
    over 100 to label, a legend with each class's count takes the labels' place.
    """
    canvas = load_frame(image, bgr=bgr).to_pil()
    pen = ImageDraw.Draw(canvas, "RGBA")
    side = (canvas.width * canvas.height) ** 0.5
    sure = found[found.scores >= label_from]
    # Lines and text suit the image, unless they would then hide its boxes.
    box_side = (
        float(np.median((sure.boxes[:, 2:] - sure.boxes[:, :2]).mean(1))) if len(sure) else side
    )
    line = max(round(min(side / 300, box_side / 16)), 1)
    face = load_font(font, max(round(min(side / 42, box_side / 2.5)), 11))
    is_crowded = len(sure) > _MOST_LABELS
    _draw_masks(canvas, sure)
    _draw_keypoints(pen, sure, line)
    # Weakest first, so that the strongest end up on top.
    rows = zip(found.boxes.tolist(), found.scores.tolist(), found.labels, found.names, strict=True)
    for box, score, label, name in reversed(list(rows)):
        colour = label_colour(int(label))
        if score < label_from:
            pen.rectangle(box, outline=(*colour, int(255 * score)), width=max(line // 2, 1))
            continue
        pen.rectangle(box, outline=colour, width=line)
        if not is_crowded:
            _tag(canvas, f"{name} {score:.2f}", box[0], box[1], colour, face)
    if is_crowded:
        face, top = load_font(font, max(round(side / 50), 11)), 0.0
        for label, count in Counter(sure.labels.tolist()).most_common(20):
            text = f"{found.class_names[label - 1]}: {count}"
            top += _tag(canvas, text, 0, top, label_colour(label), face, above=False)
    return canvas


def _draw_masks(canvas: Image.Image, found: Detections) -> None:
    for i in reversed(range(len(found.masks or ()))):
        assert found.masks
        x, y, pixels = found.masks.patch(i)
        if pixels.size:
            tint = Image.fromarray(pixels * np.uint8(_MASK_OPACITY))
            canvas.paste(label_colour(int(found.labels[i])), (x, y), tint)


def _draw_keypoints(pen: ImageDraw.ImageDraw, found: Detections, line: int) -> None:
    """Those that score above 0. Seventeen are taken to be COCO's, and joined as a person."""
    if found.keypoints is None:
        return
    for points, label in zip(found.keypoints.tolist(), found.labels.tolist(), strict=True):
        seen = {i: (x, y) for i, (x, y, score) in enumerate(points) if score > 0}
        for a, b in _LIMBS if len(points) == 17 else ():
            if a in seen and b in seen:
                pen.line([seen[a], seen[b]], label_colour(label), line)
        for i, centre in seen.items():
            pen.circle(centre, line + 2, label_colour(i + 1), "black")


def _tag(
    canvas: Image.Image,
    text: str,
    x: float,
    y: float,
    colour: Colour,
    face: Any,
    *,
    above: bool = True,
) -> float:
    """Writes `text` on a patch, above the point if there is room. Returns the patch's height."""
    pen, text, margin = ImageDraw.Draw(canvas), " ".join(text.split()), max(round(face.size / 6), 2)
    left, top, right, bottom = face.getbbox(text)
    width, height = right - left + 2 * margin, bottom - top + 2 * margin
    x, y = max(min(x, canvas.width - width), 0), y - height if above and y >= height else y
    pen.rectangle((x, y, x + width, y + height), fill=colour)
    pen.text((x + margin - left, y + margin - top), text, fill="black", font=face)
    return float(height)


def mark(canvas: Image.Image, boxes: Floats) -> None:
    """Rings each box in red and white, which stands out on any picture and any class's colour."""
    pen, line = ImageDraw.Draw(canvas), max(round((canvas.width * canvas.height) ** 0.5 / 250), 2)
    for box in boxes:
        for grown, colour in ((3, "white"), (2, "red")):
            pen.rectangle(
                (box + grown * line * np.array([-1, -1, 1, 1])).tolist(), outline=colour, width=line
            )


def captioned(picture: Image.Image, text: str) -> Image.Image:
    face = load_font(None, max(picture.width // 32, 11))
    result = Image.new("RGB", (picture.width, picture.height + round(1.6 * face.size)), "white")
    result.paste(picture, (0, result.height - picture.height))
    _tag(result, text, 0, 0, (255, 255, 255), face, above=False)
    return result


def save_picture(picture: Image.Image, output: Output) -> None:
    """As a JPEG or a PNG, by the output's name."""
    notes = PngImagePlugin.PngInfo()
    notes.add_text("Comment", _MARK.text)
    with output.writing() as scratch:
        picture.save(scratch, quality=90, compress_level=1, comment=_MARK.text, pnginfo=notes)


def side_by_side(left: Image.Image, right: Image.Image) -> Image.Image:
    both = Image.new("RGB", (left.width + 8 + right.width, max(left.height, right.height)), "white")
    both.paste(left, (0, 0))
    both.paste(right, (left.width + 8, 0))
    return both


def label_colour(label: int) -> Colour:
    """Light enough to carry black text."""
    red, green, blue = colorsys.hsv_to_rgb(label * _GOLDEN_RATIO % 1, 0.65, 1.0)
    return int(255 * red), int(255 * green), int(255 * blue)


@lru_cache(maxsize=16)
def load_font(path: str | None, size: int) -> Any:
    try:
        return ImageFont.truetype(path or "DejaVuSans.ttf", size)
    except OSError as error:
        if path:
            raise FrcnnError(f"Cannot read the font {path}: {first_line(error)}.") from error
        return ImageFont.load_default(size)  # Pillow's own has Latin letters only.
