"""Faster R-CNN from PyTorch to ONNX and TensorRT. Importing this never imports torch."""

import importlib
from typing import TYPE_CHECKING, Any

from frcnn.core.errors import FrcnnError
from frcnn.core.version import __version__ as __version__

if TYPE_CHECKING:
    from frcnn.core.detections import Detections
    from frcnn.media.drawing import draw
    from frcnn.media.live import read_video
    from frcnn.runtime.detector import Detector

__all__ = ["Detections", "Detector", "FrcnnError", "draw", "read_video"]
_HOMES = {
    "Detections": "frcnn.core.detections",
    "Detector": "frcnn.runtime.detector",
    "draw": "frcnn.media.drawing",
    "read_video": "frcnn.media.live",
}


def __getattr__(name: str) -> Any:
    # On first use, so that `frcnn --help` does not wait for NumPy.
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'frcnn' has no attribute {name!r}")
