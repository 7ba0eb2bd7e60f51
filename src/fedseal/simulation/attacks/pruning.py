"""Pruning: of the smallest weights, or of whole neurons and channels."""

from fedseal.models.weights import device_of, weights_of
from fedseal.schemes.sanitizer import subnet
from fedseal.simulation.attacks.context import Attack, AttackContext, AttackedModel


def by_magnitude(context: AttackContext, share: float) -> AttackedModel:
    """In each matrix and kernel."""
    weights = weights_of(context.model, context.recipe.layout.trained)
    for tensor in (tensor for tensor in weights.values() if tensor.ndim > 1):
        tensor.view(-1)[tensor.abs().flatten().argsort()[: round(share * tensor.numel())]] = 0
    return AttackedModel(context.with_weights(weights))


def by_unit(context: AttackContext, share: float) -> AttackedModel:
    """The units are cut out, so the layers change shape."""
    example = context.recipe.example.to(device_of(context.model))
    units = subnet.find_units(context.model, example, context.recipe.layout.last_layer)
    selection = subnet.select(units, weights_of(context.model), 1 - share, least=1)
    return AttackedModel(subnet.narrow(context.model, selection, example))


def _can_be_cut(context: AttackContext) -> bool:
    try:
        by_unit(context, 0.5).model(context.recipe.example.to(device_of(context.model)))
    except Exception:  # tracing fails in as many ways as there are models
        return False
    return True


ATTACKS = [
    Attack("pruning", "share of weights", (0.3, 0.5, 0.7, 0.9, 0.97), by_magnitude),
    Attack("structured pruning", "share of units", (0.1, 0.3, 0.5, 0.7), by_unit, _can_be_cut),
]
