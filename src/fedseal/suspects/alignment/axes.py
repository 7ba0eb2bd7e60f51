"""Tensors as grids of units, and the changes to one axis of a grid that can be undone."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

import torch
from torch import Tensor

TINY = 1e-30
Shape = tuple[int, ...]


def grid_shape(shape: Shape) -> Shape | None:
    """Rows, columns and the cells of a kernel. A vector has none."""
    if sum(size > 1 for size in shape) < 2 or 0 in shape:
        return None
    rows, columns, *kernel = shape[next(at for at, size in enumerate(shape) if size > 1) :]
    return rows, columns, math.prod(kernel)


def as_grid(tensor: Tensor) -> Tensor:
    return tensor.float().reshape(grid_shape(tuple(tensor.shape)) or (-1, 1, 1))


def over_kernel(grid: Tensor) -> Tensor:
    """The sum over each kernel. Summing an axis of one cell would be a slow copy."""
    return grid[..., 0] if grid.shape[2] == 1 else grid.sum(2)


@lru_cache(maxsize=64)
def sample_of(size: int, most: int) -> Tensor:
    """Indices that are spread over an axis, the same at every call."""
    return torch.randperm(size, generator=torch.Generator().manual_seed(0))[:most].sort()[0]


@dataclass(frozen=True, eq=False)
class Permutation:
    """For each of the reference's units, which of the suspect's it is, or -1 if it was cut away."""

    source: Tensor
    found: int
    """How many units the suspect has."""
    channels: "Permutation | None" = None
    """If the units are the pixels of flattened channels, the order of those."""

    @staticmethod
    def unchanged(found: int, size: int) -> "Permutation":
        units = torch.arange(size)
        return Permutation(torch.where(units < found, units, -1), found)

    @property
    def size(self) -> int:
        return len(self.source)

    @cached_property
    def is_unchanged(self) -> bool:
        return self.found == self.size and torch.equal(self.source, torch.arange(self.size))

    def flattened(self, pixels: int) -> "Permutation":
        """The same order of channels, as a linear layer after a convolution sees it."""
        source = self.source[:, None] * pixels + torch.arange(pixels)
        return Permutation(source.flatten().clamp(min=-1), self.found * pixels, self)

    def undo(self, grid: Tensor, axis: int, only: Tensor | None = None) -> Tensor:
        if only is None and self.is_unchanged:
            return grid
        source = self.source if only is None else self.source[only]
        if axis == 1 and grid.shape[2] == 1:  # much faster without the last axis
            taken = grid[..., 0].index_select(1, source.clamp(min=0))[..., None]
        else:
            taken = grid.index_select(axis, source.clamp(min=0))
        return taken.index_fill_(axis, (source < 0).nonzero()[:, 0], 0)


@dataclass(frozen=True, eq=False)
class Rotation:
    """An orthogonal matrix that takes the suspect's residual stream to the reference's."""

    matrix: Tensor

    @property
    def size(self) -> int:
        return len(self.matrix)

    found = size

    def undo(self, grid: Tensor, axis: int, only: Tensor | None = None) -> Tensor:
        matrix = self.matrix if only is None else self.matrix[only]
        return torch.tensordot(matrix, grid, dims=([1], [axis])).movedim(0, axis)


AxisChange = Permutation | Rotation
