"""Folds each batch norm into the convolution before it, where that changes no result."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torchvision.ops import FrozenBatchNorm2d

_NORMS = (nn.BatchNorm2d, nn.SyncBatchNorm, FrozenBatchNorm2d)


def batch_norms(*modules: nn.Module) -> list[Any]:
    return [part for module in modules for part in module.modules() if type(part) in _NORMS]


class Affine(nn.Module):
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


def fold_batch_norms(model: nn.Module, inputs: Sequence[Tensor]) -> None:
    """Change `model` in place. It is run once, on `inputs`."""
    affines = {norm: Affine(norm) for norm in batch_norms(model) if norm.running_var is not None}
    if not affines:
        return
    _replace(model, dict(affines))
    pairs = _convolutions_feeding_only_a_norm(model, inputs)
    for conv, norm in pairs:
        bias = 0 if conv.bias is None else conv.bias * norm.scale.flatten()
        conv.weight = nn.Parameter(conv.weight * norm.scale[:, None], requires_grad=False)
        conv.bias = nn.Parameter(bias + norm.shift.flatten(), requires_grad=False)
    _replace(model, {norm: nn.Identity() for _, norm in pairs})


def _replace(model: nn.Module, replacements: dict[Any, nn.Module]) -> None:
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if module in replacements:
            model.set_submodule(name, replacements[module])


def tensors_in(value: object) -> list[Tensor]:
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return [tensor for item in items for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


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
        if self.norm is None and tensors_in(result):
            made_by = (getattr(x, "_made_by", None) for x in tensors_in((args, kwargs)))
            self.pairs.update((conv, None) for conv in made_by)
        return result

    def after_convolution(self, conv: nn.Module, inputs: Any, output: Any) -> None:
        output._made_by = conv

    def before_norm(self, norm: nn.Module, inputs: Any) -> None:
        self.norm = norm
        self.pairs.add((getattr(inputs[0], "_made_by", None), norm))

    def after_norm(self, *_: Any) -> None:
        self.norm = None


def _convolutions_feeding_only_a_norm(
    model: nn.Module, inputs: Sequence[Tensor]
) -> list[tuple[nn.Conv2d, Affine]]:
    """Found by watching a run: the order of modules says nothing of skip connections."""
    readers, hooks = _Readers(), []
    for module in model.modules():
        if type(module) is nn.Conv2d:
            hooks.append(module.register_forward_hook(readers.after_convolution))
        elif isinstance(module, Affine):
            hooks.append(module.register_forward_pre_hook(readers.before_norm))
            hooks.append(module.register_forward_hook(readers.after_norm))
    with readers:
        model(*inputs)
    for hook in hooks:
        hook.remove()
    uses = Counter(module for pair in readers.pairs for module in pair)
    return [
        (conv, norm)
        for conv, norm in readers.pairs
        if conv is not None and norm is not None and uses[conv] == uses[norm] == 1
    ]
