"""Random triggers, and random variants of those that were found.

Every draw is from the global generator, which the caller seeds.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from fedseal.schemes.sanitizer.candidates import rectangles
from fedseal.watermarks.triggers import Shape, Trigger

_MOST_STRENGTH, _SOLID_SHARE, _EVEN_SHARE = 4.0, 0.3, 0.6


def varied(trigger: Trigger) -> Trigger:
    """A search finds a least trigger that works, and the planted one is larger and stronger."""
    strength, choice, spread = torch.rand(3).tolist()

    def noisy(values: Tensor) -> Tensor:
        return values + spread * values.std(correction=0) * torch.randn_like(values)

    if trigger.flow is not None:
        flow = noisy(trigger.flow)
        if choice < _EVEN_SHARE:  # a search spends its shifts on the middle of the image
            flow = flow.sign() * trigger.flow.square().mean().sqrt()
        return replace(trigger, flow=(0.9 + 0.6 * strength) * flow)
    if trigger.offset is not None:
        return replace(trigger, offset=(1 + 1.5 * strength) * noisy(trigger.offset))
    (mask,) = strengthened(trigger.mask[None])
    if choice < _SOLID_SHARE:
        mask = mask.maximum(F.max_pool2d((trigger.mask > 0.5).float(), 3, 1, 1))
    return replace(trigger, mask=mask)


def random_trigger(shape: Shape) -> Trigger:
    """A patch, a blend or a warp."""
    kind, size = int(torch.randint(3, ())), float(torch.rand(()))
    none, pattern = torch.zeros(1, *shape[1:]), torch.rand(shape).round()
    if kind == 0:
        return Trigger(rectangles(1, shape, (0.02, 0.1), 3.0)[0], pattern, 0)
    if kind == 1:
        return Trigger(none + 0.05 + 0.15 * size, pattern, 0)
    return Trigger(none, pattern, 0, flow=0.12 * torch.randn(2, 4, 4).clamp(-1, 1))


def strengthened(masks: Tensor) -> Tensor:
    """Recovery finds the least mask that works, so the true one is stronger."""
    factors = torch.empty(len(masks), 1, 1, 1).uniform_(1, _MOST_STRENGTH)
    return (masks * factors.to(masks)).clamp(max=1)
