"""From matched matrices to restored tensors: their scales, and the vectors that go with them."""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import islice

import torch
from torch import Tensor
from torch.nn import functional as F

from fedseal.suspects.alignment.axes import TINY, AxisChange, Permutation
from fedseal.suspects.alignment.known_changes import CONFIRMED
from fedseal.suspects.alignment.mixing import Mixing
from fedseal.suspects.alignment.models import Model
from fedseal.suspects.alignment.scales import (
    WORTHWHILE,
    Scales,
    along,
    borrow_scales,
    long_axes,
    measure_scales,
)
from fedseal.suspects.alignment.search import Search

_LEAST_CORRELATION = 0.5


class Restoration:
    """Measures the scales of every match, and then restores tensors as they are asked for."""

    def __init__(self, suspect: Model, reference: Model, search: Search, plain: list[str]) -> None:
        self._suspect, self._reference, self._search = suspect, reference, search
        self.scales: dict[str, Scales] = {}
        self._offered: dict[AxisChange | Mixing, dict[str, Tensor]] = defaultdict(dict)
        altered = [name for name in search.matches if name not in plain]
        for name in [name for name in altered if not self._measure(name)]:
            self._borrow(name)

    def _grids(self, name: str) -> tuple[Tensor, Tensor]:
        match = self._search.matches[name]
        return match.undo(self._suspect.grid(match.name)).contiguous(), self._reference.grid(name)

    def _measure(self, name: str) -> bool:
        """Offers the matrix's scales to others. True if they will do for the matrix itself."""
        found, own = self._grids(name)
        scales = measure_scales(found, own, [0, 1])
        is_long = len(long_axes(own.shape)) == 2
        if not is_long or scales.is_worthwhile(found, own):
            for change, factors in zip(self._search.matches[name].changes, scales.factors):
                self._offered[change][name] = factors
                if isinstance(change, Permutation) and change.channels:
                    by_channel = factors.view(change.channels.size, -1).median(1)[0]
                    self._offered[change.channels][name] = by_channel
            self.scales |= {name: scales} if is_long else {}
        return is_long

    def _offers(self, change: AxisChange | Mixing, but: str | None = None) -> list[Tensor]:
        """A unit's reader shrinks by what its writer grew, and a variance grows by the square."""
        factors = [f for name, f in self._offered[change].items() if name != but]
        return [f**power for f in factors for power in (1, -1, 2)]

    def _borrow(self, name: str) -> None:
        """A short axis, such as the inputs of a head with two classes, takes a neighbour's."""
        found, own = self._grids(name)
        factors, long = [torch.ones(size) for size in own.shape[:2]], long_axes(own.shape)
        is_borrowed = False
        for axis, change in enumerate(self._search.matches[name].changes):
            if axis in long or isinstance(change, Mixing):
                continue
            offered = self._offers(change, but=name) + self._ratios_of_vectors(change)
            some = borrow_scales(found, own, axis, torch.stack(offered)) if offered else None
            if some is not None:
                found, factors[axis], is_borrowed = found * along(axis, some), some, True
        rest = measure_scales(found, own, long)
        if is_borrowed or rest.is_worthwhile(found, own):
            rows, columns = (first * then for first, then in zip(factors, rest.factors))
            self.scales[name] = Scales((rows, columns), long)

    def _ratios_of_vectors(self, change: AxisChange) -> list[Tensor]:
        """Between a normalisation and the head, only the normalisation's gain shows the scale."""
        return [
            (change.undo(self._suspect.grid(name), 0) / self._reference.grid(name))
            .flatten()
            .nan_to_num(1, 1, 1)
            for name in self._reference.vectors
            if self._reference.shapes[name] == (change.size,)
            and self._suspect.shapes.get(name) == (change.found,)
        ]

    def is_rescaled_on_purpose(self) -> bool:
        """A head's scales follow its classes, so one matrix is not enough where there are more."""
        clear = (name for name, s in self.scales.items() if s.is_a_disguise(*self._grids(name)))
        needed = 2 if len(self._search.matches) > 2 else 1
        return len(list(islice(clear, needed))) == needed

    def _matrix(self, name: str) -> Tensor:
        found, own = self._grids(name)
        restored = self.scales[name].undo(found, own) if name in self.scales else found
        return restored.reshape(self._reference.shapes[name])

    def matrices(self) -> dict[str, Callable[[], Tensor]]:
        return {name: partial(self._matrix, name) for name in self._search.matches}

    def vectors(self) -> dict[str, Tensor]:
        """A vector is too short to fit. It takes changes and scales that matrices have shown."""
        groups: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for name in self._reference.vectors:
            values = self._reference.grid(name).flatten()
            groups[len(values)][name] = values
        best: dict[str, tuple[float, Tensor]] = {}
        for name in self._suspect.vectors:
            found = self._suspect.grid(name)
            has_namesake = name in self._reference.vectors
            size = math.prod(self._reference.shapes[name]) if has_namesake else len(found)
            owns = {name: groups[size][name]} if has_namesake else groups[size]
            if owns:
                own, error, restored = self._vector(found, owns)
                if error < best.get(own, (1 - _LEAST_CORRELATION,))[0]:
                    best[own] = error, restored.view(self._reference.shapes[own])
        return {name: restored for name, (_, restored) in best.items()}

    def _vector(self, found: Tensor, owns: dict[str, Tensor]) -> tuple[str, float, Tensor]:
        """The likeliest of the reference's vectors, one minus the correlation, and the values."""
        targets = torch.stack(list(owns.values()))
        changes = self._search.known.fitting(len(found), targets.shape[1], CONFIRMED)
        placed = [change.undo(found, 0).flatten() for change in changes]
        scaled = [v * f for v, change in zip(placed, changes) for f in self._offers(change)]
        options = torch.stack(placed + scaled)
        is_kept = options != 0
        means = targets.mean(1, keepdim=True)
        # A matrix's scales are known only up to a constant, which moves no bit of a mark.
        sizes = (is_kept.float() @ targets.square().T).sqrt() / options.norm(dim=1, keepdim=True)
        sizes[: len(placed)] = 1
        centred = (options - options.sum(1, True) / is_kept.sum(1, True)) * is_kept
        errors = 1 - F.normalize(centred, eps=TINY) @ F.normalize(targets - means, eps=TINY).T
        errors[: len(placed)][torch.cdist(options[: len(placed)], targets, p=1) == 0] = 0
        errors[: len(placed)] *= torch.where(errors[: len(placed)] < 0.3, WORTHWHILE, 1)
        option, own = divmod(int(errors.nan_to_num_(1).argmin()), len(owns))
        return list(owns)[own], float(errors[option, own]), options[option] * sizes[option, own]
