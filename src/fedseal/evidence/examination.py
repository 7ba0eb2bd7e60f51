"""Counting what one suspect shows of each key."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from torch import nn

from fedseal.errors import CannotCheck
from fedseal.evidence.alignment import aligned
from fedseal.evidence.keys import Key
from fedseal.evidence.queries import Ask, ask_challenge, ask_environment
from fedseal.evidence.statistics import THRESHOLD, Tally, corrected
from fedseal.evidence.suspects import Suspect
from fedseal.evidence.suspects.weight_files import copies, fitting, require_finite
from fedseal.marks.placement import CommonMark
from fedseal.marks.weight_mark import WeightMark
from fedseal.models.layout import Shapes
from fedseal.models.weights import Weights

Findings = dict[str, Any]
"""Fields of a verdict."""


def _counted(evidence: str, tally: Tally, tries: int) -> Findings:
    return {
        "evidence": evidence,
        "matches": tally.matches,
        "trials": tally.trials,
        "match_rate": tally.rate,
        "tries": tries,
        "p_value": corrected(tally.p_value, tries),
    }


def _tally(mark: WeightMark, weights: Weights) -> Tally:
    return Tally(mark.matches(weights), mark.length, 0.5)


class Examination:
    def __init__(
        self, suspect: Suspect, reference: Suspect | None, model: str | nn.Module | None
    ) -> None:
        self.suspect, self.reference, self._model = suspect, reference, model
        self._known: dict[Any, list[tuple[Weights, bool]]] = {}

    def decisive(self, key: Key) -> Findings:
        """The count on which the verdict rests."""
        if key.mark:
            return self._mark(key.mark)
        if key.common:
            return self._common(key.common)
        if key.challenge:
            asks = self._asks(key)
            tallies = [ask_challenge(ask, key.challenge) for ask in asks]
            return _counted("challenge", max(tallies, key=lambda t: t.matches), len(asks))
        raise CannotCheck(f"The key of {key.owner} only signs the registry, and has no mark.")

    def supporting(self, key: Key) -> Findings:
        """What is reported beside the verdict."""
        if key.slice:
            with suppress(CannotCheck):  # a head can be stolen without its body
                found = self._mark(key.slice)
                return {"slice_match_rate": found["match_rate"], "slice_p_value": found["p_value"]}
        if key.trigger:
            rates = [ask_environment(ask, key) for ask in self._asks(key)]
            return max(rates, key=lambda rate: rate["wdr"] - rate["wdr_bare"])
        return {}

    def _asks(self, key: Key) -> list[Ask]:
        """If the federation normalised its inputs, a deployed copy may do that itself, or not."""
        assert key.challenge
        ask = self.suspect.questioner(key.challenge, self._model)
        normalise = key.challenge.normalisation
        return [lambda images: ask(normalise(images)), ask] if normalise else [ask]

    def _mark(self, mark: WeightMark) -> Findings:
        readings = self._readings([mark])
        tallies = [(_tally(mark, weights), was_aligned) for weights, was_aligned in readings]
        best, was_aligned = max(tallies, key=lambda pair: pair[0].matches)
        return _counted("private mark", best, len(tallies)) | {"aligned": was_aligned}

    def _common(self, common: CommonMark) -> Findings:
        readings = self._readings(common.slices[:1])
        found: list[Findings] = []
        for weights, was_aligned in readings:
            each = [_tally(mark, weights) for mark in common.slices]
            pooled = Tally(sum(t.matches for t in each), sum(t.trials for t in each), 0.5)
            chances = [corrected(tally.p_value, len(each) * len(readings)) for tally in each]
            # When few clients took part, their slices drown among the rest; so either test counts.
            counted = _counted("common mark", pooled, 2 * len(readings))
            counted["p_value"] = min(counted["p_value"], corrected(min(chances), 2))
            held = tuple(client for client, chance in enumerate(chances) if chance <= THRESHOLD)
            found.append(counted | {"aligned": was_aligned, "contributors": held})
        return max(found, key=lambda findings: findings["matches"])

    def _readings(self, marks: Iterable[WeightMark]) -> list[tuple[Weights, bool]]:
        """Each form in which the marked tensors can be read, and whether it needed aligning."""
        wanted = {segment.tensor: segment.shape for mark in marks for segment in mark.segments}
        name = tuple(wanted.items())
        if name not in self._known:
            self._known[name] = self._find_readings(wanted)
        return self._known[name]

    def _find_readings(self, wanted: Shapes) -> list[tuple[Weights, bool]]:
        models = copies(self.suspect.require_weights(), wanted)
        for model in models:
            for name in wanted:
                require_finite(name, model[name])
        undone = []
        if self.reference:
            own = copies(self.reference.require_weights(), wanted, "reference")
            reference = fitting(own, wanted, "reference")[0]
            undone = [(r, True) for model in models for r in aligned(model, reference, wanted)]
        try:
            return [(model, False) for model in fitting(models, wanted)] + undone
        except CannotCheck:
            if not undone:
                raise
            return undone
