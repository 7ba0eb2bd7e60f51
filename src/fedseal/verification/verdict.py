"""The answer of a verification, and how it reads. It holds no secret."""

from dataclasses import asdict, dataclass
from typing import Any

from fedseal.statistics import CONCLUSIVE, THRESHOLD


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """The answer of `verify`. In a condition it is true exactly when `verified` is."""

    verified: bool
    conclusive: bool = False
    """Verified in a way that no claimant's search or choice of reference could have produced."""
    doubt: str | None = None
    """Why a positive verdict is only an indication."""
    p_value: float
    """The chance that a model made without the key does as well, corrected for `tries`."""
    evidence: str
    """The kind of evidence that was counted."""
    unit: str = "bits"
    matches: int
    trials: int
    match_rate: float
    tries: int
    scheme: str
    client: int | None
    suspect: str
    suspect_sha256: str | None
    key_digest: str
    research_key: bool
    committed: bool | None = None
    """None when no registry was given."""
    registry_digest: str | None = None
    institution: str | None = None
    """The owner's name in the registry."""
    aligned: bool = False
    unfitted_p_value: float = 1.0
    """The p-value without the readings that were aligned to the reference."""
    reference_sha256: str | None = None
    base_sha256: str | None = None
    base_p_value: float | None = None
    shown_by_base: bool = False
    slice_match_rate: float | None = None
    slice_p_value: float | None = None
    contributors: tuple[int, ...] | None = None
    wdr: float | None = None
    wdr_bare: float | None = None
    wdr_decoy: float | None = None
    remarks: tuple[str, ...] = ()
    """What else was found."""
    notes: tuple[str, ...] = ()
    """What limits the verdict."""

    def __bool__(self) -> bool:
        return self.verified

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"threshold": THRESHOLD, "conclusive_threshold": CONCLUSIVE}

    @property
    def owner(self) -> str:
        party = party_name(self.client)
        return f"{party} ({self.institution})" if self.institution else party

    @property
    def headline(self) -> str:
        mark = f"the {self.evidence} of {self.owner}"
        if self.conclusive:
            return f"VERIFIED: {self.suspect} carries {mark}."
        if self.verified:
            shows = f"{self.suspect} shows {mark}"
            return f"VERIFIED, as an indication only: {shows}, but {self.doubt}."
        if self.committed is False:
            return f"NOT VERIFIED: the key of {self.owner} is not committed in this registry."
        if self.shown_by_base and self.p_value <= THRESHOLD:
            return f"NOT VERIFIED: the public model shows {mark} too (p = {self.base_p_value:.2g})."
        return f"NOT VERIFIED: {self.suspect} does not show {mark}."

    @property
    def count(self) -> str:
        return (
            f"{self.matches} of {self.trials} {self.unit} match: p = {self.p_value:.2g}. A verdict "
            f"needs {THRESHOLD:g} or less, and a conclusive one {CONCLUSIVE:g}."
        )

    def __str__(self) -> str:
        return "\n".join([self.headline, self.count, *self.remarks, *self.notes])


def party_name(client: int | None) -> str:
    return "the server" if client is None else f"client {client}"


def as_ranges(numbers: tuple[int, ...] | list[int]) -> str:
    """Sorted numbers as "0-3, 7"."""
    present = set(numbers)
    starts = [number for number in numbers if number - 1 not in present]
    ends = [number for number in numbers if number + 1 not in present]
    return ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(starts, ends))
