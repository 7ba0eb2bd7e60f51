"""Faster forms of stock layers on the CPU. They compute the same, within float tolerance."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_LEAST_WEIGHTS = 1 << 19  # below this, the detour through Python costs what it saves


def speed_up_layers(model: nn.Module) -> None:
    """Changes the model, so it must be a private copy."""
    # On AMD's processors MKL leaves AVX-512 unused, and oneDNN multiplies twice as fast.
    has_wide_vectors = torch.backends.cpu.get_cpu_capability() == "AVX512"
    use_onednn = has_wide_vectors and torch.backends.mkldnn.is_available()
    for module in model.modules():
        if type(module) is nn.Linear and use_onednn and module.weight.numel() >= _LEAST_WEIGHTS:
            module.forward = partial(_linear, module)  # type: ignore[method-assign]
        elif type(module) in (nn.MaxPool2d, nn.Dropout):
            module.register_forward_hook(_keep_gradient_channels_last)


def _keep_gradient_channels_last(_: nn.Module, __: Any, output: Any) -> None:
    """A flattened gradient comes back channels-first, and pooling would then copy all it has."""
    is_image = isinstance(output, Tensor) and output.ndim == 4
    if is_image and output.requires_grad and not output.is_contiguous():
        output.register_hook(partial(Tensor.contiguous, memory_format=torch.channels_last))


def _linear(layer: nn.Linear, x: Tensor) -> Tensor:
    if x.ndim != 2 or torch.is_autocast_enabled("cpu"):
        return F.linear(x, layer.weight, layer.bias)
    product = _Product.apply(x, layer.weight)
    return product if layer.bias is None else product + layer.bias


def _times_transposed(left: Tensor, right: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(left.contiguous(), right, None, "none", [], "")


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor) -> Tensor:
        x = x.contiguous()
        context.save_for_backward(x, weight)
        return _times_transposed(x, weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (x, weight), (wants_x, wants_weight) = context.saved_tensors, context.needs_input_grad
        return (
            _times_transposed(gradient, weight.T) if wants_x else None,
            _times_transposed(gradient.T, x.T) if wants_weight else None,
        )
