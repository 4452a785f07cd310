"""What Pillow does not know of TIFFs: which pages are pictures, and layouts that it misreads."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray


@contextmanager
def opened_tiff(file: IO[bytes]) -> Iterator[list[Any]]:
    """The pages that are pictures: not the thumbnails, overviews and masks that TIFFs also hold."""
    import tifffile

    logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # It logs each odd tag.
    file.seek(0)
    with tifffile.TiffFile(file) as tiff:
        pages: list[Any] = list(tiff.pages)
        yield [page for page in pages if not (page.is_reduced or page.is_mask)] or pages


def is_tiff(file: IO[bytes]) -> bool:
    file.seek(0)
    return file.read(4) in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def pillow_misreads(page: Any) -> bool:
    """Deep bands that lie one after another, and bands that are not said to be colours."""
    if page.samplesperpixel == 1:
        return False
    deep_planes = page.planarconfig == 2 and page.bitspersample > 8
    return deep_planes or page.photometric == 1 or page.samplesperpixel > 4 or _is_odd_rgb(page)


def _is_odd_rgb(page: Any) -> bool:
    """Pillow drops a fourth band that is not alpha, and knows no colours but unsigned ones."""
    return bool(page.photometric == 2 and (0 in page.extrasamples or page.sampleformat != 1))


def read_bands(page: Any) -> NDArray[Any]:
    """The page's (height, width, bands) pixels, as they are stored."""
    if page.dtype not in (np.uint8, np.uint16) or page.samplesperpixel > 4:
        raise ValueError(
            f"it has {page.samplesperpixel} bands of {page.dtype}, so save it with at most 4, of 8 "
            f"or 16 unsigned bits"
        )
    pixels = np.moveaxis(page.asarray(), page.axes.index("S"), -1)
    # Such as 12 bits in 16, which would otherwise be nearly black.
    return np.ascontiguousarray(pixels << (8 * pixels.itemsize - page.bitspersample))
