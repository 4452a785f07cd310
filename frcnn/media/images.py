"""Turns anything that users call an image into upright pixels."""

import contextlib
import functools
import io
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from frcnn.core.errors import FrcnnError, first_line, install_hint
from frcnn.core.files import StrPath, read_bytes, refuse_special_file
from frcnn.core.spec import Size
from frcnn.media.device_arrays import DeviceArray
from frcnn.media.origins import VIDEO_SUFFIXES
from frcnn.media.tiffs import is_tiff, opened_tiff, pillow_misreads, read_bands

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


@dataclass(frozen=True)
class Page:
    """One of the pictures in a TIFF or an animation, counted from 0."""

    path: StrPath
    index: int


class SeveralPages(FrcnnError):
    def __init__(self, name: object, count: int) -> None:
        super().__init__(
            f"{name} has {count} pages, and this takes one picture: frcnn predict reads them all. "
            f"In Python, open it with Pillow, and seek() to each."
        )
        self.count = count

    def __reduce__(self) -> tuple[object, ...]:
        return FrcnnError, self.args


def load_frame(image: ImageLike, channels: int = 3, *, bgr: bool = False) -> Frame:
    """Decode `image` for a model with that many `channels`. `bgr` applies to arrays alone."""
    if isinstance(image, Frame):
        return image
    if isinstance(image, (*ENCODED, Image.Image, Page)):
        return _from_array(_decode(image, channels), channels, bgr=False)
    if isinstance(image, np.ndarray | DeviceArray):
        return _from_array(image, channels, bgr=bgr)
    if is_tensor(image) and image.device.type == "cpu":
        return _from_array(_from_tensor(image), channels, bgr=bgr)
    cure = " For several images, use predict_batch()." * isinstance(image, list | tuple)
    raise FrcnnError(
        f"Expected a path, encoded bytes, a PIL image or a uint8 array of shape "
        f"(height, width, {channels}), got {type(image).__name__}.{cure}"
    )


class Croppable:
    """An image to cut tiles from. A file stays as Pillow decoded it: a copy would double that."""

    def __init__(self, image: ImageLike, channels: int, *, bgr: bool = False) -> None:
        self._channels, self._orientation = channels, 1
        self._whole: Image.Image | Frame | None = None
        if isinstance(image, (*ENCODED, Image.Image, Page)):
            with _opened(image) as opened:
                if isinstance(opened, Image.Image):
                    opened.load()
                    self._whole, self._orientation = opened, _orientation(opened)
        self._whole = self._whole or load_frame(image, channels, bgr=bgr)
        is_stored_wide = isinstance(self._whole, Image.Image) and self._orientation < 5
        self.size: Size = self._whole.size[::-1] if is_stored_wide else self._whole.size

    def crop(self, x1: int, y1: int, x2: int, y2: int) -> Frame:
        """The box is in the upright image's pixels."""
        whole, (height, width) = self._whole, self.size
        if isinstance(whole, Frame):
            return replace(whole, pixels=whole.pixels[y1:y2, x1:x2])
        assert whole
        swap, flip_x, flip_y = orientation_steps(self._orientation)
        x1, x2 = (width - x2, width - x1) if flip_x else (x1, x2)
        y1, y2 = (height - y2, height - y1) if flip_y else (y1, y2)
        part = whole.crop((y1, x1, y2, x2) if swap else (x1, y1, x2, y2))
        part.info = {key: value for key, value in part.info.items() if key == "transparency"}
        stored = load_frame(part, self._channels)
        return replace(stored, pixels=_upright(stored.host_pixels(), self._orientation))


def _from_tensor(tensor: Any) -> NDArray[Any]:
    """A PyTorch tensor on the CPU: uint8 in either layout, or floats as torchvision has them."""
    values: NDArray[Any] = (
        (tensor.float() if tensor.is_floating_point() else tensor).detach().numpy()
    )
    if values.ndim == 3 and values.shape[0] <= 4 < values.shape[2]:
        values = values.transpose(1, 2, 0)
    if values.dtype != np.float32 or not values.size:
        return values
    if not 0 <= values.min() <= values.max() <= 1.001:
        raise FrcnnError(
            f"Expected a float tensor with values from 0 to 1, got {values.min():.3g} to "
            f"{values.max():.3g}: leave it unnormalised, since the detector does that."
        )
    return np.asarray((values.clip(max=1) * 65535).round(), np.uint16)


