"""Small changes to every weight: quantisation and noise."""

from collections.abc import Callable

import torch
from torch import Tensor

from fedseal.attacks.heist import Attack, Heist, Loot
from fedseal.models.weights import weights_of


def _each_matrix(heist: Heist, change: Callable[[Tensor], Tensor]) -> Loot:
    weights = weights_of(heist.model, heist.recipe.layout.trained)
    return Loot(heist.holding({name: change(t) for name, t in weights.items() if t.ndim > 1}))


def quantise(heist: Heist, bits: float) -> Loot:
    def rounded(tensor: Tensor) -> Tensor:
        step = tensor.abs().max().clamp(min=1e-12) / (2 ** (bits - 1) - 1)
        return (tensor / step).round() * step

    return _each_matrix(heist, rounded)


def add_noise(heist: Heist, size: float) -> Loot:
    return _each_matrix(
        heist, lambda tensor: tensor + size * tensor.std() * torch.randn_like(tensor)
    )


ATTACKS = [
    Attack("quantisation", "bits", (8, 4, 3, 2), quantise),
    Attack("weight noise", "times the layer's deviation", (0.1, 0.3, 1, 2), add_noise),
]
