"""The Sanitizer paper's test: a client's recovered trigger on its keyed environment."""

from typing import TYPE_CHECKING

from fedseal.watermarks.challenge import StoredTrigger
from fedseal.watermarks.proofs.base import Findings, SupportingProof
from fedseal.watermarks.queries import ask_environment

if TYPE_CHECKING:
    from fedseal.verification.examination import Examination


class TriggerProof(SupportingProof[StoredTrigger]):
    """Measures the paper's WDR and its controls. They are one trial, so they decide nothing."""

    name = "trigger"
    added_later = ("trigger", "decoy")

    def validate(self) -> None:
        for stored in filter(None, (self.record, self.key.decoy)):
            if not (self.key.challenge and stored.fits(self.key.challenge.shape)):
                raise ValueError("a trigger does not fit the challenge's images")

    def report(self, examination: "Examination") -> Findings:
        assert self.key.challenge
        asks = examination.ways_to_ask(self.key.challenge)
        each = [ask_environment(ask, self.key) for ask in asks]
        rates = max(each, key=lambda rate: rate["wdr"] - rate["wdr_bare"])
        decoy = f", another's trigger {rates['wdr_decoy']:.0%}" if self.key.decoy else ""
        controls = f"Controls: bare environment {rates['wdr_bare']:.0%}{decoy}."
        return {**rates, "remarks": (f"WDR {rates['wdr']:.0%}. {controls}",)}
