"""How much of a mark a suspect shows, and how unlikely that is by chance."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fedseal.statistics import CONCLUSIVE, THRESHOLD


@dataclass(frozen=True, kw_only=True)
class Count:
    """The test of one suspect for one mark.

    Attributes:
        evidence: The kind of mark, such as "private mark" or "challenge".
        unit: What was counted, such as "bits".
        matches: How many of them the suspect gave as keyed.
        trials: How many the key fixes.
        tries: How many readings of the suspect were tried.
        p_value: The chance that a model made without the key does as well, corrected for `tries`.
        aligned: Whether the best reading was aligned to the reference.
        unfitted_p_value: The p-value without the readings that were aligned to the reference.
        contributors: For the common mark, the clients whose slices the suspect holds.
        base_p_value: The public model's p-value, if it was tested.
        shown_by_base: Whether the public model shows the mark too.
        remarks: What else the test found, as sentences.
    """

    evidence: str
    unit: str
    matches: int
    trials: int
    tries: int
    p_value: float
    aligned: bool = False
    unfitted_p_value: float = 1.0
    contributors: tuple[int, ...] | None = None
    base_p_value: float | None = None
    shown_by_base: bool = False
    remarks: tuple[str, ...] = ()

    @property
    def match_rate(self) -> float:
        """The share of the trials that match."""
        return self.matches / self.trials

    @property
    def shows_mark(self) -> bool:
        """Whether neither chance nor the public model explains the matches."""
        return self.p_value <= THRESHOLD and not self.shown_by_base

    def __str__(self) -> str:
        return (
            f"{self.matches} of {self.trials} {self.unit} match: p = {self.p_value:.2g}. A verdict "
            f"needs {THRESHOLD:g} or less, and a conclusive one {CONCLUSIVE:g}."
        )


def with_remark(count: Count, remark: str) -> Count:
    return replace(count, remarks=(*count.remarks, remark))


def best_of(counts: Sequence[Count]) -> Count:
    """The count with the most matches, and the best p-value that owes nothing to a reference."""
    best = max(counts, key=lambda count: count.matches)
    unfitted = min((count.p_value for count in counts if not count.aligned), default=1.0)
    return replace(best, unfitted_p_value=max(unfitted, best.p_value))
