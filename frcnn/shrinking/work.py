"""Counts the arithmetic and the memory traffic of a model's learned layers, on one usual image."""

from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from frcnn.models.faster_rcnn import FasterRCNN
from frcnn.models.freeze import blank_inputs


class Work(NamedTuple):
    multiply_adds: int
    values_moved: int
    """Inputs, outputs and weights."""


@torch.no_grad()
def work_by_layer(model: FasterRCNN) -> dict[str, Work]:
    """At the padded size of a 4:3 photo, with every proposal and every detection.

    Layers that nothing reads cost none.
    """
    works: dict[str, Work] = {}

    def count(name: str, layer: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        products, moved = works.get(name, (0, layer.weight.numel()))
        moved += inputs[0].numel() + output.numel()
        # A transposed convolution spreads each input, where the others gather for each output.
        values = inputs[0] if isinstance(layer, nn.ConvTranspose2d) else output
        works[name] = Work(products + values.numel() * layer.weight[0].numel(), moved)

    with ExitStack() as hooks:
        for name, layer in model.named_modules():
            if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d | nn.Linear):
                hooks.enter_context(layer.register_forward_hook(partial(count, name)))
        every_row = model.copy_sharing_layers()
        every_row.roi_heads.rows.skips = False
        every_row(*blank_inputs(model, 1))
    dropped = model.design.settings.drop_levels or 0
    unread = tuple(
        f"backbone.fpn.{x}_blocks.{i}." for x in ("inner", "layer") for i in range(dropped)
    )
    return {name: work for name, work in works.items() if not name.startswith(unread)}


def total_work(model: FasterRCNN) -> Work:
    return Work(*map(sum, zip(*work_by_layer(model).values(), strict=True)))
