"""What every kind of evidence in a key provides."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

from fedseal.statistics import Tally, corrected

if TYPE_CHECKING:
    from fedseal.verification.examination import Examination
    from fedseal.watermarks.proofs import Evidence

Findings = dict[str, Any]
"""Fields of a verdict. Sentences for its reader go under "remarks"."""
Stored = TypeVar("Stored")


@dataclass(frozen=True)
class Proof(Generic[Stored]):
    """One kind of evidence: a record of a key, and how a suspect is tested for it."""

    record: Stored
    key: "Evidence"

    name: ClassVar[str]
    added_later: ClassVar[tuple[str, ...]] = ()
    """The key's fields that are filled in after training, so that no commitment covers them."""
    reveals: ClassVar[str] = ""
    """What the reader of a claim learns from the record, and could do with it."""

    def validate(self) -> None:
        """Raises `ValueError` if the record does not fit the rest of the key."""

    def work(self) -> int:
        """Roughly how many values a check must expand. A claim is refused past a limit."""
        return 0


class DecisiveProof(Proof[Stored], ABC):
    """Evidence on which a verdict can rest."""

    unit: ClassVar[str] = "bits"
    by_queries: ClassVar[bool] = False

    @property
    def outcomes(self) -> int:
        """A model made without the key gets each trial right once in this many times."""
        return 2

    @abstractmethod
    def count(self, examination: "Examination") -> Findings:
        """The suspect's best reading, as `best_of` gives it."""

    def report_members(self, examination: "Examination", clients: Sequence[int]) -> Findings:
        """What more can be said once a registry names the clients. It never changes a count."""
        return {}


class SupportingProof(Proof[Stored], ABC):
    """Evidence that is reported beside a verdict, and never decides it."""

    @abstractmethod
    def report(self, examination: "Examination") -> Findings: ...

    def found_without_verdict(self, examination: "Examination") -> str:
        """A sentence, if the suspect shows this although it gave no verdict."""
        return ""


def counted(tally: Tally, tries: int, aligned: bool = False) -> Findings:
    return {
        "matches": tally.matches,
        "trials": tally.trials,
        "match_rate": tally.rate,
        "tries": tries,
        "p_value": corrected(tally.p_value, tries),
        "aligned": aligned,
    }


def best_of(readings: Sequence[Findings]) -> Findings:
    """The reading with the most matches, and the best p-value that owes nothing to a reference."""
    unfitted = (reading["p_value"] for reading in readings if not reading["aligned"])
    best = max(readings, key=lambda reading: reading["matches"])
    return best | {"unfitted_p_value": max(min(unfitted, default=1.0), best["p_value"])}
