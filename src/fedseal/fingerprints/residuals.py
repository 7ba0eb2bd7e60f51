"""What is left of a suspect once the unmarked models are taken out. No secret is used here.

For each model there are two residuals. The first takes out that model and those before it, which
cannot depend on its offsets. The second takes out the later models too, because they were trained
from its copies and carry a faint image of every recipient's offset.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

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


def residuals_of(
    suspect: Mapping[str, Tensor], models: Sequence[Unmarked], sample: Sample
) -> Iterator[Residual]:
    """The suspect's tensors have the models' names."""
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
            values = (
                left[sorted({place, len(models) - 1})].div_(scale).float().view(-1, *block[0].shape)
            )
            mask = None if kept is None else kept.view(block[0].shape)
            yield Residual(model.marking, name, start, values, mask)


def _fits(gram: Tensor, products: Tensor) -> Tensor:
    """Row r holds the least-squares coefficients of the suspect on the first r + 1 models."""
    identity = torch.eye(len(gram), dtype=gram.dtype)
    root = torch.linalg.cholesky(gram + identity * (_RIDGE * gram.trace() + 1e-100))
    inverse = torch.linalg.solve_triangular(root, identity, upper=False)
    return (inverse * (inverse @ products)[:, None]).cumsum(0)


def _as_matrix(tensor: Tensor) -> Tensor:
    return tensor.reshape(next((size for size in tensor.shape if size > 1), 1), -1)
