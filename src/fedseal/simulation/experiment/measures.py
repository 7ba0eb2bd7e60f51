"""A model's loss and a user's metric on a data set."""

from collections.abc import Iterable, Sequence
from math import isfinite
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from fedseal.data.examples import Examples
from fedseal.errors import FedsealError, first_line
from fedseal.federation.recipe import Measure
from fedseal.federation.training import Trainer
from fedseal.models.calls import tensors_in

_JOINED_BYTES = 1 << 28
_Batch = tuple[int, tuple[Any, Any]]
"""How many examples a batch has, and its outputs and targets."""


@torch.no_grad()
def measure(
    trainer: Trainer, data: Examples, metric: Measure | None, features: list[Tensor] | None = None
) -> dict[str, float]:
    """The `loss` and the `metric` of the model as it stands.

    The metric sees all the examples at once, as an AUC must. Only outputs that are ragged or very
    large reach it in parts, and then its mean counts.
    """
    trainer.model.eval()
    losses, metrics = [], []
    held: list[_Batch] = []
    held_bytes = 0
    examples = len(features[0]) if features else len(data)  # a row may give several crops
    batches = torch.arange(examples).split(trainer.inference_batch)
    for batch in batches:
        if features:
            pair = trainer.head_outputs([feature[batch] for feature in features])
        else:
            pair = trainer.outputs(*data.pairs(batch))
        losses.append((len(batch), float(trainer.recipe.loss_of(*pair))))
        if metric:
            held.append((len(batch), pair))
            held_bytes += sum(tensor.nbytes for tensor in tensors_in(pair))
            if held_bytes > _JOINED_BYTES or batch is batches[-1]:
                metrics += [(size, _number(metric, *joined)) for size, joined in _joined(held)]
                held, held_bytes = [], 0
    return {"loss": _mean(losses)} | ({"metric": _mean(metrics)} if metric else {})


def r_squared(outputs: Tensor, targets: Tensor) -> Tensor:
    """The share of the targets' variance that the outputs explain."""
    return 1 - (outputs - targets).square().mean() / targets.var(correction=0)


def finite_or_none(value: float) -> float | None:
    """JSON has no NaN, and a metric may be undefined on few examples."""
    return value if isfinite(value) else None


def _mean(parts: Iterable[tuple[int, float]]) -> float:
    sizes, values = zip(*parts)
    return fmean(values, sizes)


def _number(metric: Measure, outputs: Any, targets: Any) -> float:
    try:
        return float(metric(outputs, targets))
    except Exception as error:  # the user's code may raise anything
        raise FedsealError(
            f"metric(outputs, targets) must return one number, and failed ({first_line(error)})."
        ) from error


def _joined(batches: list[_Batch]) -> list[_Batch]:
    """The batches as one, or as they are if their forms differ."""
    sizes = [size for size, _ in batches]
    leaves, forms = zip(*(tree_flatten(pair) for _, pair in batches))
    if any(form != forms[0] for form in forms):
        return batches
    try:
        whole = [_joined_leaf(parts, sizes) for parts in zip(*leaves)]
    except ValueError:
        return batches
    return [(sum(sizes), tree_unflatten(whole, forms[0]))]


def _joined_leaf(parts: Sequence[Any], sizes: list[int]) -> Any:
    if all(part is None for part in parts):
        return None
    if not all(isinstance(part, Tensor) for part in parts):
        raise ValueError("not tensors")
    if all(part.ndim == 0 for part in parts):  # the model's own loss
        return sum(part * size for part, size in zip(parts, sizes)) / sum(sizes)
    if any(part.shape != (size, *parts[0].shape[1:]) for part, size in zip(parts, sizes)):
        raise ValueError("ragged")
    return torch.cat(list(parts))
