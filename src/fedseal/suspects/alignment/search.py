"""Finding each of a reference's matrices in a suspect, with what was done to its two axes.

A matrix whose one axis is understood gives away the other: its units are matched by their
weights along the first. That axis is in turn an axis of other matrices, so the search spreads
from the inputs and the vocabulary, which nobody can reorder, through the whole model.
"""

import math
from collections import Counter

from fedseal.suspects.alignment.axes import AxisChange, Permutation, Rotation, Shape
from fedseal.suspects.alignment.first_guess import first_guesses
from fedseal.suspects.alignment.known_changes import CONFIRMED, KnownChanges
from fedseal.suspects.alignment.match import Match
from fedseal.suspects.alignment.mixing import find_mixing
from fedseal.suspects.alignment.models import Model
from fedseal.suspects.alignment.permutations import Sighting, likeliest, match_units, sight
from fedseal.suspects.alignment.units import Probes, Units

_LEAST_LIKENESS = 0.25
_LEAST_VOCABULARY = 1 << 14
_FIRST_GUESSES, _MOST_GUESSES = 2, 24
_MOST_GUESSES_MADE = 6  # short matrices could go on guessing from one another's guesses
_Guess = tuple[int, AxisChange, Units]
"""An axis, a change that it may have, and the units along the other axis once that is undone."""


