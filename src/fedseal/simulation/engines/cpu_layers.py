"""Faster forms of stock layers on the CPU. They compute the same, within float tolerance."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from fedseal.federation.optimisers import factors_wanted_for
from fedseal.models.calls import Inputs, call, placer, same_outputs
from fedseal.models.channels_last import Around, is_unsafe_channels_last
from fedseal.models.copying import copy_model
from fedseal.models.weights import logits
from fedseal.randomness import seeded
from fedseal.simulation.engines import winograd
from fedseal.simulation.engines.early_pooling import (
    defer_output,
    deferred_norm,
    layers_before_pooling,
)

_LEAST_WEIGHTS = 1 << 17  # below this, the detour through Python costs what it saves


def is_intel() -> bool:
    """MKL, which multiplies PyTorch's matrices, is at its best only there."""
    capabilities: Any = getattr(torch.cpu, "get_capabilities", dict)()  # not in older releases
    return "Intel" in capabilities.get("cpu_name", "")


def prefers_onednn() -> bool:
    """On AMD's processors MKL leaves AVX-512 unused, and oneDNN multiplies twice as fast."""
    has_wide_vectors = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return has_wide_vectors and torch.backends.mkldnn.is_available() and not is_intel()


def prefers_winograd() -> bool:
    """It turns convolutions into MKL's products, which must keep up with oneDNN's."""
    return is_intel() or torch.backends.cpu.get_cpu_capability() == "AVX2"


def speed_up_layers(model: nn.Module, example: Inputs, around: Around) -> None:
    """Changes the model, so it must be a private copy."""
    if is_unsafe_channels_last(model) or _differentiates_itself(model, example, around):
        return
    _pool_early(model, _layers_to_defer(model, example, around))
    for module in model.modules():
        if type(module) is nn.Linear and module.weight.numel() >= _LEAST_WEIGHTS:
            _replace_forward(module, partial(_linear, use_onednn=prefers_onednn()))
        elif type(module) is nn.Conv2d and _is_plain(module) and prefers_winograd():
            _replace_forward(module, _convolution)
        elif type(module) in (nn.MaxPool2d, nn.Dropout):
            module.register_forward_hook(_keep_gradient_channels_last)


class _GradientWatch(TorchFunctionMode):
    saw_one = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.saw_one |= func in (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
        return func(*args, **(kwargs or {}))


def _differentiates_itself(model: nn.Module, example: Inputs, around: Around) -> bool:
    """As a model of forces does with its energy. The faster layers have no second derivative."""
    watch = _GradientWatch()
    with seeded(0, "gradient watch"), torch.enable_grad(), around(), watch:
        call(model.eval(), placer(model)(example))
    return watch.saw_one


def _replace_forward(layer: nn.Module, forward: Callable[..., Any]) -> None:
    if "forward" not in vars(layer):
        layer.forward = partial(forward, layer)


def _pool_early(model: nn.Module, names: list[str]) -> None:
    for layer in map(model.get_submodule, names):
        if isinstance(layer, nn.Conv2d):
            layer.register_forward_hook(defer_output)
        else:
            _replace_forward(layer, deferred_norm)


def _layers_to_defer(model: nn.Module, example: Inputs, around: Around) -> list[str]:
    """Found on a copy, which must then give the same outputs with them deferred."""
    if not any(type(module) is nn.Conv2d for module in model.modules()):
        return []
    trial, example = copy_model(model), placer(model)(example)
    try:
        with seeded(0, "early pooling"), around():
            names = layers_before_pooling(trial, example)
            expected = call(trial.eval(), example)
            _pool_early(trial, names)
            is_same = same_outputs(call(trial, example), expected, 1e-4)
            logits(call(trial.train(), example)).sum().backward()
    except Exception:  # the user's code may need a real tensor there
        return []
    return names if is_same else []


def _is_plain(layer: nn.Conv2d) -> bool:
    return (
        layer.stride == layer.dilation == (1, 1)
        and layer.groups == 1
        and layer.padding_mode == "zeros"
        and layer.kernel_size[0] == layer.kernel_size[1] > 1
    )


def _convolution(layer: nn.Conv2d, images: Tensor) -> Tensor:
    kernel, padding = layer.kernel_size[0], layer.padding
    if padding == "same" and kernel % 2:
        padding = kernel // 2, kernel // 2
    if _is_float32(layer, images, 4) and not isinstance(padding, str):
        sides = (size + 2 * pad - kernel + 1 for size, pad in zip(images.shape[2:], padding))
        if step := winograd.best_step(len(images), *sides, layer.weight.shape):
            return winograd.convolve(images, layer.weight, layer.bias, padding, step)
    return nn.Conv2d.forward(layer, images)


def _is_float32(layer: nn.Linear | nn.Conv2d, x: Tensor, axes: int) -> bool:
    is_narrowed = torch.is_autocast_enabled("cpu")
    return x.ndim == axes and x.dtype == layer.weight.dtype == torch.float32 and not is_narrowed


def _keep_gradient_channels_last(_: nn.Module, __: Any, output: Any) -> None:
    """A flattened gradient comes back channels-first, and pooling would then copy all it has."""
    is_image = isinstance(output, Tensor) and output.ndim == 4
    if is_image and output.requires_grad and not output.is_contiguous():
        output.register_hook(partial(Tensor.contiguous, memory_format=torch.channels_last))


def _linear(layer: nn.Linear, x: Tensor, use_onednn: bool) -> Tensor:
    if not _is_float32(layer, x, 2):
        return F.linear(x, layer.weight, layer.bias)
    product = _Product.apply(x, layer.weight, _onednn if use_onednn else F.linear)
    return product if layer.bias is None else product + layer.bias


def _onednn(left: Tensor, right: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(left.contiguous(), right, None, "none", [], "")


class _Product(torch.autograd.Function):
    """x times the transposed weight, whose gradient goes to the optimiser as its two factors."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, times_transposed: Any) -> Tensor:
        x = x.contiguous()
        context.save_for_backward(x, weight)
        context.times_transposed, context.factors = times_transposed, factors_wanted_for(weight)
        return times_transposed(x, weight)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (x, weight), (wants_x, wants_weight, _) = context.saved_tensors, context.needs_input_grad
        if wants_weight and context.factors is not None:
            context.factors.append((gradient.T, x))
            wants_weight = False
        return (
            context.times_transposed(gradient, weight.T) if wants_x else None,
            context.times_transposed(gradient.T, x.T) if wants_weight else None,
            None,
        )
