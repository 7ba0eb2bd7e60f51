"""Clients average their personalised models, so that the result is nobody's."""

import torch

from fedseal.attacks.heist import Attack, Heist, Loot
from fedseal.models.weights import weights_of

MOST_COLLUDERS = 8


def average(heist: Heist, colluders: float) -> Loot:
    own = weights_of(heist.model)
    models = [own, *heist.accomplices[: int(colluders) - 1]]
    floats = [name for name, tensor in own.items() if tensor.is_floating_point()]
    means = {name: torch.stack([model[name].cpu() for model in models]).mean(0) for name in floats}
    return Loot(heist.holding(means))


def _has_accomplices(heist: Heist) -> bool:
    return bool(heist.accomplices)


ATTACKS = [
    Attack("averaging", "colluders, at most", (2, 4, MOST_COLLUDERS), average, _has_accomplices)
]
