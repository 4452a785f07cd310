"""Takes a torchvision detector out of its wrapper, where that cannot change the results."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN

from frcnn.core.errors import FrcnnError


def unwrap(model: object) -> object:
    """What is not a wrapper around one detector comes back as it is."""
    if isinstance(model, GeneralizedRCNN) or not isinstance(model, nn.Module):
        return model
    inside = [name for name, part in model.named_modules() if isinstance(part, GeneralizedRCNN)]
    if not inside:
        return model
    holders = {name.partition(".")[0] for name in inside}
    if len(holders) == 1 and _only_passes_on(model, holder := min(holders)):
        return unwrap(model.get_submodule(holder))
    attributes = " or ".join(f"`.{name}`" for name in inside)
    raise FrcnnError(
        f"The model is a {type(model).__name__}, which may do more than call the Faster R-CNN "
        f"inside it. If it does not, return its {attributes}."
    )


def _only_passes_on(wrapper: nn.Module, name: str) -> bool:
    """Whether it hands its images to the part `name` untouched, and its detections back."""
    is_parallel = isinstance(wrapper, nn.DataParallel | nn.parallel.DistributedDataParallel)
    if is_parallel or name == "_orig_mod":  # That is where torch.compile keeps the original.
        return True
    images, listener = [torch.rand(3, 32, 32)], _Listener()
    before = copy.deepcopy((images, listener.answer))
    part, was_training = wrapper.get_submodule(name), wrapper.training
    try:
        setattr(wrapper, name, listener)
        wrapper.training = False
        answer = wrapper(list(images))
        torch.testing.assert_close((listener.images, answer), before, rtol=0, atol=0)
    except Exception:
        return False
    finally:
        setattr(wrapper, name, part)
        wrapper.training = was_training
    # Values that happen to pass a filter would be equal too, but they would be new tensors.
    same = (answer[0][key] is value for key, value in listener.answer[0].items())
    return listener.images[0] is images[0] and all(same)


class _Listener(nn.Module):
    """Stands in for the detector."""

    def __init__(self) -> None:
        super().__init__()
        self.images: Sequence[Tensor] = []
        self.answer = [
            {"boxes": torch.rand(2, 4), "scores": torch.rand(2), "labels": torch.ones(2).long()}
        ]

    def forward(self, images: Sequence[Tensor], targets: None = None) -> list[dict[str, Tensor]]:
        self.images = list(images)
        return [dict(self.answer[0])]
