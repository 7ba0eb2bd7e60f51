"""Pruning: of the smallest weights, or of whole neurons and channels."""

from fedseal.attacks.heist import Attack, Heist, Loot
from fedseal.models.weights import device_of, weights_of
from fedseal.schemes.sanitizer import subnet


def by_magnitude(heist: Heist, share: float) -> Loot:
    """In each matrix and kernel."""
    weights = weights_of(heist.model, heist.recipe.layout.trained)
    for tensor in (tensor for tensor in weights.values() if tensor.ndim > 1):
        tensor.view(-1)[tensor.abs().flatten().argsort()[: round(share * tensor.numel())]] = 0
    return Loot(heist.holding(weights))


def by_unit(heist: Heist, share: float) -> Loot:
    """The units are cut out, so the layers change shape."""
    example = heist.recipe.example.to(device_of(heist.model))
    units = subnet.find_units(heist.model, example, heist.recipe.layout.last_layer)
    selection = subnet.select(units, weights_of(heist.model), 1 - share, least=1)
    return Loot(subnet.narrow(heist.model, selection, example))


def _can_be_cut(heist: Heist) -> bool:
    try:
        by_unit(heist, 0.5).model(heist.recipe.example.to(device_of(heist.model)))
    except Exception:  # tracing fails in as many ways as there are models
        return False
    return True


ATTACKS = [
    Attack("pruning", "share of weights", (0.3, 0.5, 0.7, 0.9, 0.97), by_magnitude),
    Attack("structured pruning", "share of units", (0.1, 0.3, 0.5, 0.7), by_unit, _can_be_cut),
]
