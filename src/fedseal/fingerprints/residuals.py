"""What is left of a suspect once the unmarked models are taken out. No secret is used here.

For each model there are two residuals. The first takes out that model and those before it, which
cannot depend on its offsets. The second takes out the later models too, because they were trained
from its copies and carry an image of every recipient's offset.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from fedseal.fingerprints.leading import LeadingPart
from fedseal.fingerprints.marking import Marking
from fedseal.fingerprints.sampling import BLOCK_VALUES, LEADING_BLOCK_VALUES, Sampling, width_of
from fedseal.formats.lazy_weights import LazyWeights, require_finite

_STACK_VALUES = 1 << 25
_RIDGE = 1e-11


@dataclass(frozen=True, eq=False)
class Unmarked:
    """An unmarked model, with the marking of its copies."""

    weights: Mapping[str, Tensor]
    marking: Marking

    @cached_property
    def lazy(self) -> LazyWeights:
        """The weights, for reading their shapes and their pieces."""
        return LazyWeights.unchecked(self.weights)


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
    further: int = 0
    """If set, so many values of a large model are read, in place of the usual number."""


def residuals_of(
    suspect: Mapping[str, Tensor],
    models: Sequence[Unmarked],
    sample: Sample,
    sampling: Sampling | None = None,
) -> Iterator[Residual]:
    """The suspect's tensors have the models' names. Without a sampling, all of each is read."""
    found = LazyWeights.of(suspect)
    shapes = {
        name: shape
        for model in models
        if model.marking.id in sample.model_ids
        for name in model.marking.scales
        if (shape := found.shapes.get(name)) is not None and model.lazy.shapes.get(name) == shape
    }
    if sampling is None:
        drawn = {name: [range(found.entries[name].size)] for name in shapes}
    elif sample.leading:
        drawn = sampling.leading_blocks(shapes)
    else:
        drawn = sampling.blocks(shapes, sample.further)
    for name in sorted(drawn):
        alike = [model for model in models if model.lazy.shapes.get(name) == shapes[name]]
        readers = [found.ranges(name), *(model.lazy.ranges(name) for model in alike)]
        origin = sample.leading.origin_of(name, shapes[name]) if sample.leading else None
        most = LEADING_BLOCK_VALUES if sample.leading else BLOCK_VALUES
        width = width_of(shapes[name])
        for span in _split(drawn[name], width, min(most, _STACK_VALUES // len(alike))):
            if sample.reads_next_block():
                block = [read(span.start, span.stop).view(-1, width) for read in readers]
                require_finite(name, block[0])
                start = origin(span.start, span.stop).view(-1, width) if origin else block[0]
                yield from _block_residuals(name, span.start, block, alike, sample, start)


def _split(spans: list[range], width: int, most: int) -> Iterator[range]:
    """Into whole rows, with at most so many values unless one row has more."""
    step = max(most // width, 1) * width
    for span in spans:
        for start in range(0, len(span), step):
            yield span[start : start + step]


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
