"""Resizes, normalises and pads on the CPU, as the model's framework does.

torchvision's resize is in float: rounding it to uint8 moves most detections. The GPU's kernel
(`cuda/preprocess.cu`) does the same operations in the same order, and gives the same bits.
"""

import functools

import numpy as np
from numpy.typing import NDArray

from frcnn.core.boxes import Floats
from frcnn.core.spec import Transform
from frcnn.media.images import Frame
from frcnn.runtime.byte_resizes import resize_bytes

Indices = NDArray[np.intp]
_BLOCK = 32  # This many rows at a time stay in the cache.


def gain_and_bias(transform: Transform, white: int) -> tuple[Floats, Floats]:
    """For each channel, the line that takes a pixel's value to the network's input."""
    mean, std = np.array(transform.mean), np.array(transform.std)
    return (1 / (white * std)).astype(np.float32), (-mean / std).astype(np.float32)


def preprocess(frame: Frame, transform: Transform) -> Floats:
    """The network's (channels, H, W) input for `frame`."""
    if transform.filter != "float":
        return _preprocess_bytes(frame, transform)
    pixels = frame.host_pixels()
    height, width = transform.resized(frame.size)
    top, bottom, down = _taps(frame.size[0], height)
    left, right, across = _taps(frame.size[1], width)
    rows = pixels.reshape(len(pixels), -1)
    # Picking a row's values band by band also turns it from interleaved to planar.
    bands = np.array(frame.bands)[:, None]
    left, right = (columns * pixels.shape[2] + bands for columns in (left, right))
    gain, bias = (values[:, None] for values in gain_and_bias(transform, frame.white))

    result = np.zeros((transform.channels, *transform.padded((height, width))), np.float32)
    for start in range(0, height, _BLOCK):
        block = slice(start, min(start + _BLOCK, height))
        tall = _blend(rows, top[block], bottom[block], down[block, None], axis=0)
        resized = _blend(tall, left, right, across, axis=1)
        resized *= gain
        resized += bias
        result[:, block, :width] = resized.transpose(1, 0, 2)
    return result


def _preprocess_bytes(frame: Frame, transform: Transform) -> Floats:
    height, width = size = transform.resized(frame.size)
    resized = resize_bytes(as_bytes(frame), size, transform.filter)
    result = np.zeros((transform.channels, *transform.padded(size)), np.float32)
    for channel, (gain, bias) in enumerate(zip(*gain_and_bias(transform, 255), strict=True)):
        plane = result[channel, :height, :width]
        np.multiply(resized[..., channel], gain, out=plane, dtype=np.float32)
        plane += bias
    return result


def as_bytes(frame: Frame) -> NDArray[np.uint8]:
    """Just the model's channels, as (H, W, channels). 16 bits are rounded to 8."""
    pixels = frame.host_pixels()
    if frame.bands != tuple(range(pixels.shape[2])):
        pixels = np.stack([pixels[..., band] for band in frame.bands], -1)
    if frame.white != 255:
        pixels = (pixels.astype(np.uint32) + 128) // 257
    return np.ascontiguousarray(pixels, np.uint8)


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
