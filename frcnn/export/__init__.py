"""From a torchvision model to an ONNX file, and from there to a TensorRT engine."""

from typing import TYPE_CHECKING, Any

from frcnn.core.errors import require
from frcnn.export.engine import build_engine

if TYPE_CHECKING:
    from frcnn.export.onnx_file import export_onnx

__all__ = ["build_engine", "export_onnx"]


def __getattr__(name: str) -> Any:
    # On first use, so that building an engine needs no torch.
    if name == "export_onnx":
        return require("frcnn.export.onnx_file", "export").export_onnx
    raise AttributeError(f"module 'frcnn.export' has no attribute {name!r}")
