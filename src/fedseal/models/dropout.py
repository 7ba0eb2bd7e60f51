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
    survives = _survivors(x, layer.p, random).view(x.movedim(channel, -1).shape)
    return x * survives.to(x.dtype).div_(1 - layer.p).movedim(-1, channel)


def _survivors(x: Tensor, share: float, random: torch.Generator) -> Tensor:
    if not x.is_cpu:  # MPS cannot draw all 64 bits
        return torch.rand(x.numel(), generator=random, device=x.device) >= share
    # Four units share a 64-bit draw, which is five times as fast as a draw for each.
    words = x.new_empty(-(-x.numel() // 4), dtype=torch.int64)
    draws = words.random_(-(2**63), None, generator=random).view(torch.int16)[: x.numel()]
    return draws >= int(share * 2**16) - 2**15
