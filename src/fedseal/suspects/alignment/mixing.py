"""Undoing units that were mixed: within each attention head, or across a whole residual stream."""

from dataclasses import dataclass

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from fedseal.suspects.alignment.axes import TINY, Rotation, sample_of

_LEAST_FEATURES_A_UNIT, _MOST_FEATURES_A_UNIT = 3, 16
_WIDEST_HEAD = 256
_MOST_UNEXPLAINED = 0.5


@dataclass(frozen=True, eq=False)
class Mixing:
    """For each block of the reference's units, the suspect's block and the matrix that unmixes it.

    Even features are unmixed by matrices fitted on the odd ones, and the other way round. So
    no weight is fitted to its own counterpart, and the reference's mark is not copied.
    """

    source: Tensor
    matrices: Tensor
    """For the even and for the odd features, a square matrix for each block."""

    def undo(self, grid: Tensor, axis: int) -> Tensor:
        blocks = grid[..., 0].movedim(axis, 0).unflatten(0, (len(self.source), -1))[self.source]
        for half, matrices in enumerate(self.matrices):
            blocks[..., half::2] = matrices @ blocks[..., half::2].contiguous()
        return blocks.flatten(0, 1).movedim(0, axis)[..., None]

    def rotation(self) -> Rotation | None:
        """If all the units were mixed together, what other layers on that stream need."""
        if len(self.source) > 1:
            return None
        left, _, right = torch.linalg.svd(self.matrices.sum(0)[0])
        return Rotation(left @ right)


def find_mixing(found: Tensor, own: Tensor) -> Mixing | None:
    """From two matrices of units by features, whose features are already in the same order."""
    some = sample_of(own.shape[1], _MOST_FEATURES_A_UNIT * len(own))
    found, own = found[:, some], own[:, some]
    found = found * own.norm(dim=0) / found.norm(dim=0).clamp(min=TINY)
    gram, cross, energy = found @ found.T, found @ own.T, float(own.square().sum()) + TINY
    widths = [
        width
        for width in {*range(2, _WIDEST_HEAD + 1), len(own)}
        if len(own) % width == 0 and width * _LEAST_FEATURES_A_UNIT <= len(some)
    ]
    sources, errors = {}, {}
    for width in widths:
        sources[width], explained = _pair_blocks(gram, cross, width)
        errors[width] = max(1 - explained / energy, 0) / (1 - width / len(some))
    least = min(errors.values(), default=1)
    if not least < _MOST_UNEXPLAINED:
        return None
    width = min(width for width in widths if errors[width] <= 1.3 * least + 1e-3)
    found, own = found.unflatten(0, (-1, width))[sources[width]], own.unflatten(0, (-1, width))
    halves = [some % 2 == half for half in (0, 1)]
    matrices = torch.stack([_regress(found[..., ~half], own[..., ~half]) for half in halves])
    error = sum(
        float((unmix @ found[..., half] - own[..., half]).square().sum())
        for unmix, half in zip(matrices, halves)
    )
    return Mixing(sources[width], matrices) if error < _MOST_UNEXPLAINED * energy else None


def _root(grams: Tensor) -> Tensor:
    ridge = 1e-6 * grams.diagonal(dim1=1, dim2=2).mean(1)[:, None, None] + TINY
    return torch.linalg.cholesky_ex(grams.double() + ridge * torch.eye(grams.shape[1]))[0]


def _pair_blocks(gram: Tensor, cross: Tensor, width: int) -> tuple[Tensor, float]:
    """The suspect's block that best spans each of the reference's, and the energy so explained."""
    count = len(gram) // width
    grams = gram.view(count, width, count, width).diagonal(dim1=0, dim2=2).movedim(2, 0)
    parts = torch.linalg.solve_triangular(
        _root(grams).float(), cross.view(count, width, -1), upper=False
    )
    explained = parts.square().sum(1).view(count, count, width).sum(2).T.nan_to_num(0, 0)
    places, source = linear_sum_assignment(explained.numpy(), maximize=True)
    return torch.from_numpy(source), float(explained[places, source].sum())


def _regress(found: Tensor, own: Tensor) -> Tensor:
    """Each block's matrix, by least squares. Each feature may have been rescaled as well."""
    for _ in range(4):
        cross = (found @ own.mT).double()
        matrices = torch.cholesky_solve(cross, _root(found @ found.mT)).mT.float()
        fitted = matrices @ found
        found = found * (fitted * own).sum((0, 1)) / fitted.square().sum((0, 1)).clamp(min=TINY)
    return matrices
