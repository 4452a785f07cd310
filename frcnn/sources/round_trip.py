"""Finds out before a long run, and not after it, whether a checkpoint can describe a model."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from frcnn.core.errors import FrcnnError
from frcnn.models.design import stage
from frcnn.models.faster_rcnn import FasterRCNN
from frcnn.models.freeze import blank_inputs
from frcnn.sources.checkpoints import Configuration, own_checkpoint, under_todays_names
from frcnn.sources.rebuild import rebuild


def as_checkpoint_would_load(model: FasterRCNN) -> FasterRCNN | None:
    """A copy, made from the model's tensors and settings alone. None if that would differ."""
    checkpoint = own_checkpoint(under_todays_names(model.state_dict()), Configuration.of(model))
    with suppress(FrcnnError):
        rebuilt = rebuild(Path("The model"), checkpoint, {})
        if _same(rebuilt, model):
            return rebuilt
    return None


def _same(a: FasterRCNN, b: FasterRCNN) -> bool:
    def settings(model: FasterRCNN) -> tuple[Any, ...]:
        rpn, heads = model.rpn, model.roi_heads
        anchors = rpn.anchors.cell_anchors.tolist()
        return model.spec, anchors, [pool.pooling for pool in heads.pools()]

    if settings(a) != settings(b):
        return False
    inputs = blank_inputs(a, 1)
    inputs[0].normal_()
    pairs = [(a(*inputs).objectness, b(*inputs).objectness)]
    for kind in a.layers.map_kinds:  # Tensors say nothing of a dilation, for one.
        channels = a.features(inputs[0])[0].shape[1]
        pooled = inputs[0].new_empty(1, channels, *a.design.pool_rule(kind).size).normal_()
        first, second = (stage(*model.roi_heads.stages(kind)[-1]) for model in (a, b))
        pairs.append((first(pooled), second(pooled)))
    return all((x - y).abs().max() <= 1e-3 * y.abs().max() for x, y in pairs)
