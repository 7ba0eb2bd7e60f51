"""The changes to axes that a search has found so far."""

from collections import Counter

from fedseal.suspects.alignment.axes import AxisChange, Permutation

CONFIRMED = 2
"""The support of a change that one long matrix, or two short ones, bear out."""


class KnownChanges:
    """Each change that was found, and how strongly the matrices that share it bear it out."""

    def __init__(self) -> None:
        self.support: Counter[AxisChange] = Counter()
        self.of_channels: set[Permutation] = set()
        self._unchanged: dict[tuple[int, int], Permutation] = {}
        self._flattened: dict[tuple[Permutation, int], Permutation] = {}

    def unchanged(self, found: int, size: int) -> Permutation:
        if (found, size) not in self._unchanged:
            self._unchanged[found, size] = Permutation.unchanged(found, size)
        return self._unchanged[found, size]

    def fitting(self, found: int, size: int, least_support: int = 0) -> list[AxisChange]:
        """Those for an axis of these lengths, the best supported and then the newest first."""
        fits: dict[AxisChange, float] = {self.unchanged(found, size): 0}
        for change, support in reversed(self.support.items()):
            pixels = size // change.size
            if (found, size) != (pixels * change.found, pixels * change.size):
                continue
            if pixels > 1 and isinstance(change, Permutation) and change in self.of_channels:
                if (change, pixels) not in self._flattened:
                    self._flattened[change, pixels] = change.flattened(pixels)
                change = self._flattened[change, pixels]
            if change.size == size and support >= least_support:
                fits[change] = max(support, fits.get(change, 0))
        return sorted(fits, key=lambda change: -fits[change])

    def permutations(self, found: int, size: int, least_support: int = 0) -> list[Permutation]:
        return [c for c in self.fitting(found, size, least_support) if isinstance(c, Permutation)]
