"""Reads detectron2's and MMDetection's checkpoints, with neither installed and nothing run.

Each framework has a module that names its tensors, and one that reads its config. What comes out is
a `Checkpoint` with torchvision's names, every setting, and the framework's `Conventions`.
"""

from pathlib import Path
from typing import Any

from frcnn.core.errors import FrcnnError
from frcnn.sources.checkpoints import Checkpoint, Weights
from frcnn.sources.frameworks import detectron2, mmdetection
from frcnn.sources.unpickle import as_tensor

_USUAL_KEYS = ("model", "state_dict")


def read_other_framework(
    path: Path, content: Any, config: Path | None, key: str | None, *, boxes_only: bool
) -> Checkpoint | None:
    """None unless the `content` of the file at `path` is from one of the two."""
    if not isinstance(content, dict):
        return None
    for place in (key, *_USUAL_KEYS, None) if key else (*_USUAL_KEYS, None):
        weights = _tensors(content.get(place) if place else content)
        for framework in (detectron2, mmdetection):
            if any(name.startswith(framework.OWN_PREFIXES) for name in weights):
                if key not in (None, place):
                    raise FrcnnError(
                        f"{path} has its weights under {place!r}, and none under {key!r}."
                    )
                checkpoint: Checkpoint = framework.read(path, content, weights, config, boxes_only)
                return checkpoint
    if "blobs" in content or "conv1_w" in content:
        raise FrcnnError(
            f"{path} is in Caffe2's format: load it in detectron2, and save it with "
            f"DetectionCheckpointer(model, save_dir='.').save('model')."
        )
    return None


def _tensors(values: Any) -> Weights:
    items = values.items() if isinstance(values, dict) else ()
    tensors = ((name, as_tensor(value)) for name, value in items if isinstance(name, str))
    return {name.removeprefix("module."): x for name, x in tensors if x is not None}
