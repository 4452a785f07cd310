"""Generated scenes of washers, nuts and bolts on a conveyor belt: the demo model's world.

`python -m frcnn.datasets.scenes FOLDER` writes a few as JPEGs.
"""

from dataclasses import dataclass
from pathlib import Path

import click
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFilter

CLASS_NAMES = ("washer", "nut", "bolt")
KEYPOINT_NAMES = ("centre", "head", "tip")
_METALS = ((190, 195, 200), (205, 170, 85), (150, 155, 170), (200, 130, 90), (225, 225, 225))
_SPRITE = 128  # Parts are drawn at this size and then scaled, which smooths their edges.


@dataclass(frozen=True)
class Scene:
    """An RGB image, its boxes (float32 xyxy pixels) and their labels, counted from 1.

    `keypoints` (n, 3, 3) are x, y and whether the part has that point: only a bolt has all three.
    """

    image: Image.Image
    boxes: NDArray[np.float32]
    labels: NDArray[np.int64]
    keypoints: NDArray[np.float32]
    parts: tuple[Image.Image, ...]

    @property
    def masks(self) -> NDArray[np.bool_]:
        """(n, height, width): the pixels of each part that no later one hides."""
        owners = Image.new("L", self.image.size)
        corners = self.boxes[:, :2].astype(int).tolist()
        for number, (part, (x, y)) in enumerate(zip(self.parts, corners, strict=True), 1):
            owners.paste(number, (x, y), Image.fromarray(np.asarray(part)[..., 3] >= 128))
        return np.asarray(np.asarray(owners) == np.arange(1, len(self.parts) + 1)[:, None, None])


def make_scene(seed: int, size: tuple[int, int] = (480, 640)) -> Scene:
    """Draw the scene that `seed` stands for, at `size` (height, width)."""
    rng = np.random.default_rng(seed)
    height, width = size
    image = _belt(rng, size)
    boxes: list[tuple[int, int, int, int]] = []
    labels, keypoints, parts = [], [], []
    for _ in range(rng.integers(4, 15)):
        label = int(rng.integers(len(CLASS_NAMES))) + 1
        part, points = _part(rng, CLASS_NAMES[label - 1], min(size))
        x = int(rng.integers(width - part.width))
        y = int(rng.integers(height - part.height))
        box = (x, y, x + part.width, y + part.height)
        if any(_hides(box, other) for other in boxes):
            continue
        shadow = part.getchannel("A").point(lambda alpha: alpha // 2)
        image.paste((0, 0, 0), (x + part.width // 20, y + part.width // 20), shadow)
        image.paste(part, (x, y), part)
        boxes.append(box)
        labels.append(label)
        keypoints.append(points + np.array([x, y, 0]))
        parts.append(part)
    image = image.filter(ImageFilter.GaussianBlur(rng.uniform(0, 0.8)))
    return Scene(
        image,
        np.array(boxes, np.float32),
        np.array(labels, np.int64),
        np.array(keypoints, np.float32),
        tuple(parts),
    )


def made_up_image(seed: int, size: tuple[int, int], channels: int) -> NDArray[np.uint8]:
    """A textured (height, width, channels) image, with few ties among its scores."""
    scene = make_scene(seed).image.resize(size[::-1])
    return np.asarray(scene)[..., [i % 3 for i in range(channels)]]


def _belt(rng: np.random.Generator, size: tuple[int, int]) -> Image.Image:
    height, width = size
    ribs = 6 * np.sin(np.arange(width) / rng.uniform(2, 9))
    light = np.linspace(rng.uniform(-18, 18), rng.uniform(-18, 18), height)[:, None]
    grain = rng.normal(0, 4, size)
    colour = rng.uniform(30, 75) + rng.uniform(-12, 18, 3)
    pixels = (ribs + light + grain)[..., None] + colour
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def _part(
    rng: np.random.Generator, name: str, short_side: int
) -> tuple[Image.Image, NDArray[np.float64]]:
    """An RGBA picture of it, and its keypoints in that picture."""
    metal = np.array(_METALS[rng.integers(len(_METALS))]) * rng.uniform(0.75, 1.05)
    face, edge = (tuple(int(c) for c in metal * shade) for shade in (1.0, 0.6))
    sprite = Image.new("RGBA", (_SPRITE, _SPRITE))
    draw = ImageDraw.Draw(sprite)
    centre = (_SPRITE / 2, _SPRITE / 2)
    if name == "bolt":
        half = int(rng.integers(8, 13))
        draw.rectangle((24, 64 - half, 124, 64 + half), face, edge, 2)
        for x in range(int(rng.integers(40, 70)), 120, 6):
            draw.line((x, 64 - half, x + 3, 64 + half), edge, 2)
        draw.rectangle((4, 64 - 2 * half, 26, 64 + 2 * half), face, edge, 2)
    else:
        hole = rng.uniform(22, 34)
        if name == "nut":
            draw.regular_polygon((*centre, 62), 6, fill=face, outline=edge, width=4)
            draw.circle(centre, hole + 9, outline=edge, width=3)
        else:
            draw.circle(centre, 60, face, edge, 3)
        draw.circle(centre, hole, (0, 0, 0, 0), edge, 3)
    side = int(short_side * rng.uniform(0.09, 0.26) * (1.6 if name == "bolt" else 1))
    degrees = rng.uniform(0, 360)
    sprite = sprite.rotate(degrees, Image.Resampling.BILINEAR)
    sprite = sprite.resize((side, side), Image.Resampling.BILINEAR)
    box = sprite.getbbox()
    assert box
    direction = np.array([np.cos(np.radians(degrees)), -np.sin(np.radians(degrees))])
    points = (centre + np.outer((0, -49, 54), direction)) * side / _SPRITE - box[:2]
    return sprite.crop(box), np.column_stack([points, (True, name == "bolt", name == "bolt")])


def _hides(a: tuple[int, int, int, int], b: tuple[int, int, int, int]) -> bool:
    """Whether the boxes share more than a fifth of the smaller one."""
    width = max(min(a[2], b[2]) - max(a[0], b[0]), 0)
    height = max(min(a[3], b[3]) - max(a[1], b[1]), 0)
    return 5 * width * height > min((x2 - x1) * (y2 - y1) for x1, y1, x2, y2 in (a, b))


@click.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option("--count", default=8, show_default=True)
def main(folder: Path, count: int) -> None:
    """Write scenes that the demo model was not trained on."""
    folder.mkdir(parents=True, exist_ok=True)
    for seed in range(count):
        make_scene(seed).image.save(folder / f"belt-{seed}.jpg", quality=92)


if __name__ == "__main__":
    main()
