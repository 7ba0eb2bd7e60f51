"""The answer of a trace: who is named, and how surely."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from fedseal.statistics import CONCLUSIVE
from fedseal.wording import stated_p_value

RESEARCH_NOTE = "The secret is a research one, which anyone can derive, so this proves nothing."
SUPPLIED_NOTE = (
    "The queries or the answers were supplied, and whoever knows the offsets could have picked "
    "them to suit. Only the suspect's answers to fedseal's own queries are conclusive."
)


@dataclass(frozen=True)
class Leak:
    """A recipient whose copy went into the suspect."""

    recipient: str
    """The name to which the copy was issued."""
    round: int
    """That of the copy which shows most."""
    model_id: str
    """The hash of that round's unmarked model and of how it was marked."""
    z: float
    """The score, in standard deviations, less what the recipient's uploads could explain."""
    p_value: float
    """Corrected for every recipient, round and reading that was tried."""
    share: float | None
    """How much of its offset is left: 1 for a copy as issued, 0.25 in the mean of four."""
    rounds: tuple[int, ...]
    """Every round whose copy shows on its own."""
    conclusive: bool = False
    """Whether no search for an offset that fits could have reached this score."""


@dataclass(frozen=True)
class Trace:
    """Who leaked a suspect. It is true if somebody is named."""

    recipients: tuple[str, ...]
    """Those who are named. The holder of a client's key is named client-N."""
    p_values: tuple[float, ...]
    """One for each recipient that is named, corrected for all that was tried."""
    keys_tried: int
    """How many recipients or keys were tested."""
    conclusive: bool = False
    """Somebody is named, and no search for a key that fits could have named any of them."""
    method: str = "keys"
    """What was tested: weights, scores, labels, text or keys."""
    leaks: tuple[Leak, ...] = ()
    """The round and the share of each named recipient's copy."""
    scores: dict[str, float] = field(default_factory=dict)
    """Each recipient's highest score, in standard deviations."""
    threshold: float | None = None
    """The score that names a recipient."""
    tries: int = 0
    """How many tests the p-values are corrected for."""
    undecided: int = 0
    """How many recipients show, but are not named because the keeper's record may lack a model."""
    unchecked: tuple[str, ...] = ()
    """For each key or model that gave no answer, the cause."""
    notes: tuple[str, ...] = ()
    """What was done to the suspect, and what to do next."""
    suspect: str | None = None
    """The address of a suspect on the Hub, with its commit."""
    base: str | None = None
    """The same for a base that was used."""

    @classmethod
    def of(
        cls,
        leaks: Sequence[Leak],
        method: str,
        scores: dict[str, float],
        threshold: float,
        tries: int,
    ) -> Self:
        return cls(
            recipients=tuple(leak.recipient for leak in leaks),
            p_values=tuple(leak.p_value for leak in leaks),
            keys_tried=len(scores),
            method=method,
            leaks=tuple(leaks),
            scores=scores,
            threshold=threshold,
            tries=tries,
        )

    def __bool__(self) -> bool:
        return bool(self.recipients)

    def to_dict(self) -> dict[str, Any]:
        """Returns the fields as JSON values, as `fedseal trace --json` prints them."""
        return asdict(self)

    def __str__(self) -> str:
        if self.method == "keys":
            lines = [
                f"The suspect carries {len(self.recipients) or 'none'} of {self.keys_tried} keys."
            ]
            lines += [
                f"  {name.replace('-', ' ')}: p = {p_value:.2g}, corrected for the number of keys"
                for name, p_value in zip(self.recipients, self.p_values)
            ]
        else:
            lines = [self._headline(), *map(_line_of, self.leaks)]
            others = [z for name, z in self.scores.items() if name not in self.recipients]
            highest = f" The highest score not named is {max(others):.1f}." if others else ""
            lines.append(f"Naming needs a score of {self.threshold:.1f}.{highest}")
        addresses = {"Suspect": self.suspect, "Base": self.base}
        lines += [f"{role}: {address}" for role, address in addresses.items() if address]
        return "\n".join([*lines, *(f"Note: {note}" for note in self.notes)])

    def _headline(self) -> str:
        among = f"of {self.keys_tried} recipients, by {self.method}"
        if self.undecided and not self.leaks:
            return f"UNDECIDED: fingerprints show, but uploads could explain them, {among}."
        if not self.leaks:
            return f"NOT TRACED: no fingerprint shows, {among}. That clears nobody."
        if self.conclusive:
            return f"TRACED to {len(self.leaks)} {among}. That is conclusive."
        if RESEARCH_NOTE in self.notes:
            reason = "the secret is a research one"
        elif SUPPLIED_NOTE in self.notes:
            reason = "fedseal did not draw the queries itself"
        else:
            reason = f"a search for offsets that fit could reach a p-value above {CONCLUSIVE:g}"
        return f"TRACED to {len(self.leaks)} {among}, as an indication: {reason}."


def _line_of(leak: Leak) -> str:
    rounds = leak.rounds if len(leak.rounds) > 1 else (leak.round,)
    noun = "rounds" if len(rounds) > 1 else "round"
    when = f"{noun} {', '.join(map(str, rounds))}"
    share = "" if leak.share is None else f", share {leak.share:.0%}"
    chance = stated_p_value(leak.p_value)
    return f"  {leak.recipient}: {when}{share}, score {leak.z:.1f}, {chance}"
