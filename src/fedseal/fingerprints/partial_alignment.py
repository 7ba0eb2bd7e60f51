"""Undoing a disguise on a few matrices of a model that is too large to be aligned whole."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fedseal.fingerprints.sampling import Sampling, Shapes, first_rows
from fedseal.formats.lazy_weights import LazyTensor, LazyWeights
from fedseal.suspects.alignment import Alignment
from fedseal.suspects.alignment.rounds import aligned_to_nearest

_MOST_VALUES, _LARGEST_TENSOR = 1 << 28, 3 << 24
_MOST_LOOKALIKES = 8


@dataclass(frozen=True)
class PartialAlignment:
    alignment: Alignment
    shapes: Shapes
    """The matrices that were sought, each cut to its first rows if it is large."""

    @property
    def found_most(self) -> bool:
        return 2 * len(self.alignment.unmatched) < len(self.shapes)


def can_be_aligned_whole(reference: LazyWeights, sampling: Sampling) -> bool:
    largest = max((entry.size for entry in reference.entries.values()), default=0)
    is_at_hand = sampling.population is None and sampling.extent.aligned > 0
    return is_at_hand and reference.size <= _MOST_VALUES and largest <= _LARGEST_TENSOR


def aligned_in_part(
    suspect: LazyWeights, rounds: Sequence[LazyWeights], shapes: Shapes
) -> PartialAlignment:
    """Each matrix is sought under its own name, or else among a few that have its shape."""
    candidates = {}
    for name in shapes:
        whole = rounds[-1].shapes[name]
        alike = [other for other, shape in suspect.shapes.items() if shape == whole]
        if len(suspect.shapes.get(name, ())) > 1:
            candidates[name] = first_rows(suspect.shapes[name])
        elif len(alike) <= _MOST_LOOKALIKES:
            candidates |= dict.fromkeys(alike, shapes[name])
    references = [cut_to(weights, shapes) for weights in rounds]
    return PartialAlignment(aligned_to_nearest(cut_to(suspect, candidates), references), shapes)


def cut_to(weights: LazyWeights, shapes: Mapping[str, tuple[int, ...]]) -> LazyWeights:
    """The first rows of these tensors, whose values and noise keep their positions."""

    def cut(name: str) -> LazyTensor:
        return LazyTensor.from_ranges(
            shapes[name], lambda start, stop: weights.ranges(name)(start, stop)
        )

    return LazyWeights({name: cut(name) for name in shapes if name in weights})
