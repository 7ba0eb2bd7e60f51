"""The test for each kind of mark. A proof counts in readings of a suspect, and reads nothing."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

from fedseal.expansion import MAX_POOL
from fedseal.models.weights import Weights
from fedseal.statistics import THRESHOLD, Tally, corrected
from fedseal.watermarks.challenge import Challenge
from fedseal.watermarks.count import Count, best_of, with_remark
from fedseal.watermarks.placement import CommonMark
from fedseal.watermarks.queries import Ask, ask_challenge
from fedseal.watermarks.weight_mark import WeightMark
from fedseal.wording import as_ranges

# What one segment's bookkeeping and one position's sorting cost, in expanded values.
_SEGMENT_WORK, _POSITION_WORK = 10_000, 32
_WORK_A_QUERIED_VALUE = 16  # each must also pass through the suspect


class WeightReading(NamedTuple):
    """One form in which a suspect's marked tensors can be read."""

    weights: Weights
    aligned: bool
    """Whether they were first aligned to the claimant's reference."""


class Proof(ABC):
    """What every kind of mark in a key provides."""

    name: ClassVar[str]
    unit: ClassVar[str] = "bits"
    reveals: ClassVar[str]
    """What the reader of a claim learns from the record, and could do with it."""

    @property
    def outcomes(self) -> int:
        """A model made without the key gets each trial right once in this many times."""
        return 2

    @abstractmethod
    def work(self) -> int:
        """Roughly how many values a check must expand. A claim is refused past a limit."""

    def _counted(self, tally: Tally, tries: int, aligned: bool = False) -> Count:
        return Count(
            evidence=self.name,
            unit=self.unit,
            matches=tally.matches,
            trials=tally.trials,
            tries=tries,
            p_value=corrected(tally.p_value, tries),
            aligned=aligned,
        )


@dataclass(frozen=True)
class PrivateMarkProof(Proof):
    """Counts a client's own bits, in weights that no other client has."""

    record: WeightMark

    name = "private mark"
    reveals = "the private mark, which its reader could then erase or copy"

    @property
    def placement(self) -> WeightMark:
        """A mark that names the tensors to read."""
        return self.record

    def work(self) -> int:
        return sum(segment.bits * segment.size for segment in self.record.segments)

    def count(self, readings: Sequence[WeightReading]) -> Count:
        counts = [
            self._counted(_tally(self.record, weights), len(readings), aligned)
            for weights, aligned in readings
        ]
        return best_of(counts)


class SliceProof(PrivateMarkProof):
    """Counts a client's part of the common mark, which shows that its uploads were accepted."""

    name = "slice"
    reveals = "this client's slice"


@dataclass(frozen=True)
class CommonMarkProof(Proof):
    """Counts the server's mark: the bits of all slices together, and of each alone."""

    record: CommonMark

    name = "common mark"
    reveals = "the common mark, and with it every client's slice, but no client's private mark"

    @property
    def placement(self) -> WeightMark:
        """A mark that names the tensors to read. All slices lie in the same ones."""
        return self.record.slices[0]

    def work(self) -> int:
        clients = self.record.clients
        return sum(
            clients * (c.bits * c.weights + _SEGMENT_WORK)
            + _POSITION_WORK * max(min(math.prod(c.shape), MAX_POOL), clients * c.weights)
            for c in self.record.carriers
        )

    def count(self, readings: Sequence[WeightReading]) -> Count:
        return best_of([self._count_in(reading, len(readings)) for reading in readings])

    def _count_in(self, reading: WeightReading, readings: int) -> Count:
        each = [_tally(mark, reading.weights) for mark in self.record.slices]
        pooled = Tally(sum(t.matches for t in each), sum(t.trials for t in each), 0.5)
        chances = [corrected(tally.p_value, len(each) * readings) for tally in each]
        held = tuple(client for client, chance in enumerate(chances) if chance <= THRESHOLD)
        # When few clients took part, their slices drown among the rest; so either test counts.
        count = self._counted(pooled, 2 * readings, reading.aligned)
        return replace(
            count,
            p_value=min(count.p_value, corrected(min(chances), 2)),
            contributors=held,
            remarks=(f"Slices held: {as_ranges(held) or 'none'}.",),
        )

    def with_late_joiners(
        self, count: Count, readings: Sequence[WeightReading], clients: Sequence[int]
    ) -> Count:
        """Adds those of a registry's clients who joined later. It never changes the p-value."""
        late = [client for client in clients if client >= self.record.clients]
        if not late:
            return count
        held = []
        for client in late:
            mark = self.record.slice(client)
            best = min(_tally(mark, reading.weights).p_value for reading in readings)
            if corrected(best, len(clients) * len(readings)) <= THRESHOLD:
                held.append(client)
        count = replace(count, contributors=(*(count.contributors or ()), *held))
        return with_remark(count, f"Slices of late joiners held: {as_ranges(held) or 'none'}.")


@dataclass(frozen=True)
class ChallengeProof(Proof):
    """Counts the challenge's images to which the suspect gives the keyed label."""

    record: Challenge

    name = "challenge"
    unit = "challenge labels"
    reveals = "the challenge, which its reader could then block or teach to another model"

    @property
    def outcomes(self) -> int:
        return self.record.classes

    def work(self) -> int:
        return _WORK_A_QUERIED_VALUE * self.record.values

    def count(self, asks: Sequence[Ask]) -> Count:
        return best_of([self._counted(ask_challenge(ask, self.record), len(asks)) for ask in asks])


AnyProof = PrivateMarkProof | CommonMarkProof | ChallengeProof


def _tally(mark: WeightMark, weights: Weights) -> Tally:
    return Tally(mark.matches(weights), mark.length, 0.5)
