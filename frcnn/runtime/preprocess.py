"""Resizes, normalises and pads on the CPU, as torchvision does.

The resize is in float: rounding it to uint8 moves most detections. The GPU's kernel
(`cuda/preprocess.cu`) does the same operations in the same order, and gives the same bits.
"""

import functools

import numpy as np
from numpy.typing import NDArray

from frcnn.runtime.boxes import Floats
from frcnn.runtime.images import Frame
from frcnn.runtime.spec import Transform

Indices = NDArray[np.intp]


def gain_and_bias(transform: Transform, white: int) -> tuple[Floats, Floats]:
    """For each channel, the line that takes a pixel's value to the network's input."""
    mean, std = np.array(transform.mean), np.array(transform.std)
    return (1 / (white * std)).astype(np.float32), (-mean / std).astype(np.float32)


def preprocess(frame: Frame, transform: Transform) -> Floats:
    """The network's (channels, H, W) input for `frame`."""
    pixels = frame.host_pixels()
    height, width = transform.resized(frame.size)
    top, bottom, down = _taps(frame.size[0], height)
    left, right, across = _taps(frame.size[1], width)
    if frame.size[0] > 2 * height:  # Most rows of a large image are never read.
        pixels = pixels[np.concatenate([top, bottom])]
        top, bottom = np.arange(2 * height).reshape(2, height)
    count = pixels.shape[2]
    rows = pixels.reshape(len(pixels), -1)

    result = np.zeros((transform.channels, *transform.padded((height, width))), np.float32)
    lines = zip(frame.bands, *gain_and_bias(transform, frame.white), strict=True)
    for plane, (band, gain, bias) in zip(result, lines, strict=True):
        wide = _blend(rows, left * count + band, right * count + band, across, axis=1)
        wide *= gain
        wide += bias
        plane[:height, :width] = _blend(wide, top, bottom, down[:, None], axis=0)
    return result


@functools.lru_cache(maxsize=64)
def _taps(old: int, new: int) -> tuple[Indices, Indices, Floats]:
    """For each new pixel along an axis, the two old ones around it and the second's weight."""
    half = np.float32(0.5)
    scale = np.float32(old) / np.float32(new)
    at = np.maximum(scale * (np.arange(new, dtype=np.float32) + half) - half, 0)
    first = np.minimum(at.astype(np.intp), old - 1)
    return first, np.minimum(first + 1, old - 1), at - first.astype(np.float32)


def _blend(
    values: NDArray[np.generic], first: Indices, second: Indices, weight: Floats, axis: int
) -> Floats:
    # mode="clip" only spares NumPy its bounds check.
    a = values.take(first, axis, mode="clip").astype(np.float32, copy=False)
    b = values.take(second, axis, mode="clip").astype(np.float32, copy=False)
    b -= a
    b *= weight
    b += a
    return b
