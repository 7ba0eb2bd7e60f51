"""The answer of a verification, and how it reads. It holds no secret."""

from dataclasses import asdict, dataclass
from typing import Any

from fedseal.evidence.statistics import THRESHOLD


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """True in a condition exactly when `verified` is."""

    verified: bool
    p_value: float
    """The chance that a model made without the key does as well, corrected for `tries`."""
    evidence: str
    """What was counted: "private mark", "common mark" or "challenge"."""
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
    aligned: bool = False
    reference_sha256: str | None = None
    slice_match_rate: float | None = None
    slice_p_value: float | None = None
    contributors: tuple[int, ...] | None = None
    wdr: float | None = None
    wdr_bare: float | None = None
    wdr_decoy: float | None = None
    notes: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return self.verified

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"threshold": THRESHOLD}

    def __str__(self) -> str:
        owner = "the server" if self.client is None else f"client {self.client}"
        unit = "challenge labels" if self.evidence == "challenge" else "bits"
        if self.verified:
            lines = [f"VERIFIED: {self.suspect} carries the {self.evidence} of {owner}."]
        elif self.committed is False:
            lines = [f"NOT VERIFIED: the key of {owner} is not the one committed in this registry."]
        else:
            lines = [f"NOT VERIFIED: {self.suspect} does not show the {self.evidence} of {owner}."]
        lines.append(
            f"{self.matches} of {self.trials} {unit} match: p = {self.p_value:.2g}, "
            f"and a verdict needs {THRESHOLD:g} or less."
        )
        if self.slice_p_value is not None:
            shows = "shows" if self.slice_p_value <= THRESHOLD else "does not show"
            lines.append(
                f"Slice: {self.slice_match_rate:.0%} of its bits match (p = "
                f"{self.slice_p_value:.2g}), which {shows} that {owner} helped to train the body."
            )
        if self.contributors is not None:
            lines.append(f"Slices held: {as_ranges(self.contributors) or 'none'}.")
        if self.wdr is not None:
            decoy = "" if self.wdr_decoy is None else f", another's trigger {self.wdr_decoy:.0%}"
            lines.append(
                f"WDR {self.wdr:.0%}. Controls: bare environment {self.wdr_bare:.0%}{decoy}."
            )
        if self.committed:
            lines.append(
                f"The key is committed in the registry with digest {self.registry_digest}."
            )
        return "\n".join([*lines, *self.notes])


def as_ranges(numbers: tuple[int, ...] | list[int]) -> str:
    """Sorted numbers as "0-3, 7"."""
    present = set(numbers)
    starts = [number for number in numbers if number - 1 not in present]
    ends = [number for number in numbers if number + 1 not in present]
    return ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(starts, ends))
