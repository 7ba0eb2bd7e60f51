"""Small changes to every weight: quantisation and noise."""

from collections.abc import Callable

import torch
from torch import Tensor

from fedseal.models.weights import weights_of
from fedseal.simulation.attacks.context import Attack, AttackContext, AttackedModel


def _each_matrix(context: AttackContext, change: Callable[[Tensor], Tensor]) -> AttackedModel:
    weights = weights_of(context.model, context.recipe.layout.trained)
    return AttackedModel(
        context.with_weights({name: change(t) for name, t in weights.items() if t.ndim > 1})
    )


def rounded(tensor: Tensor, bits: float) -> Tensor:
    step = tensor.abs().max().clamp(min=1e-12) / (2 ** (bits - 1) - 1)
    return (tensor / step).round() * step


def quantise(context: AttackContext, bits: float) -> AttackedModel:
    return _each_matrix(context, lambda tensor: rounded(tensor, bits))


def add_noise(context: AttackContext, size: float) -> AttackedModel:
    return _each_matrix(
        context, lambda tensor: tensor + size * tensor.std() * torch.randn_like(tensor)
    )


ATTACKS = [
    Attack("quantisation", "bits", (8, 4, 3, 2), quantise),
    Attack("weight noise", "times the layer's deviation", (0.1, 0.3, 1, 2), add_noise),
]
