"""Faster forms of stock layers on the CPU. They compute the same, within float tolerance."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fedseal.models.calls import Inputs, call, placer
from fedseal.models.channels_last import Around, is_unsafe_channels_last
from fedseal.randomness import seeded
from fedseal.simulation.engines import winograd


def is_intel() -> bool:
    """MKL, which multiplies PyTorch's matrices, is at its best only there."""
    capabilities: Any = getattr(torch.cpu, "get_capabilities", dict)()  # not in older releases
    return "Intel" in capabilities.get("cpu_name", "")


def prefers_winograd() -> bool:
    """It turns convolutions into MKL's products, which must keep up with oneDNN's."""
    return is_intel() or torch.backends.cpu.get_cpu_capability() == "AVX2"


def speed_up_layers(model: nn.Module, example: Inputs, around: Around) -> None:
    """Changes the model, so it must be a private copy."""
    if is_unsafe_channels_last(model) or _differentiates_itself(model, example, around):
        return
    for module in model.modules():
        if type(module) is nn.Conv2d and _is_plain(module) and prefers_winograd():
            module.forward = partial(_convolution, module)  # type: ignore[method-assign]
        elif type(module) in (nn.MaxPool2d, nn.Dropout):
            module.register_forward_hook(_keep_gradient_channels_last)


class _GradientWatch(TorchFunctionMode):
    saw_one = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.saw_one |= func in (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
        return func(*args, **(kwargs or {}))


def _differentiates_itself(model: nn.Module, example: Inputs, around: Around) -> bool:
    """As a model of forces does with its energy. Winograd's form has no second derivative."""
    watch = _GradientWatch()
    with seeded(0, "gradient watch"), torch.enable_grad(), around(), watch:
        call(model.eval(), placer(model)(example))
    return watch.saw_one


def _is_plain(layer: nn.Conv2d) -> bool:
    return (
        "forward" not in vars(layer)
        and layer.stride == layer.dilation == (1, 1)
        and layer.groups == 1
        and layer.padding_mode == "zeros"
        and layer.kernel_size[0] == layer.kernel_size[1] > 1
    )


def _convolution(layer: nn.Conv2d, images: Tensor) -> Tensor:
    kernel, padding = layer.kernel_size[0], layer.padding
    if padding == "same" and kernel % 2:
        padding = kernel // 2, kernel // 2
    is_float32 = images.dtype == layer.weight.dtype == torch.float32
    is_narrowed = torch.is_autocast_enabled("cpu")
    if images.ndim == 4 and is_float32 and not is_narrowed and not isinstance(padding, str):
        sides = (size + 2 * pad - kernel + 1 for size, pad in zip(images.shape[2:], padding))
        if step := winograd.best_step(len(images), *sides, layer.weight.shape):
            return winograd.convolve(images, layer.weight, layer.bias, padding, step)
    return nn.Conv2d.forward(layer, images)


def _keep_gradient_channels_last(_: nn.Module, __: Any, output: Any) -> None:
    """A flattened gradient comes back channels-first, and pooling would then copy all it has."""
    is_image = isinstance(output, Tensor) and output.ndim == 4
    if is_image and output.requires_grad and not output.is_contiguous():
        output.register_hook(partial(Tensor.contiguous, memory_format=torch.channels_last))
