"""Clients average their personalised models, so that the result is nobody's."""

from collections.abc import Callable

import torch
from torch import Tensor

from fedseal.models.weights import weights_of
from fedseal.simulation.attacks.context import Attack, AttackContext, AttackedModel

MOST_COLLUDERS = 8


def average(context: AttackContext, colluders: float) -> AttackedModel:
    return combined(context, int(colluders), lambda stack: stack.mean(0))


def combined(
    context: AttackContext, colluders: int, rule: Callable[[Tensor], Tensor]
) -> AttackedModel:
    own = weights_of(context.model)
    models = [own, *context.accomplices[: colluders - 1]]
    floats = [name for name, tensor in own.items() if tensor.is_floating_point()]
    mixed = {name: rule(torch.stack([model[name].cpu() for model in models])) for name in floats}
    return AttackedModel(context.with_weights(mixed), colluders=len(models))


def _has_accomplices(context: AttackContext) -> bool:
    return bool(context.accomplices)


ATTACKS = [
    Attack("averaging", "colluders, at most", (2, 4, MOST_COLLUDERS), average, _has_accomplices)
]
