"""A client's own bits, in weights that no other client has."""

from typing import TYPE_CHECKING

from fedseal.models.weights import Weights
from fedseal.statistics import Tally
from fedseal.watermarks.proofs.base import DecisiveProof, Findings, best_of, counted
from fedseal.watermarks.weight_mark import WeightMark

if TYPE_CHECKING:
    from fedseal.verification.examination import Examination


def tally_bits(mark: WeightMark, weights: Weights) -> Tally:
    return Tally(mark.matches(weights), mark.length, 0.5)


class PrivateMarkProof(DecisiveProof[WeightMark]):
    """Counts the bits of a client's mark that the suspect's weights give."""

    name = "private mark"
    reveals = "the private mark, which its reader could then erase or copy"

    def work(self) -> int:
        return sum(segment.bits * segment.size for segment in self.record.segments)

    def count(self, examination: "Examination") -> Findings:
        readings = examination.readings(self.record)
        return best_of(
            [
                counted(tally_bits(self.record, weights), len(readings), aligned)
                for weights, aligned in readings
            ]
        )