def is_tensor(image: ImageLike) -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and torch.is_tensor(image))


def read_header(path: Path | Page) -> tuple[Size, int]:
    """The size that `load_frame` would give, and the EXIF orientation that it would undo."""
    with _opened(path) as image:
        if not isinstance(image, Image.Image):
            size, orientation = (image.imagelength, image.imagewidth), _tiff_orientation(image)
        elif image.format == "TIFF":  # Pillow has turned it already.
            return image.size[::-1], _orientation(image)
        else:
            size, orientation = image.size[::-1], _orientation(image)
    return (size[::-1] if orientation >= 5 else size), orientation


def check_whole(path: Path) -> None:
    """Raise if the file cannot be decoded to its end. For a JPEG, this is quicker than loading."""
    with _opened(path) as image:
        if isinstance(image, Image.Image):
            image.draft(None, (1, 1))
            image.load()
        else:
            read_bands(image)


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
        if not isinstance(image, Image.Image):
            return _upright(read_bands(image), _tiff_orientation(image))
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


def _orientation(image: Image.Image) -> int:
    value = image.getexif().get(ExifTags.Base.Orientation, 1)
    return int(value) if value in range(1, 9) else 1


def _tiff_orientation(page: Any) -> int:
    return int(page.tags.valueof("Orientation", 1))


def orientation_steps(orientation: int) -> tuple[bool, bool, bool]:
    """What makes stored pixels upright: whether to swap the axes, and then to flip x, and y."""
    return orientation >= 5, orientation in (2, 3, 6, 7), orientation in (3, 4, 7, 8)


def _upright(pixels: NDArray[Any], orientation: int) -> NDArray[Any]:
    swap, flip_x, flip_y = orientation_steps(orientation)
    pixels = pixels.swapaxes(0, 1) if swap else pixels
    return np.ascontiguousarray(pixels[:: -1 if flip_y else 1, :: -1 if flip_x else 1])


@contextlib.contextmanager
def _opened(source: ImageLike) -> Iterator[Any]:
    """A PIL image at the right page, or else a page of tifffile's that Pillow would misread."""
    source, index = (source.path, source.index) if isinstance(source, Page) else (source, None)
    is_path = isinstance(source, str | os.PathLike)
    name = source if is_path else "the image"
    _register_heif()
    if is_path:
        refuse_special_file(source)
    try:
        if isinstance(source, Image.Image):
            yield source
            return
        with open(source, "rb") if is_path else io.BytesIO(source) as file:
            seekable = file if file.seekable() else io.BytesIO(file.read())
            with _at_page(seekable, name, index) as image:
                yield image
    except FrcnnError:
        raise
    except UnidentifiedImageError as error:
        if is_path:
            read_bytes(source, 1)
        if is_path and Path(source).suffix.lower() in VIDEO_SUFFIXES:
            raise FrcnnError(f"{name} is a video: use stream(frcnn.read_video(...)).") from error
        heic = "" if _register_heif() else f" For HEIC, {install_hint('heic')}."
        raise FrcnnError(f"Cannot read {name}: it is not in a known image format.{heic}") from error
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise FrcnnError(f"Cannot read {name}: {first_line(error)}.") from error


@contextlib.contextmanager
def _at_page(file: IO[bytes], name: object, index: int | None) -> Iterator[Any]:
    place = index or 0
    if is_tiff(file):
        with opened_tiff(file) as pages:
            if index is None and len(pages) > 1:
                raise SeveralPages(name, len(pages))
            page = pages[place]
            if pillow_misreads(page):
                if page.imagelength * page.imagewidth > MAX_PIXELS:
                    raise ValueError(f"it has more than {MAX_PIXELS:,} pixels")
                yield page
                return
            place = page.index
    with Image.open(file) as image:
        if image.format == "EPS":  # Pillow would hand it to Ghostscript, which runs it.
            raise UnidentifiedImageError
        # The further pictures in a phone's JPEG or HEIC are only previews and depth maps.
        is_animation = image.format in ("GIF", "PNG", "WEBP", "AVIF")
        if index is None and is_animation and getattr(image, "is_animated", False):
            raise SeveralPages(name, image.n_frames)  # type: ignore[attr-defined]
        if place:
            image.seek(place)
        yield image


@functools.cache
def _register_heif() -> bool:
    try:
        import pillow_heif
    except ImportError:
        return False
    pillow_heif.register_heif_opener()
    return True
