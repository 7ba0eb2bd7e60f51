"""Clients average their personalised models, so that the result is nobody's."""

import torch

from fedseal.attacks.context import Attack, AttackContext, AttackedModel
from fedseal.models.weights import weights_of

MOST_COLLUDERS = 8


def average(context: AttackContext, colluders: float) -> AttackedModel:
    own = weights_of(context.model)
    models = [own, *context.accomplices[: int(colluders) - 1]]
    floats = [name for name, tensor in own.items() if tensor.is_floating_point()]
    means = {name: torch.stack([model[name].cpu() for model in models]).mean(0) for name in floats}
    return AttackedModel(context.with_weights(means))


def _has_accomplices(context: AttackContext) -> bool:
    return bool(context.accomplices)


ATTACKS = [
    Attack("averaging", "colluders, at most", (2, 4, MOST_COLLUDERS), average, _has_accomplices)
]
