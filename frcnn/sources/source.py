"""A model of ours, with the framework's own code to compare it with."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import nn

from frcnn.core.errors import FrcnnError
from frcnn.core.settings import Overrides
from frcnn.models.build import build_model, with_settings
from frcnn.models.faster_rcnn import FasterRCNN
from frcnn.sources.from_torchvision import private_copy, read_design, read_layers
from frcnn.sources.own_reference import OwnReference
from frcnn.sources.reference import Reference, TorchvisionReference
from frcnn.sources.to_torchvision import to_torchvision
from frcnn.sources.wrappers import unwrap

NO_PROOF = (
    "frcnn compares with a model rebuilt from these same settings, which cannot show that they are "
    "right. For proof, save some detections where the model was trained (see Checkpoints in the "
    "manual), and run: frcnn verify ANSWERS MODEL IMAGES"
)
NOT_INSTALLED = (
    "frcnn compares with its own PyTorch model, since it does not run the framework that trained "
    "this one. For proof, take the results file that the framework's evaluator wrote, and run: "
    "frcnn verify RESULTS MODEL IMAGES --dataset ANNOTATIONS"
)


@dataclass(frozen=True)
class Source:
    """With `is_guessed`, the reference has only the settings that the user gave for a
    checkpoint."""

    model: FasterRCNN
    reference: Reference
    is_guessed: bool = False

    @property
    def caution(self) -> str | None:
        """Why a match with the reference is no proof."""
        if self.is_guessed:
            return NO_PROOF
        is_as_trained = not self.model.design.original_shapes
        return NOT_INSTALLED if isinstance(self.reference, OwnReference) and is_as_trained else None

    def with_settings(self, overrides: Overrides) -> "Source":
        if not overrides:
            return self
        return replace(from_model(with_settings(self.model, overrides)), is_guessed=self.is_guessed)


def from_model(model: FasterRCNN) -> Source:
    """Where it can be, the reference is torchvision's code around the same layers."""
    if model.design.conventions.torchvision_can_follow:
        return Source(model, TorchvisionReference(to_torchvision(model), model.spec))
    return Source(model, OwnReference(model))


def from_torchvision(
    model: nn.Module,
    class_names: Sequence[str] | None = None,
    overrides: Overrides | None = None,
    *,
    boxes_only: bool = False,
) -> Source:
    """`model` is copied. With no `overrides`, that copy is the reference, just as it is."""
    if isinstance(class_names, str):
        raise FrcnnError(f"Expected a list of class names, got one string: {class_names!r:.40}.")
    theirs = private_copy(unwrap(model), boxes_only=boxes_only)
    names = None if class_names is None else tuple(class_names)
    design = replace(read_design(theirs), class_names=names).with_settings(overrides or {})
    ours = build_model(read_layers(theirs), design)
    return from_model(ours) if overrides else Source(ours, TorchvisionReference(theirs, ours.spec))
