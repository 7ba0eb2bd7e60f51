"""The server's mark: every client's slice, in the body that all of them share."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from fedseal.expansion import MAX_POOL
from fedseal.models.weights import Weights
from fedseal.statistics import THRESHOLD, Tally, corrected
from fedseal.verification.verdict import as_ranges
from fedseal.watermarks.placement import CommonMark
from fedseal.watermarks.proofs.base import DecisiveProof, Findings, best_of, counted
from fedseal.watermarks.proofs.private_mark import tally_bits

if TYPE_CHECKING:
    from fedseal.verification.examination import Examination

# What one segment's bookkeeping and one position's sorting cost, in expanded values.
_SEGMENT_WORK, _POSITION_WORK = 10_000, 32


class CommonMarkProof(DecisiveProof[CommonMark]):
    """Counts the bits of all slices together, and of each alone."""

    name = "common mark"
    reveals = "the common mark, and with it every client's slice, but no client's private mark"

    def work(self) -> int:
        clients = self.record.clients
        return sum(
            clients * (c.bits * c.weights + _SEGMENT_WORK)
            + _POSITION_WORK * max(min(math.prod(c.shape), MAX_POOL), clients * c.weights)
            for c in self.record.carriers
        )

    def count(self, examination: "Examination") -> Findings:
        readings = examination.readings(self.record.slices[0])
        return best_of([self._count(*reading, len(readings)) for reading in readings])

    def report_members(self, examination: "Examination", clients: Sequence[int]) -> Findings:
        late = [client for client in clients if client >= self.record.clients]
        if not late:
            return {}
        readings = examination.readings(self.record.slices[0])
        held = []
        for client in late:
            best = min(tally_bits(self.record.slice(client), w).p_value for w, _ in readings)
            held += [client] * (corrected(best, len(clients) * len(readings)) <= THRESHOLD)
        remark = f"Slices of late joiners held: {as_ranges(held) or 'none'}."
        return {"contributors": tuple(held), "remarks": (remark,)}

    def _count(self, weights: Weights, aligned: bool, readings: int) -> Findings:
        each = [tally_bits(mark, weights) for mark in self.record.slices]
        pooled = Tally(sum(t.matches for t in each), sum(t.trials for t in each), 0.5)
        chances = [corrected(tally.p_value, len(each) * readings) for tally in each]
        # When few clients took part, their slices drown among the rest; so either test counts.
        found = counted(pooled, 2 * readings, aligned)
        held = tuple(client for client, chance in enumerate(chances) if chance <= THRESHOLD)
        return found | {
            "p_value": min(found["p_value"], corrected(min(chances), 2)),
            "contributors": held,
            "remarks": (f"Slices held: {as_ranges(held) or 'none'}.",),
        }
