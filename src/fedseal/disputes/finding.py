"""What the arbiter found: a ruling on each claim, and which of them was dated first."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedseal.disputes.claims import Claim
from fedseal.disputes.grounds import Outcome
from fedseal.registry.entries import printable
from fedseal.registry.timestamps import Timestamp
from fedseal.suspects.suspect import Suspect


@dataclass(frozen=True)
class Ruling:
    """One claim, with the result of its test and its date."""

    file: Path
    sha256: str
    claim: Claim
    outcome: Outcome
    published: int | None
    """The position of the registry's digest that the arbiter gave."""
    dated: Timestamp | None = None
    also_dated: tuple[tuple[str, Timestamp], ...] = ()
    stamp_problems: tuple[str, ...] = ()

    @property
    def claimant(self) -> str:
        """A registry lends its names only to a claimant that it holds."""
        registry = None if self.outcome.position is None else self.claim.registry
        return self.claim.grounds.party(registry)

    @property
    def federation(self) -> bytes | None:
        """Known only if the registry bears the claim out."""
        registry = self.claim.registry
        return registry.federation if registry and self.outcome.position is not None else None

    def dates(self) -> Iterator[str]:
        if self.dated:
            yield f"The claimant's key existed by {self.dated}, says “{self.dated.authority}”."
        elif self.published is not None and self.federation:
            yield "The claimant's key is as old as the publication of the digest that was given."
        else:
            yield "The age of the claimant's key is unproven: no accepted timestamp covers it."
        yield from (f"{part} existed by {found}." for part, found in self.also_dated)
        yield from self.stamp_problems

    def lines(self) -> list[str]:
        found = self.outcome
        return [printable(line) for line in (found.headline, *found.details, *self.dates())]

    def to_dict(self) -> dict[str, Any]:
        registry = self.claim.registry
        return {
            "claim": str(self.file),
            "claim_sha256": self.sha256,
            "claimant": self.claimant,
            "claimant_key": self.claim.claimant.hex(),
            "verified": self.outcome.verified,
            "conclusive": self.outcome.conclusive,
            "p_value": self.outcome.p_value,
            "recipients": self.outcome.recipients,
            "committed": self.outcome.position is not None if registry else None,
            "registry_digest": registry.digest if registry else None,
            "dated": self.dated.time.isoformat() if self.dated else None,
            "authority": self.dated.authority if self.dated else None,
            "remarks": self.lines(),
            "notes": self.outcome.notes,
        }


@dataclass(frozen=True)
class Finding:
    """The rulings on all claims to one suspect."""

    suspect: Suspect
    base: Suspect | None
    rulings: tuple[Ruling, ...]

    @property
    def verified(self) -> bool:
        return any(ruling.outcome.verified for ruling in self.rulings)

    @property
    def conclusive(self) -> bool:
        return any(ruling.outcome.conclusive for ruling in self.rulings)

    @property
    def rivals(self) -> list[Ruling]:
        """An indication can be forged and stamped in advance, so it yields to a conclusive one."""
        upheld = [ruling for ruling in self.rulings if ruling.outcome.verified]
        return [ruling for ruling in upheld if ruling.outcome.conclusive] or upheld

    @property
    def first(self) -> Ruling | None:
        """The rival with the earliest timestamp. Members dated by one timestamp count as one."""
        dated = [(ruling.dated, ruling) for ruling in self.rivals if ruling.dated]
        if not dated:
            return None
        earliest, first = min(dated, key=lambda pair: pair[0].time)
        others = (date for date, _ in dated if date.digest != earliest.digest)
        return first if all(map(earliest.is_before, others)) else None

    def summary(self) -> list[str]:
        """The answer in a few sentences. The first says how sure it is."""
        if len(self.rulings) == 1:
            return [printable(self.rulings[0].outcome.headline)]
        upheld = sum(bool(ruling.outcome.verified) for ruling in self.rulings)
        count = f"{upheld} of {len(self.rulings)} claims to {self.suspect.name}"
        if not upheld:
            return [printable(f"NOT VERIFIED: none of the claims to {self.suspect.name} holds.")]
        word = "VERIFIED:" if self.conclusive else "VERIFIED, as an indication only:"
        why = "" if self.conclusive else ", but a claimant could have produced each of them"
        lines = [f"{word} {count}{why}.", self._precedence()]
        if len(self.rivals) < upheld:
            lines.append("A claim that is only an indication is left out, whatever its date.")
        return [printable(line) for line in lines]

    def _precedence(self) -> str:
        rivals, first = self.rivals, self.first
        if len(rivals) == 1:
            return f"Only {rivals[0].file} stands, by {rivals[0].claimant}."
        sides = {(ruling.federation, ruling.dated) for ruling in rivals}
        if rivals[0].federation and len(sides) == 1:
            return "The claims that stand come from one federation, so they are not rivals."
        if first is None and any(ruling.dated for ruling in rivals):
            return "The earliest timestamps are too close to say which was first."
        if first is None:
            return "No claim has an accepted timestamp, so none is shown to be first."
        undated = [str(ruling.file) for ruling in rivals if not ruling.dated]
        unknown = f" The age of {', '.join(undated)} is unproven." if undated else ""
        return f"Dated first: {first.file}, by {first.claimant}, at {first.dated}.{unknown}"

    def is_other_file(self, ruling: Ruling) -> bool:
        return ruling.claim.suspect_sha256 != self.suspect.sha256

    def to_dict(self) -> dict[str, Any]:
        leading = self.first or next(iter(self.rivals), self.rulings[0])
        return {
            "verified": self.verified,
            "conclusive": self.conclusive,
            "p_value": leading.outcome.p_value,
            "recipients": leading.outcome.recipients,
            "first": str(self.first.file) if self.first else None,
            "summary": self.summary(),
            "suspect": self.suspect.name,
            "suspect_sha256": self.suspect.sha256,
            "base_sha256": self.base.sha256 if self.base else None,
            "claims": [
                ruling.to_dict() | {"same_suspect": not self.is_other_file(ruling)}
                for ruling in self.rulings
            ],
        }

    def __str__(self) -> str:
        lines, is_alone = self.summary(), len(self.rulings) == 1
        for ruling in self.rulings:
            own = [*ruling.lines()[is_alone:], *map(printable, ruling.outcome.notes)]
            own += ["The claim was made about another file than this."] * self.is_other_file(ruling)
            lines += ["", printable(f"{ruling.file}, by {ruling.claimant}:")]
            lines += [f"  {line}" for line in own]
        return "\n".join(lines)
