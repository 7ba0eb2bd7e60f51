"""What is left of a suspect once the unmarked models are taken out. No secret is used here.

For each model there are two residuals. The first takes out that model and those before it, which
cannot depend on its offsets. The second takes out the later models too, because they were trained
from its copies and carry an image of every recipient's offset.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fedseal.fingerprints.leading import LeadingPart
from fedseal.fingerprints.marking import Marking
from fedseal.formats.lazy_weights import require_finite

_BLOCK_VALUES = 1 << 18
_BLOCK_VALUES_OF_LEADING_PART = 1 << 22
_STACK_VALUES = 1 << 25
_RIDGE = 1e-11


@dataclass(frozen=True, eq=False)
class Unmarked:
    """An unmarked model, with the marking of its copies."""

    weights: Mapping[str, Tensor]
    marking: Marking


@dataclass(frozen=True)
class LaterModels:
    """What each later model adds to the ones before, as sums of the rows of a stack."""

    ids: list[str]
    coefficients: Tensor
    stack: Tensor


@dataclass(frozen=True)
class Residual:
    """Some rows of one tensor of the suspect, less the unmarked models, in units of the offset."""

    marking: Marking
    tensor: str
    start: int
    """The position of the first value in the flattened tensor."""
    values: Tensor
    """The two residuals by rows by columns. There is only one if no model came later."""
    amplitudes: Tensor | None
    """What multiplies the noise at each place, if that varies. Their mean square is 1."""
    unpruned: Tensor | None
    """False where the suspect was pruned."""
    coverage: float
    """The share of an offset's energy that lies in the part that is tested."""
    later: Callable[[], LaterModels]


@dataclass(frozen=True)
class Sample:
    """Which part of a suspect to read, and against which models."""

    model_ids: Collection[str]
    reads_next_block: Callable[[], bool] = lambda: True
    leading: LeadingPart | None = None


def residuals_of(
    suspect: Mapping[str, Tensor], models: Sequence[Unmarked], sample: Sample
) -> Iterator[Residual]:
    """The suspect's tensors have the models' names."""
    marked = {name for m in models if m.marking.id in sample.model_ids for name in m.marking.scales}
    for name in sorted(marked & suspect.keys()):
        found = suspect[name]
        require_finite(name, found)
        alike = [m for m in models if name in m.weights and m.weights[name].shape == found.shape]
        if not alike:
            continue
        origin = sample.leading.origin_of(name, found) if sample.leading else found
        tensors = [_as_matrix(t) for t in (origin, found, *(m.weights[name] for m in alike))]
        height, width = tensors[0].shape
        most = _BLOCK_VALUES_OF_LEADING_PART if sample.leading else _BLOCK_VALUES
        rows = max(1, min(most, _STACK_VALUES // len(alike)) // width)
        for first in range(0, height, rows):
            if sample.reads_next_block():
                origin, *block = (tensor[first : first + rows] for tensor in tensors)
                yield from _block_residuals(name, first * width, block, alike, sample, origin)


def _block_residuals(
    name: str,
    start: int,
    block: list[Tensor],
    models: list[Unmarked],
    sample: Sample,
    origin: Tensor,
) -> Iterator[Residual]:
    """`block` holds the suspect's rows, and then each model's."""
    shape = block[0].shape
    stack = torch.empty(len(block), *shape, dtype=torch.float64)
    for own, tensor in zip(stack, block):
        own.copy_(tensor)
    unpruned = None if stack[0].count_nonzero() == shape.numel() else stack[0] != 0
    if unpruned is not None:
        stack *= unpruned
    fit = None if sample.leading else _Fit(stack.flatten(1))
    for place, model in enumerate(models):
        marking, unmarked = model.marking, block[1 + place]
        if marking.id not in sample.model_ids or name not in marking.scales:
            continue
        amplitudes = marking.amplitudes(name, unmarked)
        if not (unit := float(amplitudes.square().mean().sqrt())) > 0:
            continue
        coverage = 1.0
        if sample.leading:
            if not sample.leading.fits(shape):
                return
            coverage = sample.leading.coverage(shape)
            fit = _Fit(sample.leading.of(stack, unmarked, origin).flatten(1))
        assert fit
        values = fit.left[sorted({place, len(models) - 1})].div_(unit).float().view(-1, *shape)
        relative = amplitudes / unit if amplitudes.ndim else None
        ids = [later.marking.id for later in models[place + 1 :]]
        later = fit.later_models(place, ids, unit)
        yield Residual(marking, name, start, values, relative, unpruned, coverage, later)


class _Fit:
    """Least squares of the suspect, in the stack's first row, on the models in the others."""

    def __init__(self, stack: Tensor) -> None:
        found, self._models = stack[0], stack[1:]
        gram = self._models @ self._models.T
        identity = torch.eye(len(gram), dtype=gram.dtype)
        self._root = torch.linalg.cholesky(gram + identity * (_RIDGE * gram.trace() + 1e-100))
        self._inverse = torch.linalg.solve_triangular(self._root, identity, upper=False)
        fits = (self._inverse * (self._inverse @ (self._models @ found))[:, None]).cumsum(0)
        self.left = torch.addmm(found, fits, self._models, alpha=-1)
        """Row r is what the first r + 1 models leave of the suspect."""

    def later_models(self, place: int, ids: list[str], unit: float) -> Callable[[], LaterModels]:
        """The rows of inverse @ models are orthonormal, and root @ those rows is the models."""
        after = slice(place + 1, None)
        return lambda: LaterModels(
            ids, self._root[after, after] @ self._inverse[after] / unit, self._models
        )


def _as_matrix(tensor: Tensor) -> Tensor:
    return tensor.reshape(next((size for size in tensor.shape if size > 1), 1), -1)
