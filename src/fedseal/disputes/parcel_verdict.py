"""What a recipient's signed request shows about a claim against it."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto


class Result(Enum):
    PROVED = auto()
    """The suspect shows bits that only the recipient knew."""
    UNBOUND = auto()
    """The same, but nothing shows that the request is the recipient's, or for this keeper."""
    OPEN = auto()
    """Nothing shows the bits, so the keeper could have made the suspect."""
    REFUTED = auto()


@dataclass(frozen=True)
class ParcelVerdict:
    """The result for one accused whose fingerprint is in the suspect, and who was sent a parcel."""

    result: Result
    reason: str
    """For the finding's first lines, with {name} for whom it is about."""
    details: tuple[str, ...] = ()
    p_value: float = 1.0
    """The chance that the bits which were compared would agree so well by luck."""

    @property
    def shows_bits(self) -> bool:
        return self.result in (Result.PROVED, Result.UNBOUND)


def reasons(verdicts: Mapping[str, ParcelVerdict]) -> tuple[str, ...]:
    """Each reason once, for all whom it concerns."""
    names: dict[str, list[str]] = {}
    for name, verdict in verdicts.items():
        names.setdefault(verdict.reason, []).append(f"“{name}”")
    return tuple(
        reason.format(name=own[0])
        if len(own) == 1
        else f"For each of {', '.join(own)}: {reason.format(name='the recipient')}"
        for reason, own in names.items()
    )
