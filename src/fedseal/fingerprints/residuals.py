"""What is left of a suspect once the unmarked models are taken out. No secret is used here.

For each model there are two residuals. The first takes out that model and those before it, which
cannot depend on its offsets. The second takes out the later models too, because they were trained
from its copies and carry a faint image of every recipient's offset.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fedseal.evidence.suspects import LoraPair
from fedseal.evidence.suspects.lazy_weights import require_finite
from fedseal.fingerprints.marking import Marking

_BLOCK_VALUES = 1 << 18
_STACK_VALUES = 1 << 25
_RIDGE = 1e-11


@dataclass(frozen=True)
class Unmarked:
    """An unmarked model, with the marking of its copies."""

    weights: Mapping[str, Tensor]
    marking: Marking


@dataclass(frozen=True)
class Residual:
    """Some rows of one tensor of the suspect, less one unmarked model, in units of its offset."""

    marking: Marking
    tensor: str
    start: int
    """The position of the first value in the flattened tensor."""
    values: Tensor
    """The two residuals by rows by columns. There is only one if no model came later."""
    kept: Tensor | None = None
    """False where the suspect was pruned."""


Sample = Callable[[], bool]
"""Whether to read the next block of rows."""


def plain_residuals(
    suspect: Mapping[str, Tensor], models: Sequence[Unmarked], sample: Sample
) -> Iterator[Residual]:
    """For a suspect whose tensors have the models' names."""
    marked = {name for model in models for name in model.marking.scales}
    for name in sorted(marked & suspect.keys()):
        found = suspect[name]
        require_finite(name, found)
        alike = [m for m in models if name in m.weights and m.weights[name].shape == found.shape]
        if not alike:
            continue
        found, *originals = map(_as_matrix, [found, *(model.weights[name] for model in alike)])
        rows = max(1, min(_BLOCK_VALUES, _STACK_VALUES // len(alike)) // found.shape[1])
        for first in range(0, len(found), rows):
            if sample():
                block = [tensor[first : first + rows] for tensor in (found, *originals)]
                yield from _block_residuals(name, first * found.shape[1], block, alike)


def _block_residuals(
    name: str, start: int, block: list[Tensor], models: list[Unmarked]
) -> Iterator[Residual]:
    stack = torch.empty(len(block), block[0].numel(), dtype=torch.float64)
    for row, tensor in zip(stack, block):
        row.copy_(tensor.reshape(-1))
    found, originals = stack[0], stack[1:]
    kept = None if found.count_nonzero() == len(found) else found != 0
    if kept is not None:
        originals *= kept
    left = torch.addmm(
        found, _fits(originals @ originals.T, originals @ found), originals, alpha=-1
    )
    for place, model in enumerate(models):
        if scale := model.marking.scales.get(name):
            values = left[_forms(place, len(models))].div_(scale).float().view(-1, *block[0].shape)
            mask = None if kept is None else kept.view(block[0].shape)
            yield Residual(model.marking, name, start, values, mask)


def lora_residuals(
    updates: Mapping[str, Tensor],
    pairs: Sequence[LoraPair],
    models: Sequence[Unmarked],
    sample: Sample,
) -> Iterator[Residual]:
    """For a suspect known by its updates B @ A, however its factors were rotated or merged."""
    for pair in pairs:
        if pair.a in updates and sample():
            update = updates[pair.a].float()
            require_finite(pair.layer, update)
            alike = [model for model in models if _update_shape(model, pair) == update.shape]
            if alike and update.any():
                yield from _factor_residuals(update.double(), pair, alike)


def _update_shape(model: Unmarked, pair: LoraPair) -> tuple[int, int] | None:
    if pair.a not in model.weights or pair.b not in model.weights:
        return None
    return len(model.weights[pair.b]), model.weights[pair.a][0].numel()


def _factor_residuals(update: Tensor, pair: LoraPair, models: list[Unmarked]) -> Iterator[Residual]:
    """With E the update less the fitted B @ A, A's residual is B⁺E and B's is EA⁺."""
    each_a = [model.weights[pair.a].flatten(1).double() for model in models]
    each_b = [model.weights[pair.b].flatten(1).double() for model in models]
    all_a, all_b = torch.cat(each_a), torch.cat(each_b, 1)
    # Every product goes through the factors, so that no model's update is ever formed.
    owner = torch.block_diag(*(a.new_ones(1, len(a)) for a in each_a))
    a_by_a, b_by_b = all_a @ all_a.T, all_b.T @ all_b
    by_a, by_b = update @ all_a.T, all_b.T @ update
    gram, products = owner @ (a_by_a * b_by_b) @ owner.T, owner @ (all_b * by_a).sum(0)
    fits = _fits(gram, products) @ owner
    for place, (model, a, b) in enumerate(zip(models, each_a, each_b)):
        scale_a, scale_b = (model.marking.scales.get(name, 0.0) for name in (pair.a, pair.b))
        own, fit = owner[place].bool(), fits[_forms(place, len(models)), :, None]
        # Merging multiplies an update by a factor that the suspect need not state.
        noise = scale_b**2 * len(b) * a.square().sum()
        if gram[place, place] > noise:
            factor = (products[place].abs() / gram[place, place]).clamp(min=1e-12)
        else:
            factor = update.norm() / (gram[place, place] + noise).sqrt().clamp(min=1e-12)
        if scale_a:
            moved = by_b[own] - (b_by_b[own] * fit.mT) @ all_a
            values = _solved(b.T @ b, scale_b**2 * len(b), moved)
            yield Residual(model.marking, pair.a, 0, (values / (factor * scale_a)).float())
        if scale_b:
            moved = by_a[:, own] - all_b @ (fit * a_by_a[:, own])
            values = _solved(a @ a.T, scale_a**2 * a.shape[1], moved.mT).mT
            yield Residual(model.marking, pair.b, 0, (values / (factor * scale_b)).float())


def _solved(gram: Tensor, noise: float, right: Tensor) -> Tensor:
    """The ridge is the other factor's offset, which bounds how well weak directions are known."""
    ridge = noise + 1e-6 * float(gram.diagonal().mean()) + 1e-30
    return torch.linalg.solve(gram + ridge * torch.eye(len(gram), dtype=gram.dtype), right)


def _fits(gram: Tensor, products: Tensor) -> Tensor:
    """Row r holds the least-squares coefficients of the suspect on the first r + 1 models."""
    identity = torch.eye(len(gram), dtype=gram.dtype)
    root = torch.linalg.cholesky(gram + identity * (_RIDGE * gram.trace() + 1e-100))
    inverse = torch.linalg.solve_triangular(root, identity, upper=False)
    return (inverse * (inverse @ products)[:, None]).cumsum(0)


def _forms(place: int, count: int) -> list[int]:
    return sorted({place, count - 1})


def _as_matrix(tensor: Tensor) -> Tensor:
    return tensor.reshape(next((size for size in tensor.shape if size > 1), 1), -1)
