"""Chooses what a run starts from: its model, and the images that it trains and validates on."""

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from frcnn.core.errors import FrcnnError
from frcnn.core.settings import Overrides, Settings
from frcnn.datasets import Dataset, load_dataset, split_names
from frcnn.datasets.labels import Reading
from frcnn.models.build import without_maps
from frcnn.models.faster_rcnn import FasterRCNN
from frcnn.sources.presets import DEFAULT_BACKBONE
from frcnn.sources.pretrained import new_model, with_new_predictor
from frcnn.sources.round_trip import as_checkpoint_would_load

log = logging.getLogger(__name__)
_ENOUGH_TO_HOLD_OUT = 20


def choose_splits(
    path: Path,
    split: str | None,
    validation: str | None,
    reading: Reading,
    seed: int,
    validation_images: Path | None = None,
) -> tuple[Dataset, Dataset | None]:
    """`validation` is a split or another dataset. By default it is a split that shares no image
    with the training one, or else a tenth of the images, held out."""
    known = split_names(path)
    split = split or next((name for name in ("train", "trainval") if name in known), None)
    training = load_dataset(path, split, reading)
    if validation_images:
        reading = replace(reading, images=validation_images)
    if validation and validation not in known and Path(validation).exists():
        return training, _other_dataset(Path(validation), training, reading, validation_images)
    if validation:
        return training, load_dataset(path, validation, reading)
    seen = {sample.path for sample in training.samples}
    for name in ("val", "valid", "test"):
        if name in known and name != split and (name, split) != ("val", "trainval"):
            other = load_dataset(path, name, reading)
            if seen.isdisjoint(sample.path for sample in other.samples):
                log.info("Validating on the '%s' split.", name)
                return training, other
    if len(training) < _ENOUGH_TO_HOLD_OUT:
        return training, None
    held_out, rest = training.split(min(len(training) // 10, 500), seed)
    log.info("Validating on %d images, held out at random.", len(held_out))
    return rest, held_out


def _other_dataset(path: Path, training: Dataset, reading: Reading, images: Path | None) -> Dataset:
    """--images is for the training set. Another may share the folder, but not the very files."""
    if images or not reading.images or path.resolve() in map(Path.resolve, training.label_files):
        return load_dataset(path, None, reading)
    with contextlib.suppress(FrcnnError):
        return load_dataset(path, None, replace(reading, images=None))
    other, seen = load_dataset(path, None, reading), {sample.path for sample in training.samples}
    if shared := [sample.path for sample in other.samples if sample.path in seen]:
        raise FrcnnError(
            f"{path} would be given {shared[0]}, a training image: name the folder of its own "
            f"images with --val-images."
        )
    return other


def class_names_of(training: Dataset, validation: Dataset | None) -> list[str]:
    """Names that differ only in case are one class."""
    spellings: dict[str, str] = {}
    for name in (*training.class_names, *(validation.class_names if validation else ())):
        spellings.setdefault(name.casefold(), name)
    return list(spellings.values())


def start_model(
    class_names: Sequence[str],
    *,
    backbone: str = DEFAULT_BACKBONE,
    backbone_weights: str | None = None,
    overrides: Overrides | None = None,
    init: FasterRCNN | None = None,
    seed: int = 0,
) -> FasterRCNN:
    """A model to train: on a pretrained backbone, or a copy of `init` with a new predictor."""
    torch.manual_seed(seed)
    settings = init.design.settings if init else Settings(**overrides or {})
    if settings.drop_levels:
        raise FrcnnError("--drop-levels is for export: train with every level.")
    if init is None:
        return new_model(backbone, class_names, settings, backbone_weights)
    if init.layers.box_stages:
        raise FrcnnError("frcnn does not train a Cascade R-CNN: train it in its own framework.")
    if init.spec.has_maps:
        log.info("frcnn trains boxes only, so the mask or keypoint head of --init is left out.")
        init = without_maps(init)
    rebuilt = as_checkpoint_would_load(init)
    if rebuilt is None:
        raise FrcnnError(
            "--init needs a model that a checkpoint can describe: a ResNet or MobileNet with "
            "torchvision's heads. Train this one with your own script, and export file.py:function."
        )
    return with_new_predictor(rebuilt, class_names)
