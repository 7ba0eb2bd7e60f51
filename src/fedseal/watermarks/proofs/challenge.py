"""Keyed images with keyed labels, which need only the suspect's answers."""

from typing import TYPE_CHECKING

from fedseal.watermarks.challenge import Challenge
from fedseal.watermarks.proofs.base import DecisiveProof, Findings, best_of, counted
from fedseal.watermarks.queries import ask_challenge

if TYPE_CHECKING:
    from fedseal.verification.examination import Examination

_WORK_A_VALUE = 16  # each must also pass through the suspect


class ChallengeProof(DecisiveProof[Challenge]):
    """Counts the challenge's images to which the suspect gives the keyed label."""

    name = "challenge"
    unit = "challenge labels"
    by_queries = True
    reveals = "the challenge, which its reader could then block or teach to another model"

    @property
    def outcomes(self) -> int:
        return self.record.classes

    def work(self) -> int:
        return _WORK_A_VALUE * self.record.values

    def count(self, examination: "Examination") -> Findings:
        asks = examination.ways_to_ask(self.record)
        return best_of([counted(ask_challenge(ask, self.record), len(asks)) for ask in asks])
