"""Convolutions run about twice as fast on channels-last tensors. Not every model allows it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fedseal.models.calls import Inputs, call, placer, tensors_in
from fedseal.models.copying import copy_model
from fedseal.models.weights import logits
from fedseal.randomness import seeded

Around = Callable[[], AbstractContextManager[Any]]


class _ViewAsReshape(TorchFunctionMode):
    """`x.view(len(x), -1)` fails on a channels-last tensor, and many models end with it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.view and not args[0].is_contiguous() and not kwargs:
            func = Tensor.reshape
        return func(*args, **(kwargs or {}))


def is_unsafe_channels_last(model: nn.Module) -> bool:
    """oneDNN writes past its memory when it trains a strided 1x1 convolution with few inputs."""
    vector = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8
    return any(
        isinstance(layer, nn.Conv2d)
        and layer.kernel_size == (1, 1) != layer.stride
        and layer.in_channels // layer.groups < vector
        for layer in model.modules()
    )


def fastest_form(model: nn.Module, example: Inputs) -> tuple[nn.Module, Around]:
    """A copy of the model that computes the same, and the context in which to call it."""
    has_images = any(tensor.ndim == 4 for tensor in tensors_in(example))
    convolves = any(isinstance(module, nn.Conv2d) for module in model.modules())
    if has_images and convolves and not is_unsafe_channels_last(model):
        example = placer(model)(example)
        expected = logits(call(copy_model(model).eval(), example))
        arounds: list[Around] = [nullcontext, _ViewAsReshape]
        for around in arounds:
            try:
                fast = copy_model(model).to(memory_format=torch.channels_last)
                with seeded(0, "channels last"), torch.enable_grad(), around():
                    trial = copy_model(fast)
                    scores = logits(call(trial.eval(), example))
                    logits(call(trial.train(), example)).sum().backward()
            except RuntimeError:
                continue
            if torch.allclose(scores, expected, rtol=1e-3, atol=1e-3):
                return fast, around
    return copy_model(model), nullcontext
