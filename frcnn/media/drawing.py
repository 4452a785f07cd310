"""Draws boxes and their labels on an image."""

import colorsys
from functools import lru_cache
from typing import Any

from PIL import Image, ImageDraw, ImageFont, PngImagePlugin

from frcnn.core.detections import Detections
from frcnn.core.errors import FrcnnError, first_line
from frcnn.core.outputs import Kind, Mark, Output
from frcnn.media.images import ImageLike, load_frame

CONFIDENT = 0.5
_MARK = Mark("Picture drawn by frcnn")
PICTURE = Kind("a picture that frcnn drew", _MARK)
_GOLDEN_RATIO = 0.618034  # Stepping the hue by this keeps neighbouring labels far apart.


def draw(
    image: ImageLike, found: Detections, *, label_from: float = CONFIDENT, font: str | None = None
) -> Image.Image:
    """An upright RGB copy of `image` with its detections.

    Those that score under `label_from` are faint and unlabelled. `font` is a TrueType file.
    """
    canvas = load_frame(image).to_pil()
    pen = ImageDraw.Draw(canvas, "RGBA")
    side = (canvas.width * canvas.height) ** 0.5
    line = max(round(side / 300), 1)
    face = load_font(font, max(round(side / 42), 11))
    # Weakest first, so that the strongest end up on top.
    rows = zip(found.boxes.tolist(), found.scores.tolist(), found.labels, found.names, strict=True)
    for box, score, label, name in reversed(list(rows)):
        colour = label_colour(int(label))
        if score < label_from:
            pen.rectangle(box, outline=(*colour, int(255 * score)), width=max(line // 2, 1))
            continue
        pen.rectangle(box, outline=colour, width=line)
        text = " ".join(f"{name} {score:.2f}".split())
        left, top, right, bottom = face.getbbox(text)
        width, height = right - left + 4 * line, bottom - top + 4 * line
        x = max(min(box[0], canvas.width - width), 0)
        y = box[1] - height if box[1] >= height else box[1]
        pen.rectangle((x, y, x + width, y + height), fill=colour)
        pen.text((x + 2 * line - left, y + 2 * line - top), text, fill="black", font=face)
    return canvas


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


def label_colour(label: int) -> tuple[int, int, int]:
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
