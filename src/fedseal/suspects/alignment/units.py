"""Describing units by their weights, in forms that a rescaling does not change."""

import math
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from fedseal.suspects.alignment.axes import TINY, AxisChange, Permutation, sample_of

_FEATURES, _PROBES = 384, 16
LEAST_SURE_FEATURES = 32
FORMS = ("balanced", "unsigned", "plain", "magnitudes")
"""Ways to compare units. The more of a rescaling one ignores, the less noise it bears."""


class Units:
    """A grid's units along one axis, each described by some of its weights along the other."""

    def __init__(
        self,
        grid: Tensor,
        known_axis: int,
        change: AxisChange | None = None,
        features: int = _FEATURES,
    ) -> None:
        change = change or Permutation.unchanged(grid.shape[known_axis], grid.shape[known_axis])
        some = sample_of(change.size, math.ceil(features / grid.shape[2]))
        self.values = change.undo(grid, known_axis, some).movedim(1 - known_axis, 0).flatten(1)
        self.are_long = self.values.shape[1] >= LEAST_SURE_FEATURES

    def __len__(self) -> int:
        return len(self.values)

    def form(self, name: str) -> Tensor:
        return getattr(self, "balanced" if name == "unsigned" else name)

    @cached_property
    def plain(self) -> Tensor:
        return F.normalize(self.values, eps=TINY)

    @cached_property
    def balanced(self) -> Tensor:
        """With all rows of one size and all columns of one size, no rescaling shows."""
        squares, rows = self.plain.square(), torch.ones(len(self))
        for _ in range(4):
            columns = 1 / (rows @ squares).clamp(min=1e-12)
            rows = 1 / (squares @ columns).clamp(min=1e-12)
        return F.normalize(self.plain * columns.sqrt(), eps=TINY)

    @cached_property
    def magnitudes(self) -> Tensor:
        sizes = self.balanced.abs()
        sizes -= sizes.mean(0)
        return F.normalize(sizes - sizes.mean(1, keepdim=True), eps=1e-4)

    @cached_property
    def feature_cosines(self) -> Tensor:
        """Between some of the features. Mixing the units changes these little."""
        features = F.normalize(self.values[:, :64], dim=0, eps=TINY)
        return F.normalize((features.T @ features).triu(1).flatten(), dim=0, eps=1e-6)


class Probes:
    """A few of a reference's larger units, with which a guess is tested cheaply."""

    def __init__(self, units: Units) -> None:
        larger = units.values.norm(dim=1).argsort(descending=True)[: max(len(units) // 2, _PROBES)]
        self.index = larger[sample_of(len(larger), _PROBES)]
        self.forms = {name: units.form(name)[self.index] for name in FORMS}
        self.feature_cosines = units.feature_cosines
        self.size = len(units)

    def cosines(self, found: Units, form: str, count: int = _PROBES) -> Tensor:
        return signed(self.forms[form][:count] @ found.form(form).T, form)

    def look_mixed(self, found: Units) -> bool:
        """Whether a few units together explain a probe far better than any one does."""
        cosines = self.cosines(found, "balanced")
        top, nearest = cosines.abs().topk(min(4, len(found)))
        few = found.balanced[nearest]
        overlaps = cosines.gather(1, nearest)
        weights = torch.linalg.solve_ex(few @ few.mT + 1e-4 * torch.eye(few.shape[1]), overlaps)[0]
        alone, together = 1 - top[:, 0].square().mean(), 1 - (weights * overlaps).sum(1).mean()
        return bool(alone > 0.01 and together < 0.6 * alone)

    def likenesses(self, found: Units, changes: list[Permutation]) -> Tensor:
        """For each permutation, how much more alike the units that it pairs are than others."""
        sources = torch.stack([change.source[self.index] for change in changes], 1)
        is_kept, scores = sources >= 0, []
        for form in ("plain", "balanced", "magnitudes"):
            cosines = self.cosines(found, form)
            chance = cosines.mean().clamp(min=0) if len(found) >= 8 else 0
            paired = cosines.gather(1, sources.clamp(min=0)) * is_kept
            scores.append(paired.sum(0) / is_kept.sum(0).clamp(min=1) - chance)
        return torch.stack(scores).amax(0)


def signed(cosines: Tensor, form: str) -> Tensor:
    return cosines.abs() if form == "unsigned" else cosines
