"""Gives layers other widths than those that they were made with."""

from collections.abc import Mapping

from torch import Tensor, nn

from frcnn.models.batch_norm import batch_norms


def set_tensors(layer: nn.Conv2d | nn.Linear, weight: Tensor, bias: Tensor | None) -> None:
    """Change the layer in place. A depthwise convolution stays one."""
    if isinstance(layer, nn.Linear):
        layer.out_features, layer.in_features = weight.shape
    else:
        if layer.groups == layer.in_channels == layer.out_channels:
            layer.groups = len(weight)
        layer.out_channels, layer.in_channels = len(weight), weight.shape[1] * layer.groups
    layer.weight = nn.Parameter(weight.contiguous(), requires_grad=False)
    layer.bias = None if bias is None else nn.Parameter(bias.detach(), requires_grad=False)  # type: ignore[assignment]


def fit_to_tensors(module: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Resize each layer to its tensors. A batch norm with none was folded away, and is removed."""
    norms = batch_norms(module)
    for name, part in list(module.named_modules()):
        if isinstance(part, nn.Conv2d | nn.Linear):
            weight, bias = tensors[f"{name}.weight"], tensors.get(f"{name}.bias")
            set_tensors(part, weight.clone(), bias if bias is None else bias.clone())
        elif part in norms and f"{name}.running_var" not in tensors:
            module.set_submodule(name, nn.Identity())
