"""The two models that are compared, read one tensor at a time."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from fedseal.formats.lazy_weights import LazyTensor, LazyWeights, in_memory
from fedseal.suspects.alignment.axes import TINY, as_grid, grid_shape
from fedseal.suspects.alignment.scales import WORTHWHILE

_CELLS_AT_ONCE = 1 << 17


def _entry(weights: Mapping[str, Tensor], name: str) -> LazyTensor:
    """It keeps no tensor, because the mapping may read each from a file."""
    return replace(in_memory(weights[name]), read=lambda: in_memory(weights[name]).read())


class Model:
    """A model's floating-point tensors, sorted into grids and vectors."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        if not isinstance(weights, LazyWeights):
            weights = LazyWeights({name: _entry(weights, name) for name in weights})
        self.weights = LazyWeights.of(weights)
        self.shapes = {n: e.shape for n, e in self.weights.entries.items() if not e.integer}
        self.grids = {name: grid for name, s in self.shapes.items() if (grid := grid_shape(s))}
        self.vectors = [
            name
            for name, shape in self.shapes.items()
            if name not in self.grids and min(shape, default=0) > 0
        ]
        self._last: tuple[str, Tensor] | None = None

    def grid(self, name: str) -> Tensor:
        """With any infinite values, as in an attention mask, set to zero."""
        if not self._last or self._last[0] != name:
            grid = as_grid(self.weights[name])
            self._last = name, grid if grid.sum().isfinite() else grid.nan_to_num(0, 0, 0)
        return self._last[1]


def is_plain(found: Tensor, own: Tensor) -> bool:
    """Whether every unit is clearly in its place and at its scale. It takes one pass."""
    by_row, by_column = [], torch.zeros(3, own.shape[1])
    rows = max(_CELLS_AT_ONCE // own[0].numel(), 1)
    for some, own_some in zip(found.split(rows), own.split(rows)):
        change = some - own_some
        cells = [own_some * own_some, own_some * change, change.mul_(change)]
        by_row.append(torch.stack([part.flatten(1).sum(1) for part in cells]))
        by_column += torch.stack([part.sum(0).sum(1) for part in cells])
    explained = 0.0
    for size, overlap, change in (torch.cat(by_row, 1), by_column):
        # A unit that took another's place has changed by about twice its own size.
        if (change > 0.5 * (size + size.mean())).any():
            return False
        explained += float((overlap.square() / size.clamp(min=TINY)).sum())
    chance, total = 1 / len(own) + 1 / own.shape[1], float(by_column[2].sum())
    is_close = total <= 0.2 * float(by_column[0].sum())
    return is_close and explained <= (1 - WORTHWHILE + min(chance, 0.2)) * total
