"""Convolutions run about twice as fast on channels-last tensors. Not every model allows it."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fedseal.models.weights import device_of, logits
from fedseal.randomness import seeded

Around = Callable[[], AbstractContextManager[Any]]


class _ViewAsReshape(TorchFunctionMode):
    """`x.view(len(x), -1)` fails on a channels-last tensor, and many models end with it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.view and not args[0].is_contiguous() and not kwargs:
            func = Tensor.reshape
        return func(*args, **(kwargs or {}))


def fastest_form(model: nn.Module, example: Tensor) -> tuple[nn.Module, Around]:
    """A copy of the model that computes the same, and the context in which to call it."""
    if example.ndim == 4 and any(isinstance(module, nn.Conv2d) for module in model.modules()):
        example = example.to(device_of(model))
        expected = logits(copy.deepcopy(model).eval()(example))
        arounds: list[Around] = [nullcontext, _ViewAsReshape]
        for around in arounds:
            try:
                fast = copy.deepcopy(model).to(memory_format=torch.channels_last)
                with seeded(0, "channels last"), torch.enable_grad(), around():
                    trial = copy.deepcopy(fast)
                    scores = logits(trial.eval()(example))
                    logits(trial.train()(example)).sum().backward()
            except RuntimeError:
                continue
            if torch.allclose(scores, expected, rtol=1e-3, atol=1e-3):
                return fast, around
    return copy.deepcopy(model), nullcontext
