"""Prepares a model for inference: batch norm folded, no needless transpose, fp32 or fp16."""

import dataclasses
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torchvision.models.detection.faster_rcnn import TwoMLPHead
from torchvision.ops import FrozenBatchNorm2d

from frcnn.core.contract import INPUTS, tensor_types
from frcnn.core.spec import ModelSpec, Precision, Size
from frcnn.models.faster_rcnn import FasterRCNN
from frcnn.models.nms import FixedRoundsNms, GreedyNms
from frcnn.models.ranking import Ranking

_NORMS = (nn.BatchNorm2d, nn.SyncBatchNorm, FrozenBatchNorm2d)


def freeze(model: FasterRCNN, precision: Precision) -> FasterRCNN:
    """Change `model` in place. In fp16 only the learned layers are half: boxes stay float32."""
    model.eval().requires_grad_(False)
    _fold_batch_norms(model)
    heads = model.roi_heads
    if type(heads.box_head) is TwoMLPHead:
        # Reorder the first layer's columns once, in place of every image's pooled features.
        weight = heads.box_head.get_parameter("fc6.weight")
        columns = weight.view(len(weight), -1, *heads.pool.pooling.output_size)
        weight.copy_(columns.permute(0, 2, 3, 1).flatten(1).clone())
        heads.channels_last = True
    if precision == "fp16":
        for layers in (model.backbone, model.rpn.head, heads.box_head, heads.box_predictor):
            for module in layers.modules():
                if not isinstance(module, _Affine):
                    module._apply(_to_half, recurse=False)
        for module in model.modules():
            if isinstance(module, FixedRoundsNms):
                module.dtype = torch.float16
    model.spec = dataclasses.replace(model.spec, precision=precision)
    return model


def use_greedy_nms(model: FasterRCNN) -> None:
    """For a CPU, and for training: wherever fixed shapes are not worth their cost."""
    spec = model.spec
    model.rpn.nms = GreedyNms(spec.proposals.nms_threshold)
    model.roi_heads.nms = GreedyNms(spec.detections.nms_threshold, len(spec.class_names))
    model.rpn.rank = model.roi_heads.rank = Ranking()


def blank_inputs(spec: ModelSpec, batch: int, padded: Size) -> tuple[Tensor, ...]:
    """Inputs of the right shapes and types, for tracing."""
    shapes = tensor_types(spec, batch, padded)
    images, sizes, suppressed = (
        torch.zeros(shapes[name].shape, dtype=getattr(torch, shapes[name].dtype.__name__))
        for name in INPUTS
    )
    return images, sizes + sizes.new_tensor(padded), suppressed


def _to_half(tensor: Tensor) -> Tensor:
    return tensor.half() if tensor.is_floating_point() else tensor


class _Affine(nn.Module):
    """A batch norm with no convolution to fold into. Its scale may be too large for a half."""

    scale: Tensor
    shift: Tensor

    def __init__(self, norm: Any) -> None:
        super().__init__()
        scale = (norm.running_var.double() + norm.eps).rsqrt()
        scale = scale if norm.weight is None else scale * norm.weight
        shift = (0 if norm.bias is None else norm.bias) - norm.running_mean * scale
        self.register_buffer("scale", scale.float()[:, None, None])
        self.register_buffer("shift", shift.float()[:, None, None])

    def forward(self, x: Tensor) -> Tensor:
        return (x.float() * self.scale + self.shift).to(x.dtype)


def _fold_batch_norms(model: FasterRCNN) -> None:
    affines = {
        norm: _Affine(norm)
        for norm in model.modules()
        if type(norm) in _NORMS and norm.running_var is not None
    }
    _replace(model, dict(affines))
    pairs = _convolutions_feeding_only_a_norm(model)
    for conv, norm in pairs:
        bias = 0 if conv.bias is None else conv.bias * norm.scale.flatten()
        conv.weight = nn.Parameter(conv.weight * norm.scale[:, None], requires_grad=False)
        conv.bias = nn.Parameter(bias + norm.shift.flatten(), requires_grad=False)
    _replace(model, {norm: nn.Identity() for _, norm in pairs})


def _replace(model: nn.Module, replacements: dict[Any, nn.Module]) -> None:
    for parent in list(model.modules()):
        for name, child in parent._modules.items():
            if child in replacements:
                parent._modules[name] = replacements[child]


class _Readers(TorchFunctionMode):
    """Records which norm reads each convolution's output. None stands for any other reader."""

    def __init__(self) -> None:
        super().__init__()
        self.pairs: set[tuple[Any, Any]] = set()
        self.norm: nn.Module | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if self.norm is None and any(isinstance(x, Tensor) for x in tree_leaves(result)):
            made_by = (getattr(x, "_made_by", None) for x in tree_leaves((args, kwargs)))
            self.pairs.update((conv, None) for conv in made_by)
        return result

    def after_convolution(self, conv: nn.Module, inputs: Any, output: Any) -> None:
        output._made_by = conv

    def before_norm(self, norm: nn.Module, inputs: Any) -> None:
        self.norm = norm
        self.pairs.add((getattr(inputs[0], "_made_by", None), norm))

    def after_norm(self, *_: Any) -> None:
        self.norm = None


def _convolutions_feeding_only_a_norm(model: FasterRCNN) -> list[tuple[nn.Conv2d, _Affine]]:
    """Found by watching a run: the order of modules says nothing of skip connections."""
    if not any(isinstance(module, _Affine) for module in model.modules()):
        return []
    readers, hooks = _Readers(), []
    for module in model.modules():
        if type(module) is nn.Conv2d:
            hooks.append(module.register_forward_hook(readers.after_convolution))
        elif isinstance(module, _Affine):
            hooks.append(module.register_forward_pre_hook(readers.before_norm))
            hooks.append(module.register_forward_hook(readers.after_norm))
    with readers:
        model(*blank_inputs(model.spec, 1, model.spec.typical_input_size()))
    for hook in hooks:
        hook.remove()
    uses = Counter(module for pair in readers.pairs for module in pair)
    return [
        (conv, norm)
        for conv, norm in readers.pairs
        if conv is not None and norm is not None and uses[conv] == uses[norm] == 1
    ]
