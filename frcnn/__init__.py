"""Faster R-CNN from PyTorch to ONNX and TensorRT. Importing this never imports torch."""

import importlib
from typing import TYPE_CHECKING, Any

from frcnn.runtime.errors import FrcnnError

if TYPE_CHECKING:
    from frcnn.runtime.detections import Detections
    from frcnn.runtime.detector import Detector

__all__ = ["Detections", "Detector", "FrcnnError"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    # On first use, so that `frcnn --help` does not wait for NumPy.
    if name in __all__:
        return getattr(importlib.import_module(f"frcnn.runtime.{name.lower()}"), name)
    raise AttributeError(f"module 'frcnn' has no attribute {name!r}")
