"""Measures what each layer reads, and how much the model's answers depend on it."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from frcnn.core.spec import Size
from frcnn.models.faster_rcnn import FasterRCNN
from frcnn.shrinking.raw_answers import Pass, random_projection
from frcnn.shrinking.spaces import Space

_MOST_ROWS = 3072


class Moments:
    """Second moments of the channels that a layer reads, and of their gradients.

    An error of covariance R in those channels costs about trace(gradients @ R).
    """

    def __init__(self, width: int, device: torch.device) -> None:
        self._weighted_values = torch.zeros(width, width, device=device)
        self._weight = 0.0
        self.gradients = torch.zeros(width, width, device=device)

    @property
    def values(self) -> Tensor:
        """With a small ridge, since few images leave wide layers underdetermined."""
        values = self._weighted_values.double() / max(self._weight, 1e-30)
        ridge = 1e-3 * values.diagonal() + 1e-5 * values.diagonal().mean() + 1e-20
        return values + ridge.diag()

    def add(self, values: Tensor, gradients: Tensor) -> None:
        width = len(self.gradients)
        values, gradients = (
            x.reshape(len(x), width, -1).transpose(1, 2).flatten(0, 1) for x in (values, gradients)
        )
        # Cells count as much as the answers depend on them, but none counts for nothing.
        energy = gradients.square().sum(1)
        weights = energy + energy.mean()
        if not weights.sum() > 0:
            return
        self._weight += float(weights.sum())
        share = torch.ones_like(weights)
        if len(weights) > _MOST_ROWS:
            rows = torch.multinomial(weights, _MOST_ROWS, replacement=True)
            share = weights.sum() / weights[rows] / _MOST_ROWS
            values, gradients, weights = values[rows], gradients[rows], weights[rows]
        self._weighted_values.addmm_(values.T * (weights * share), values)
        self.gradients.addmm_(gradients.T * share, gradients)


def measure_moments(
    model: FasterRCNN, spaces: Sequence[Space], images: Iterable[tuple[Tensor, Size]]
) -> dict[str, Moments]:
    """For each layer that reads one of `spaces`. Memory does not grow with the images."""
    device = next(model.parameters()).device
    moments = {name: Moments(space.width, device) for space in spaces for name in space.readers}

    def watch(own: Moments, layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        values = inputs[0].detach()
        view = inputs[0].view_as(values)  # Its gradient is this layer's alone.
        if view.requires_grad:  # A cascade also runs once just to move its boxes.
            view.register_hook(lambda gradients: own.add(values, gradients))
        return view

    with ExitStack() as hooks, torch.enable_grad():
        for name, own in moments.items():
            layer = model.get_submodule(name)
            hooks.enter_context(layer.register_forward_pre_hook(partial(watch, own)))
        for image, size in images:
            run = Pass(model, image.requires_grad_(), size)
            torch.autograd.grad(random_projection(run.finish(run.proposals())), image)
    return moments
