"""LoRA's factors from their product B @ A, however a suspect rotated, resized or merged them."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fedseal.fingerprints.residuals import Unmarked
from fedseal.formats.lazy_weights import require_finite
from fedseal.models.lora import LoraPair
from fedseal.models.weights import Weights

_RELATED = 0.1
_LARGEST_USUAL_SCALE = 4.0
_RIDGE = 0.01


def factors_of(
    updates: Mapping[str, Tensor], pairs: Sequence[LoraPair], models: Sequence[Unmarked]
) -> Weights:
    """The factors of each update that are most like an unmarked model's. No secret is used."""
    factors: Weights = {}
    for pair in (pair for pair in pairs if pair.a in updates):
        update = updates[pair.a].float()
        require_finite(pair.layer, update)
        alike = [model for model in models if _update_shape(model, pair) == update.shape]
        if alike and update.any():
            factors |= _factored(update, pair, _nearest(update, pair, alike))
    return factors


def _update_shape(model: Unmarked, pair: LoraPair) -> tuple[int, int] | None:
    if pair.a not in model.weights or pair.b not in model.weights:
        return None
    return len(model.weights[pair.b]), model.weights[pair.a][0].numel()


def _matrices(model: Unmarked, pair: LoraPair) -> tuple[Tensor, Tensor]:
    return model.weights[pair.a].flatten(1).float(), model.weights[pair.b].flatten(1).float()


def _nearest(update: Tensor, pair: LoraPair, models: list[Unmarked]) -> Unmarked:
    """If none is related, the first: its own update is usually zero."""
    cosines = []
    for a, b in (_matrices(model, pair) for model in models):
        norm = ((a @ a.T) * (b.T @ b)).sum().sqrt() * update.norm()
        cosines.append(float(((update @ a.T) * b).sum() / norm.clamp(min=1e-30)))
    return models[cosines.index(max(cosines)) if max(cosines) > _RELATED else 0]


def _factored(update: Tensor, pair: LoraPair, model: Unmarked) -> Weights:
    """B is what fits the update best with the model's A. Then A moves to fit what is left."""
    a, b = _matrices(model, pair)
    if not a.any():  # for an embedding it is A that starts at zero
        own_b, own_a = (factor.T for factor in _fitted(update.T, b.T))
        own_a = own_a / _scale(own_a, a, model.marking.scales.get(pair.a, 0.0))
    else:
        own_a, own_b = _fitted(update, a)
        own_b = own_b / _scale(own_b, b, model.marking.scales.get(pair.b, 0.0))
    shapes = model.weights[pair.a].shape, model.weights[pair.b].shape
    return {pair.a: own_a.reshape(shapes[0]), pair.b: own_b.reshape(shapes[1])}


def _fitted(update: Tensor, a: Tensor) -> tuple[Tensor, Tensor]:
    b = _solved(a @ a.T, a @ update.T, 1e-6).T
    gram = b.T @ b
    return a + _solved(gram, b.T @ update - gram @ a, _RIDGE), b


def _solved(gram: Tensor, right: Tensor, ridge: float) -> Tensor:
    damping = (ridge * gram.diagonal().mean() + 1e-30) * torch.eye(len(gram))
    return torch.linalg.solve(gram + damping, right)


def _scale(found: Tensor, unmarked: Tensor, offset: float) -> float:
    """Merging multiplies an update by a number that the suspect need not state."""
    expected = (float(unmarked.square().sum()) + offset**2 * unmarked.numel()) ** 0.5
    scale = max(float(found.norm()), 1e-30) / max(expected, 1e-30)
    return scale if unmarked.any() else min(scale, _LARGEST_USUAL_SCALE)
