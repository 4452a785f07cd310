"""Finds out before a long run, and not after it, whether a checkpoint can describe a model."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from frcnn.core.errors import FrcnnError
from frcnn.models.faster_rcnn import FasterRCNN
from frcnn.models.freeze import blank_inputs
from frcnn.sources.checkpoints import Configuration, boxes_only, own_checkpoint
from frcnn.sources.rebuild import rebuild


def as_checkpoint_would_load(model: FasterRCNN) -> FasterRCNN | None:
    """A copy, made from the model's tensors and settings alone. None if that would differ."""
    checkpoint = own_checkpoint(boxes_only(model.state_dict()), Configuration.of(model))
    with suppress(FrcnnError):
        rebuilt = rebuild(Path("The model"), checkpoint, {})
        if _same(rebuilt, model):
            return rebuilt
    return None


def _same(a: FasterRCNN, b: FasterRCNN) -> bool:
    def settings(model: FasterRCNN) -> tuple[Any, ...]:
        rpn, heads = model.rpn, model.roi_heads
        anchors = rpn.anchors.cell_anchors.tolist()
        return model.spec, anchors, rpn.coder, heads.coder, heads.pool.pooling

    if settings(a) != settings(b):
        return False
    inputs = blank_inputs(a, 1)
    inputs[0].normal_()
    first, second = (model(*inputs).objectness for model in (a, b))
    return bool((first - second).abs().max() <= 1e-3 * second.abs().max())
