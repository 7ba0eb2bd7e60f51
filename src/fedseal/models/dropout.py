"""Dropout that draws from a generator of its own, so that clients can train on several threads."""

from functools import partial

import torch
from torch import Tensor, nn

from fedseal.models.weights import device_of


def give_dropout_a_generator(model: nn.Module) -> torch.Generator:
    """Changes the model, so it must be a private copy."""
    random = torch.Generator(device_of(model))
    for module in model.modules():
        if type(module) is nn.Dropout and 0 < module.p < 1:
            module.forward = partial(_drop, module, random)  # type: ignore[method-assign]
    return random


def _drop(layer: nn.Dropout, random: torch.Generator, x: Tensor) -> Tensor:
    if not layer.training:
        return x
    # Drawn channels last, so that the model drops the same units in either memory format.
    channel = 1 if x.ndim == 4 else -1
    kept = x.new_empty(x.movedim(channel, -1).shape).bernoulli_(1 - layer.p, generator=random)
    return x * kept.div_(1 - layer.p).movedim(-1, channel)
