"""Finds which layers must be narrowed together, by watching one run.

A space is a set of channels that some layers write and others read: the inside of a block, a
stage's residual stream, or all the maps of an FPN.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from frcnn.models.batch_norm import tensors_in
from frcnn.models.faster_rcnn import FasterRCNN
from frcnn.models.freeze import blank_inputs

Layer = nn.Conv2d | nn.Linear
_LINEAR = frozenset("add add_ adaptive_avg_pool2d contiguous dropout flatten interpolate".split())
"""Functions that commute with any mixing of the channels."""
_CHANNELWISE = frozenset(
    "hardsigmoid hardswish hardtanh max_pool2d mul relu relu_ relu6 sigmoid silu".split()
)
"""Functions that treat each channel by itself, so that channels can only be left out."""


@dataclass(eq=False)
class Space:
    """The lists hold layers' names. `depthwise` layers both read and write each channel."""

    width: int
    writers: list[str] = field(default_factory=list)
    readers: list[str] = field(default_factory=list)
    depthwise: list[str] = field(default_factory=list)
    groups: int = 1
    """A grouped convolution needs as many channels kept in each group."""
    is_linear: bool = True
    is_fixed: bool = False


@torch.no_grad()
def find_spaces(model: FasterRCNN) -> list[Space]:
    """Those that can be narrowed. `model`'s batch norms must be folded."""
    watcher, images = _Watcher(model), blank_inputs(model, 1)[0]
    heads = model.roi_heads
    with watcher:
        maps = model.features(images)
        outputs = [x for level in model.rpn.head(maps) for x in level]
    # RoIAlign only takes weighted sums of the maps' cells.
    pyramid = watcher.merge([watcher.space_of(x) for x in maps])
    for kind in (None, *model.layers.map_kinds):
        pooled = images.new_zeros(2, maps[0].shape[1], *model.design.pool_rule(kind).size)
        watcher.tag(pooled, pyramid)
        with watcher:
            for head, predictor in heads.stages(kind or "box"):
                outputs += tensors_in(predictor(head(pooled)))
    for output in outputs:
        watcher.space_of(output).is_fixed = True
    return [space for space in watcher.spaces if space.readers and not space.is_fixed]


class _Watcher(TorchFunctionMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.spaces: list[Space] = []
        self._layers = {
            id(layer.weight): (name, layer)
            for name, layer in model.named_modules()
            if isinstance(layer, Layer)
        }
        self._tags: dict[int, tuple[Tensor, Space]] = {}
        self._merged_into: dict[Space, Space] = {}

    def tag(self, tensor: Tensor, space: Space) -> None:
        self._tags[id(tensor)] = tensor, space  # The tensor is kept, so that its id stays its own.

    def space_of(self, tensor: Tensor) -> Space:
        if id(tensor) not in self._tags:
            self.tag(tensor, self._new(0, is_fixed=True))
        space = self._tags[id(tensor)][1]
        while space in self._merged_into:
            space = self._merged_into[space]
        return space

    def merge(self, spaces: Iterable[Space]) -> Space:
        first, *others = dict.fromkeys(spaces)
        for other in others:
            first.writers += other.writers
            first.readers += other.readers
            first.depthwise += other.depthwise
            first.groups = math.lcm(first.groups, other.groups)
            first.is_linear &= other.is_linear
            first.is_fixed |= other.is_fixed or other.width != first.width
            self._merged_into[other] = first
            self.spaces.remove(other)
        return first

    def _new(self, width: int, **facts: Any) -> Space:
        self.spaces.append(Space(width, **facts))
        return self.spaces[-1]

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        name, inputs = func.__name__, tensors_in((args, kwargs))
        if name in ("conv2d", "linear") and id(args[1]) in self._layers:
            self.tag(
                result, self._through_layer(self.space_of(args[0]), *self._layers[id(args[1])])
            )
        elif name in _LINEAR | _CHANNELWISE:
            space = self.merge(map(self.space_of, inputs))
            window = (kwargs or {}).get("kernel_size", args[1:2] and args[1])
            only_skips_cells = name == "max_pool2d" and window == 1
            space.is_linear &= name in _LINEAR or only_skips_cells
            self.tag(result, space)
        elif tensors_in(result):
            for tensor in inputs:
                self.space_of(tensor).is_fixed = True
        return result

    def _through_layer(self, read: Space, name: str, layer: Layer) -> Space:
        """The space that the layer writes. A layer that runs twice joins the spaces of both
        runs."""
        groups, width = getattr(layer, "groups", 1), len(layer.weight)
        if groups == width == read.width:
            read.depthwise.append(name)
            read.is_linear = False
            return read
        if earlier := [space for space in self.spaces if name in space.readers]:
            self.merge([*earlier, read])
            return next(space for space in self.spaces if name in space.writers)
        read.readers.append(name)
        read.groups, read.is_linear = math.lcm(read.groups, groups), read.is_linear and groups == 1
        return self._new(width, writers=[name], groups=groups, is_linear=groups == 1)
