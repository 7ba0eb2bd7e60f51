"""A start for the search where neither axis is known, as in a model's upper layers alone."""

import math
from collections.abc import Iterator

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn import functional as F

from fedseal.suspects.alignment.axes import Permutation
from fedseal.suspects.alignment.models import Model
from fedseal.suspects.alignment.units import LEAST_SURE_FEATURES, Units

_MOST_MATRICES, _MOST_CELLS, _QUANTILES = 3, 1 << 22, 128


def first_guesses(
    suspect: Model, reference: Model, candidates: dict[str, list[str]]
) -> Iterator[tuple[str, str, int, Permutation]]:
    """A suspect's matrix, the reference's, an axis, and an order of which a part may be right."""
    grids = suspect.grids
    usable = [
        name
        for name, owns in candidates.items()
        if min(grids[name][:2]) >= LEAST_SURE_FEATURES and math.prod(grids[name]) <= _MOST_CELLS
        if owns and reference.grids[owns[0]] == grids[name]
    ]
    for name in sorted(usable, key=lambda name: math.prod(grids[name]))[:_MOST_MATRICES]:
        axis = int(grids[name][1] < grids[name][0])
        found = _sorted_sizes(suspect.grid(name), axis)
        owns = [name] if name in candidates[name] else candidates[name]
        pairings = {own: _pair(found, _sorted_sizes(reference.grid(own), axis)) for own in owns}
        own = min(pairings, key=lambda own: pairings[own][0])
        yield name, own, axis, pairings[own][1]


def _sorted_sizes(grid: Tensor, axis: int) -> Tensor:
    """Each unit's weights by size, which no permutation or rescaling of the other axis alters."""
    sizes = Units(grid, 1 - axis, features=grid.numel()).balanced.abs().sort()[0]
    return F.adaptive_avg_pool1d(sizes, min(sizes.shape[1], _QUANTILES))


def _pair(found: Tensor, own: Tensor) -> tuple[float, Permutation]:
    distances = torch.cdist(own, found).square().nan_to_num(1, 1).numpy()
    places, source = linear_sum_assignment(distances)
    return float(distances[places, source].sum()), Permutation(torch.from_numpy(source), len(found))
