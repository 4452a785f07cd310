"""Turns anything that users call an image into upright pixels."""

import contextlib
import functools
import io
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from frcnn.core.errors import FrcnnError, first_line, install_hint
from frcnn.core.files import read_bytes
from frcnn.core.spec import Size
from frcnn.media.device_arrays import DeviceArray

ImageLike = Any
"""A path, encoded bytes, a PIL image, or a (height, width, bands) array on the host or a GPU."""
ENCODED = (str, os.PathLike, bytes, bytearray, memoryview)
MAX_PIXELS = 178_956_970
"""Pillow's own limit, which it applies before it decodes."""


@dataclass(frozen=True)
class Frame:
    """Pixels of shape (height, width) or (height, width, bands), as uint8 or uint16.

    The model's channel i is band `bands[i]`. That covers BGR, grey and alpha with no copy.
    """

    pixels: NDArray[Any] | DeviceArray
    bands: tuple[int, ...]

    @property
    def size(self) -> Size:
        return self.pixels.shape[0], self.pixels.shape[1]

    @property
    def white(self) -> int:
        return 255 if self.pixels.dtype == "uint8" else 65535

    def host_pixels(self) -> NDArray[Any]:
        """The pixels as (height, width, bands)."""
        assert isinstance(self.pixels, np.ndarray), "Only a GPU backend borrows arrays on a GPU."
        return np.atleast_3d(self.pixels)

    def to_pil(self) -> Image.Image:
        """An 8-bit RGB copy, to draw on."""
        bands = self.bands[:3] if len(self.bands) >= 3 else self.bands[:1] * 3
        pixels = self.host_pixels()[..., bands] // (self.white // 255)
        return Image.fromarray(np.ascontiguousarray(pixels, np.uint8))


def load_frame(image: ImageLike, channels: int = 3, *, bgr: bool = False) -> Frame:
    """Decode `image` for a model with that many `channels`. `bgr` applies to arrays alone."""
    if isinstance(image, Frame):
        return image
    if isinstance(image, (*ENCODED, Image.Image)):
        return _from_array(_decode(image, channels), channels, bgr=False)
    if isinstance(image, np.ndarray | DeviceArray):
        return _from_array(image, channels, bgr=bgr)
    raise FrcnnError(
        f"Expected a path, encoded bytes, a PIL image or a uint8 array of shape "
        f"(height, width, {channels}), got {type(image).__name__}."
    )


def read_header(path: os.PathLike[str]) -> tuple[Size, bool]:
    """The size that `load_frame` would give, and whether EXIF turns the image on its side."""
    with _opened(path) as image:
        # Pillow turns a TIFF itself.
        turned = image.format != "TIFF" and _orientation(image) in (5, 6, 7, 8)
        return (image.size if turned else image.size[::-1]), turned


def _from_array(pixels: NDArray[Any] | DeviceArray, channels: int, *, bgr: bool) -> Frame:
    shape = pixels.shape
    count = shape[2] if len(shape) == 3 else 1
    if str(pixels.dtype) not in ("uint8", "uint16") or len(shape) not in (2, 3) or count > 4:
        raise FrcnnError(
            f"Expected a uint8 array of shape (height, width, {channels}), with values from 0 to "
            f"255, got {pixels.dtype} of shape {shape}."
        )
    if 0 in shape or shape[0] * shape[1] > MAX_PIXELS:
        raise FrcnnError(f"Expected an image of 1 to {MAX_PIXELS:,} pixels, got shape {shape}.")
    order = (2, 1, 0, 3) if bgr and count >= 3 else (0, 1, 2, 3)
    if count == channels or (count, channels) == (4, 3):
        return Frame(pixels, order[:channels])
    if count <= 2 and channels in (1, 3):
        return Frame(pixels, (0,) * channels)
    if channels == 1 and isinstance(pixels, np.ndarray) and pixels.dtype == np.uint8:
        return Frame(_decode(Image.fromarray(pixels[..., order[:3]]), 1), (0,))
    raise FrcnnError(f"The model takes {channels} channels, and the image has {count}.")


def _decode(source: ImageLike, channels: int) -> NDArray[Any]:
    with _opened(source) as image:
        image.load()
        if _orientation(image) != 1:
            image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I") or image.mode == "F":
            # Pillow's conversion to 8 bits would clip these, and not scale them.
            pixels = np.asarray(image)
            if image.mode == "F" or pixels.min() < 0 or pixels.max() > 65535:
                raise ValueError("its pixels are floats or 32-bit, so save it with 8 or 16 bits")
            return pixels.astype(np.uint16)
        if image.mode in ("P", "PA"):
            image = image.convert("RGBA" if image.has_transparency_data else "RGB")
        if channels == 1:
            return np.asarray(image.convert("L"))
        as_stored = ("L", "LA", "RGB", "RGBA", *(["CMYK"] if channels == 4 else []))
        return np.asarray(image if image.mode in as_stored else image.convert("RGB"))


def _orientation(image: Image.Image) -> Any:
    return image.getexif().get(ExifTags.Base.Orientation, 1)


@contextlib.contextmanager
def _opened(source: ImageLike) -> Iterator[Image.Image]:
    is_path = isinstance(source, str | os.PathLike)
    name = source if is_path else "the image"
    _register_heif()
    try:
        if isinstance(source, Image.Image):
            yield source
            return
        with Image.open(source if is_path else io.BytesIO(source)) as image:
            if image.format == "EPS":  # Pillow would hand it to Ghostscript, which runs it.
                raise UnidentifiedImageError
            yield image
    except UnidentifiedImageError as error:
        if is_path:
            read_bytes(source, 1)
        heic = "" if _register_heif() else f" For HEIC, {install_hint('heic')}."
        raise FrcnnError(f"Cannot read {name}: it is not in a known image format.{heic}") from error
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise FrcnnError(f"Cannot read {name}: {first_line(error)}.") from error


@functools.cache
def _register_heif() -> bool:
    try:
        import pillow_heif
    except ImportError:
        return False
    pillow_heif.register_heif_opener()
    return True
