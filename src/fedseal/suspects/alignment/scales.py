"""Undoing rescaled rows and columns, without fitting any weight to its own counterpart."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from fedseal.suspects.alignment.axes import TINY, over_kernel

WORTHWHILE = 0.7
"""A fit is used only if it leaves less than this share of the difference from the reference."""
_LEAST_CELLS_A_SCALE = 8
_LEAST_SPREAD, _MOST_LEFT = 0.1, 0.5


def long_axes(shape: torch.Size) -> list[int]:
    """The axes whose units have enough weights to measure their own scales."""
    return [axis for axis in (0, 1) if shape[1 - axis] * shape[2] >= _LEAST_CELLS_A_SCALE]


def along(axis: int, values: Tensor) -> Tensor:
    return values.view(-1, 1, 1) if axis == 0 else values.view(1, -1, 1)


def _ratio(above: Tensor, below: Tensor) -> Tensor:
    return torch.where((above > TINY) & (below > TINY), above / below, 1)


def _where_kept(found: Tensor, own: Tensor) -> Tensor:
    """The reference where the suspect is not zero, so that pruning is not taken for scaling."""
    return own * found.sign().abs_()


def _squares(found: Tensor, own: Tensor) -> tuple[Tensor, Tensor]:
    return over_kernel(found * found), over_kernel(_where_kept(found, own).mul_(own))


@dataclass(frozen=True)
class Scales:
    """What each row and each column of a suspect's grid is multiplied by to restore it."""

    factors: tuple[Tensor, Tensor]
    measured: list[int]
    """The axes whose factors were measured on this same grid."""

    def apply(self, found: Tensor) -> Tensor:
        return (found * along(0, self.factors[0])).mul_(along(1, self.factors[1]))

    def undo(self, found: Tensor, own: Tensor) -> Tensor:
        """Each cell gets the scale of the other cells in its row, and in its column.

        A scale that had seen the cell would move it towards the reference, and so copy the mark.
        """
        restored = self.apply(found)
        squares, own_squares = _squares(restored, own)
        for axis in self.measured:
            total, own_total = (part.sum(1 - axis, keepdim=True) for part in (squares, own_squares))
            ratio = (own_total * (1 + 1e-5) - own_squares).div_(total * (1 + 1e-5) - squares)
            restored *= ratio.nan_to_num_(1).clamp_(1 / 16, 16).sqrt_()[..., None]
        return restored

    def is_worthwhile(self, found: Tensor, own: Tensor) -> bool:
        own = _where_kept(found, own)
        size, before = float(own.norm()) + TINY, float(torch.dist(found, own))
        slope = float(found.flatten() @ own.flatten()) / size**2
        if before < 1e-5 * size or (abs(slope - 1) * size) ** 2 > (1 - WORTHWHILE) * before**2:
            return before >= 1e-5 * size
        # Noise makes every unit longer, and shrinking them all alike undoes no disguise.
        before = min(before, float(torch.dist(found * (size / (found.norm() + TINY)), own)))
        free = sum(found.shape[axis] for axis in self.measured) / found.numel()
        return float(torch.dist(self.apply(found), own)) ** 2 < WORTHWHILE * (1 - free) * before**2

    def is_a_disguise(self, found: Tensor, own: Tensor) -> bool:
        """Weight decay shrinks all units alike, and training turns the units that it rescales."""
        spread = max(float((f / f.median() - 1).abs().quantile(0.75)) for f in self.factors)
        own = _where_kept(found, own).flatten()
        before, after = (
            1 - float(F.cosine_similarity(grid.flatten(), own, 0, TINY)) ** 2
            for grid in (found, self.apply(found))
        )
        return spread > _LEAST_SPREAD and after < _MOST_LEFT * before


def measure_scales(found: Tensor, own: Tensor, axes: list[int]) -> Scales:
    """The factors on these axes that give every unit the size and sign of its counterpart."""
    squares, own_squares = _squares(found, own)
    own_sizes = own_squares.sum(1), own_squares.sum(0)
    rows, columns = torch.ones(len(found)), torch.ones(found.shape[1])
    for _ in range(12 if len(axes) == 2 else 1):
        rows = _ratio(own_sizes[0], squares @ columns) if 0 in axes else rows
        columns = _ratio(own_sizes[1], rows @ squares) if 1 in axes else columns
    sizes = Scales((rows.sqrt(), columns.sqrt()), axes)
    products = over_kernel(sizes.apply(found).mul_(own)).div_(own_sizes[0].sum() + TINY)
    signs = _signs(products, [axis for axis in axes if axis in long_axes(found.shape)])
    return Scales((sizes.factors[0] * signs[0], sizes.factors[1] * signs[1]), axes)


def _signs(products: Tensor, axes: list[int]) -> tuple[Tensor, Tensor]:
    """From the cells' shares of a cosine. Signs are used only where they clearly mend it."""
    unchanged = rows, columns = torch.ones(len(products)), torch.ones(products.shape[1])
    if len(axes) == 2:
        columns = torch.where(products[products.abs().sum(1).argmax()] < 0, -1.0, 1.0)
    for _ in range(3):
        rows = torch.where(products @ columns < 0, -1.0, 1.0) if 0 in axes else rows
        columns = torch.where(rows @ products < 0, -1.0, 1.0) if 1 in axes else columns
    before, after = float(products.sum()), float(rows @ products @ columns)
    return (rows, columns) if after > 0.5 and 1 - after < WORTHWHILE * (1 - before) else unchanged


def borrow_scales(found: Tensor, own: Tensor, axis: int, offered: Tensor) -> Tensor | None:
    """Of factors that other tensors measured for this axis, the row that restores it, if any."""
    factors = torch.cat([torch.ones(1, found.shape[axis]), offered])
    found, own = (grid.movedim(axis, 0).flatten(1) for grid in (found, own))
    own = F.normalize(own * (found != 0), dim=0, eps=TINY)
    cosines = (factors @ (found * own)) / (factors.square() @ found.square()).sqrt().clamp(min=TINY)
    errors = (1 - cosines.abs()).mean(1).nan_to_num(1)
    return factors[errors.argmin()] if errors.min() < WORTHWHILE * errors[0] - 1e-6 else None
