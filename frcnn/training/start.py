"""Chooses what a run starts from: its model, and the images that it trains and validates on."""

import contextlib
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor

from frcnn.core.errors import FrcnnError
from frcnn.datasets import Dataset, load_dataset, split_names
from frcnn.models.faster_rcnn import FasterRCNN
from frcnn.models.freeze import blank_inputs
from frcnn.models.settings import Settings, read_settings
from frcnn.sources.checkpoints import PREDICTOR, Checkpoint, boxes_only
from frcnn.sources.from_torchvision import from_torchvision
from frcnn.sources.pretrained import new_model
from frcnn.sources.rebuild import rebuild

log = logging.getLogger(__name__)
_ENOUGH_TO_HOLD_OUT = 20


def choose_splits(
    path: Path, split: str | None, validation: str | None, images: Path | None, seed: int
) -> tuple[Dataset, Dataset | None]:
    """`validation` is a split or another dataset. By default it is a split that shares no image
    with the training one, or else a tenth of the images, held out."""
    known = split_names(path) if path.is_dir() else []
    split = split or next((name for name in ("train", "trainval") if name in known), None)
    training = load_dataset(path, split, images)
    if validation:
        is_dataset = validation not in known and Path(validation).exists()
        if is_dataset:
            return training, load_dataset(validation, None, images)
        return training, load_dataset(path, validation, images)
    seen = {sample.path for sample in training.samples}
    for name in ("val", "valid", "test"):
        if name in known and name != split and (name, split) != ("val", "trainval"):
            other = load_dataset(path, name, images)
            if seen.isdisjoint(sample.path for sample in other.samples):
                log.info("Validating on the '%s' split.", name)
                return training, other
    if len(training) < _ENOUGH_TO_HOLD_OUT:
        return training, None
    held_out, rest = training.split(min(len(training) // 10, 500), seed)
    log.info("Validating on %d images, held out at random.", len(held_out))
    return rest, held_out


def start_model(
    class_names: Sequence[str],
    *,
    backbone: str = "resnet18",
    backbone_weights: str | None = None,
    settings: Settings | None = None,
    init: Any = None,
    seed: int = 0,
) -> Any:
    """A torchvision model to train: on a pretrained backbone, or `init` with a new predictor."""
    torch.manual_seed(seed)
    if settings and settings.drop_levels:
        raise FrcnnError("--drop-levels is for export: train with every level.")
    if init is None:
        return new_model(backbone, len(class_names), settings or Settings(), backbone_weights)
    model = _as_checkpoint_would_load(init)
    features = model.state_dict()[PREDICTOR].shape[1]
    model.roi_heads.box_predictor = FastRCNNPredictor(features, len(class_names) + 1)
    return model


def _as_checkpoint_would_load(model: Any) -> Any:
    """Better to learn now than after training that a checkpoint cannot describe this model."""
    original = from_torchvision(model)
    checkpoint = Checkpoint(boxes_only(model.state_dict()), None, read_settings(model), Settings())
    with contextlib.suppress(FrcnnError):
        rebuilt = rebuild(Path("The model"), checkpoint, Settings())
        if _same(from_torchvision(rebuilt), original):
            return rebuilt
    raise FrcnnError(
        "--init needs a model that a checkpoint can describe: a ResNet or MobileNet with "
        "torchvision's heads. Train this one with your own script, and export file.py:function."
    )


def _same(a: FasterRCNN, b: FasterRCNN) -> bool:
    def settings(model: FasterRCNN) -> tuple[Any, ...]:
        rpn, heads = model.rpn, model.roi_heads
        anchors = rpn.anchors.cell_anchors.tolist()
        return model.spec, anchors, rpn.coder, heads.coder, heads.pool.pooling

    if settings(a) != settings(b):
        return False
    inputs = blank_inputs(a.spec, 1, a.spec.typical_input_size())
    inputs[0].normal_()
    first, second = (model(*inputs).objectness for model in (a, b))
    return bool((first - second).abs().max() <= 1e-3 * second.abs().max())