class Search:
    """Matches a suspect's matrices to a reference's. `matches` goes by the reference's names."""

    def __init__(self, suspect: Model, reference: Model, plain: list[str]) -> None:
        self._suspect, self._reference = suspect, reference
        self.known, self.matches = KnownChanges(), dict[str, Match]()
        self._probes: dict[tuple[str, int], Probes] = {}
        self._tried: set[tuple[str, int, AxisChange]] = set()
        self._guesses_made: Counter[str] = Counter()
        self._rotated: dict[Rotation, str] = {}
        for name in plain:
            changes = tuple(self.known.unchanged(size, size) for size in reference.grids[name][:2])
            self.matches[name] = Match(name, changes)
            self.known.support.update(CONFIRMED * changes)
        while self._sweep(_FIRST_GUESSES) or self._sweep(_MOST_GUESSES) or self._start_anew():
            pass
        # Two models that learnt alike can span the same space, so a rotation needs a witness.
        for rotation, name in self._rotated.items():
            if self.known.support[rotation] < CONFIRMED:
                del self.matches[name]
        for name in self._pending():
            self._try_known_changes(name)

    def _pending(self) -> list[str]:
        """The longest first, as an embedding gives away the residual stream."""
        taken = {match.name for match in self.matches.values()}
        grids = self._suspect.grids
        return sorted((n for n in grids if n not in taken), key=lambda n: -max(grids[n]))

    def _candidates(self, name: str) -> list[str]:
        """Its namesake, whose units may have been cut or added to, and all of the same shape."""
        shape = self._suspect.grids[name]
        free = {n: own for n, own in self._reference.grids.items() if n not in self.matches}
        namesake = [name] if name in free and free[name][2] == shape[2] else []
        return namesake + [n for n, own in free.items() if own == shape and n != name]

    def _probes_of(self, own: str, axis: int) -> Probes:
        if (own, axis) not in self._probes:
            self._probes[own, axis] = Probes(Units(self._reference.grid(own), axis))
        return self._probes[own, axis]

    def _sweep(self, guesses: int) -> bool:
        before = len(self.matches), len(self.known.support)
        for name in self._pending():
            if candidates := self._candidates(name):
                shape = self._reference.grids[candidates[0]]
                alike = [own for own in candidates if self._reference.grids[own] == shape]
                self._try_guesses(name, alike, shape, guesses)
        return before != (len(self.matches), len(self.known.support))

    def _start_anew(self) -> bool:
        candidates = {name: self._candidates(name) for name in self._pending()}
        for name, own, axis, change in first_guesses(self._suspect, self._reference, candidates):
            units = Units(self._suspect.grid(name), axis, change)
            sighting = sight(units, self._probes_of(own, axis))
            if sighting and self._try_permutation(name, own, (axis, change, units), sighting):
                return True
        return False

    def _try_guesses(self, name: str, candidates: list[str], shape: Shape, most: int) -> None:
        found = self._suspect.grids[name]
        guesses = [
            (axis, change)
            for axis in ((0, 1) if shape[0] > _LEAST_VOCABULARY else (1, 0))
            for change in self.known.fitting(found[axis], shape[axis])[:most]
            if (name, axis, change) not in self._tried and shape[1 - axis] > 1
        ]
        may_be_mixed, unexplained = found == shape and shape[2] == 1, []
        for axis, change in sorted(guesses, key=lambda guess: -self.known.support[guess[1]]):
            self._tried.add((name, axis, change))
            units = Units(self._suspect.grid(name), axis, change)
            if not (seen := self._sight(name, candidates, axis, units)):
                unexplained.append((axis, change, units))
                continue
            own, sighting = seen
            # A narrow head that was mixed still has a nearest unit for each of its own.
            is_doubtful = may_be_mixed and self._probes_of(own, axis).look_mixed(units)
            if is_doubtful and self._try_mixing(name, [own], [(axis, change, units)]):
                return
            if self._try_permutation(name, own, (axis, change, units), sighting):
                return
        if may_be_mixed and most == _FIRST_GUESSES:
            self._try_mixing(name, candidates, unexplained)

    def _sight(
        self, name: str, candidates: list[str], axis: int, units: Units
    ) -> tuple[str, Sighting] | None:
        if candidates[0] == name and (sighting := sight(units, self._probes_of(name, axis))):
            return name, sighting
        own = likeliest(units, {own: self._probes_of(own, axis) for own in candidates})
        sighting = sight(units, self._probes_of(own, axis))
        return (own, sighting) if sighting else None

    def _try_permutation(self, name: str, own: str, guess: _Guess, sighting: Sighting) -> bool:
        axis, change, units = guess
        own_units = Units(self._reference.grid(own), axis)
        known = self.known.permutations(len(units), len(own_units))
        if not (other := match_units(own_units, sighting, known)):
            return False
        # Short units can match by luck. Their order is only a guess, for other matrices to test.
        self._guesses_made[name] += 1
        if not units.are_long and self._guesses_made[name] > _MOST_GUESSES_MADE:
            return False
        is_new = self.known.support[change] <= CONFIRMED and change.size <= _LEAST_VOCABULARY
        if units.are_long and is_new and isinstance(change, Permutation):
            change = self._corrected(name, own, axis, change, other)
        self.known.support.update([change, other] * (CONFIRMED if units.are_long else 1))
        if len(self._reference.shapes[own]) > 2:
            self.known.of_channels |= {c for c in (change, other) if isinstance(c, Permutation)}
        if units.are_long:
            self.matches[own] = Match.of(name, axis, change, other)
        return units.are_long

    def _corrected(
        self, name: str, own: str, axis: int, guess: Permutation, other: Permutation
    ) -> Permutation:
        """A guess may have a few units wrong, which this matrix can now tell apart."""
        units = Units(self._suspect.grid(name), 1 - axis, other)
        if not units.are_long or not (sighting := sight(units, self._probes_of(own, 1 - axis))):
            return guess
        own_units = Units(self._reference.grid(own), 1 - axis)
        return match_units(own_units, sighting, [guess]) or guess

    def _try_mixing(self, name: str, candidates: list[str], guesses: list[_Guess]) -> bool:
        options = [
            (float(units.feature_cosines @ self._probes_of(own, axis).feature_cosines), own, at)
            for at, (axis, _, units) in enumerate(guesses)
            for own in candidates
            if units.are_long
        ]
        for likeness, own, at in sorted(options, key=lambda option: -option[0])[:2]:
            axis, change, _ = guesses[at]
            if likeness < _LEAST_LIKENESS:
                break
            grids = change.undo(self._suspect.grid(name), axis), self._reference.grid(own)
            if mixing := find_mixing(*(grid[..., 0].movedim(axis, 1) for grid in grids)):
                self.matches[own] = Match.of(name, axis, change, mixing)
                self.known.support[change] += CONFIRMED
                if rotation := mixing.rotation():
                    self.known.support[rotation], self._rotated[rotation] = 1, own
                return True
        return False

    def _try_known_changes(self, name: str) -> None:
        """For a matrix that is too small or too altered to give away its own changes."""
        found, best = self._suspect.grids[name], None
        axis, candidates = int(found[1] > found[0]), self._candidates(name)
        if not candidates:
            return
        shape = self._reference.grids[candidates[0]]
        least = max(_LEAST_LIKENESS, 4 / math.sqrt(math.prod(shape)))
        others = self.known.permutations(found[1 - axis], shape[1 - axis], CONFIRMED)
        for change in self.known.fitting(found[axis], shape[axis], CONFIRMED)[:_MOST_GUESSES]:
            units = Units(self._suspect.grid(name), axis, change)
            for own in candidates[:1] if candidates[0] == name else candidates:
                likenesses = self._probes_of(own, axis).likenesses(units, others)
                if (likeness := float(likenesses.max())) > least:
                    other = others[int(likenesses.argmax())]
                    least, best = likeness, (own, Match.of(name, axis, change, other))
        if best:
            self.matches[best[0]] = best[1]
