"""Narrows a model in closed form, to a budget of multiply-adds.

A linear space can take any basis, so it keeps its best directions. Any other keeps its best
channels. Either way, each layer that reads the space rebuilds the rest by least squares.
"""

import copy
import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from frcnn.models.build import build_model
from frcnn.models.faster_rcnn import FasterRCNN
from frcnn.models.resizing import set_tensors
from frcnn.shrinking.budget import share_budget
from frcnn.shrinking.moments import Moments
from frcnn.shrinking.spaces import Space

_STEP = 16
"""Widths are multiples of this: vector units and tensor cores waste the rest of a block."""


class _Options(NamedTuple):
    """`basis` has orthonormal rows, the most useful first. Keeping n of them costs `losses[n]`."""

    basis: Tensor
    losses: dict[int, float]


@torch.no_grad()
def narrow(
    model: FasterRCNN, spaces: Sequence[Space], moments: Mapping[str, Moments], budget: float
) -> FasterRCNN:
    """A narrower copy of `model`, whose batch norms must be folded."""
    options = {
        space: (_best_directions if space.is_linear else _best_channels)(
            space, [moments[name] for name in space.readers]
        )
        for space in spaces
    }
    widths = share_budget(model, {space: own.losses for space, own in options.items()}, budget)
    result = copy.deepcopy(model)
    for space, width in widths.items():
        if width < space.width:
            _narrow_space(result, space, _encoder(space, options[space].basis[:width]), moments)
    return build_model(result.layers, result.design)


def possible_widths(space: Space) -> list[int]:
    step = math.lcm(_STEP, space.groups)
    return [*range(step, space.width, step), space.width]


def _best_directions(space: Space, readers: Sequence[Moments]) -> _Options:
    importance = [float((x.gradients.double() * x.values).sum()) + 1e-30 for x in readers]
    values = torch.stack([x.values * w for x, w in zip(readers, importance, strict=True)]).sum(0)
    gradients = torch.stack([x.gradients.double() for x in readers]).sum(0)
    scales, axes = torch.linalg.eigh(gradients)
    root = axes * (scales.clamp(min=0) + 0.01 * scales.mean() + 1e-30).sqrt() @ axes.T
    directions = torch.linalg.eigh(root @ values @ root).eigenvectors.flip(1)
    basis = torch.linalg.qr(root @ directions).Q.T
    losses = dict.fromkeys(possible_widths(space), 0.0)
    for reader in readers:
        # Column i of this factor is what direction i explains, once the earlier ones are known.
        factor = basis.T @ torch.linalg.cholesky(basis @ reader.values @ basis.T)
        explained = (reader.gradients.double() @ factor * factor).sum(0)
        for width in losses:
            losses[width] += float(explained[width:].sum())
    return _Options(basis, losses)


def _best_channels(space: Space, readers: Sequence[Moments]) -> _Options:
    """Greedily, by how much of what is still unexplained each explains, for all the readers."""
    unexplained = torch.stack([x.values for x in readers])
    gradients = torch.stack([x.gradients.double() for x in readers])
    costs, floor = gradients @ unexplained, 1e-9 * unexplained.diagonal(0, 1, 2)
    at_once = 1 if space.width <= 256 else 4 if space.width <= 1024 else 8
    order: list[int] = []
    losses = dict.fromkeys(possible_widths(space), 0.0)
    while len(order) < space.width:
        gains = ((unexplained * costs).sum(1) / unexplained.diagonal(0, 1, 2).maximum(floor)).sum(0)
        gains[order] = -math.inf
        if space.groups > 1:  # One from each group.
            by_group = gains.view(space.groups, -1)
            chosen = (
                by_group.argmax(1)
                + torch.arange(space.groups, device=gains.device) * by_group.shape[1]
            )
        else:
            chosen = gains.topk(min(at_once, space.width - len(order))).indices
        rows = unexplained[:, chosen]
        rebuilt = torch.linalg.solve(rows[:, :, chosen], rows)
        unexplained.baddbmm_(rows.mT, rebuilt, alpha=-1)
        costs.baddbmm_(costs[:, :, chosen], rebuilt, alpha=-1)
        order += chosen.tolist()
        if len(order) in losses:
            losses[len(order)] = max(float(costs.diagonal(0, 1, 2).sum()), 0)
    return _Options(torch.eye(space.width, dtype=torch.float64, device=costs.device)[order], losses)


def _encoder(space: Space, basis: Tensor) -> Tensor:
    """The (new width, old width) matrix that takes the old channels to the new."""
    if not space.is_linear:
        return basis[basis.argmax(1).argsort()]  # In their old order, which keeps groups together.
    # Mixed at random, the channels have alike ranges, which int8's one scale needs.
    mixing: Tensor = torch.linalg.qr(torch.randn_like(basis[:, : len(basis)])).Q
    return mixing @ basis


def _narrow_space(
    model: FasterRCNN, space: Space, encoder: Tensor, moments: Mapping[str, Moments]
) -> None:
    for name in (*space.writers, *space.depthwise):
        layer: Any = model.get_submodule(name)
        mix = partial(torch.tensordot, encoder.float(), dims=1)
        set_tensors(layer, mix(layer.weight), None if layer.bias is None else mix(layer.bias))
    for name in space.readers:
        layer = model.get_submodule(name)
        groups = getattr(layer, "groups", 1)
        old, new = space.width // groups, len(encoder) // groups
        parts = []
        for i, filters in enumerate(layer.weight.chunk(groups)):
            own = slice(i * old, (i + 1) * old)
            values, kept = moments[name].values[own, own], encoder[i * new : (i + 1) * new, own]
            rebuild = torch.linalg.solve(kept @ values @ kept.T, kept @ values).float()
            parts.append(rebuild @ filters.reshape(len(filters), old, -1))
        weight = torch.cat(parts)
        set_tensors(layer, weight.view(len(weight), -1, *layer.weight.shape[2:]), layer.bias)
