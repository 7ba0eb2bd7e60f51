"""What the arbiter found: a ruling on each claim, and which of them was dated first."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedseal.disputes.claims import Claim
from fedseal.disputes.grounds import Outcome
from fedseal.disputes.parcel_verdict import Result
from fedseal.disputes.particulars import Particulars
from fedseal.registry.entries import printable
from fedseal.registry.timestamps import Timestamp
from fedseal.suspects.suspect import Suspect


@dataclass(frozen=True)
class Ruling:
    """One claim, with the result of its test and its date. It is true if the claim holds.

    Attributes:
        file: The claim's file.
        sha256: The hash of that file.
        claim: What the file says.
        outcome: The result of the test: `verified`, `conclusive`, `p_value`, `recipients` and
            `rests_on_keeper`.
        published: How many of the registry's entries the arbiter's digest covers, if it gave one.
        dated: The earliest accepted timestamp that covers the claimant's key.
        also_dated: The other parts of the claim that a timestamp covers, each with the earliest.
        stamp_problems: Why any of the registry's timestamps was not accepted.
    """

    file: Path
    sha256: str
    claim: Claim
    outcome: Outcome
    published: int | None
    dated: Timestamp | None = None
    also_dated: tuple[tuple[str, Timestamp], ...] = ()
    stamp_problems: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.outcome.verified)

    @property
    def claimant(self) -> str:
        """The claimant in words. A registry lends its names only to a claimant that it holds."""
        registry = None if self.outcome.position is None else self.claim.registry
        return self.claim.grounds.party(registry)

    @property
    def accused(self) -> dict[str, str]:
        """For each recipient that the claim accuses, the hash of its copy's unmarked model."""
        return self.claim.grounds.accused()

    @property
    def particulars(self) -> Particulars:
        """What the claimant states of the case: its reference, the legal names and `found_at`."""
        stated = self.claim.particulars
        return (stated and stated.only_about(self.accused)) or Particulars()

    @property
    def federation(self) -> bytes | None:
        """The server's public key, if the registry bears the claim out."""
        registry = self.claim.registry
        return registry.federation if registry and self.outcome.position is not None else None

    def dates(self) -> Iterator[str]:
        """What is known of the claim's age.

        Yields:
            One sentence for each date, and for each timestamp that was not accepted.
        """
        if self.dated:
            source = f"according to a timestamp signed by “{self.dated.signer}”"
            yield f"The claimant's key existed by {self.dated}, {source}."
        elif self.published is not None and self.federation:
            yield "The claimant's key is as old as the publication of the digest that was given."
        else:
            yield "The age of the claimant's key is unproven: no accepted timestamp covers it."
            if self.outcome.with_result(Result.PROVED):
                yield "A proof by a recipient's secret bits does not depend on that age."
        yield from (f"{part} existed by {found}." for part, found in self.also_dated)
        yield from self.stamp_problems

    def lines(self) -> list[str]:
        """The ruling in words.

        Returns:
            The answer, the details of the test and the dates, each as one line.
        """
        found = self.outcome
        account = self.claim.account.lines(self.accused) if self.claim.account else ()
        lines = (*found.opening(), *found.details, *account, *self.dates())
        return [printable(line) for line in lines]

    def to_dict(self) -> dict[str, Any]:
        """The ruling as `fedseal judge --json` lists it under "claims".

        Returns:
            A dictionary of plain values.
        """
        registry = self.claim.registry
        return {
            "claim": str(self.file),
            "claim_sha256": self.sha256,
            "claimant": self.claimant,
            "claimant_key": self.claim.claimant.hex(),
            "verified": self.outcome.verified,
            "conclusive": self.outcome.conclusive,
            "rests_on_keeper": self.outcome.rests_on_keeper,
            "p_value": self.outcome.p_value,
            "recipients": self.outcome.recipients,
            "proved": self.outcome.with_result(Result.PROVED),
            "refuted": self.outcome.with_result(Result.REFUTED),
            "readings": self.claim.grounds.readings(),
            "committed": self.outcome.position is not None if registry else None,
            "registry_digest": registry.digest if registry else None,
            "dated": self.dated.time.isoformat() if self.dated else None,
            "authority": self.dated.authority if self.dated else None,
            "unmarked_models": self.accused,
            "particulars": self.particulars.plain(),
            "account": self.claim.account.plain() if self.claim.account else None,
            "remarks": self.lines(),
            "notes": self.outcome.notes,
        }


@dataclass(frozen=True)
class Finding:
    """The answer of `judge`. In a condition it is true exactly when `verified` is.

    Attributes:
        suspect: The model in dispute, with its `name` and `sha256`.
        base: The public model, if one was given.
        rulings: One for each claim, in the order in which they were given.
        particulars: What the arbiter states of the case.
    """

    suspect: Suspect
    base: Suspect | None
    rulings: tuple[Ruling, ...]
    particulars: Particulars = field(default_factory=Particulars)

    def __bool__(self) -> bool:
        return self.verified

    @property
    def verified(self) -> bool:
        """Whether any claim holds."""
        return any(ruling.outcome.verified for ruling in self.rulings)

    @property
    def conclusive(self) -> bool:
        """Whether any claim holds in a way that its claimant could not have produced."""
        return any(ruling.outcome.conclusive for ruling in self.rulings)

    @property
    def rests_on_keeper(self) -> bool:
        """Whether a claim needs the keeper's word that a copy was its recipient's.

        Only the claims that hold count, if there are any.
        """
        counting = [ruling for ruling in self.rulings if ruling] or self.rulings
        return any(ruling.outcome.rests_on_keeper for ruling in counting)

    @property
    def rivals(self) -> list[Ruling]:
        """The claims that stand. An indication can be forged, so it yields to a conclusive one."""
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
        """The answer in words.

        Returns:
            A few sentences, which say how sure it is and whether it rests on the keeper's word.
        """
        if len(self.rulings) == 1:
            return [printable(line) for line in self.rulings[0].outcome.opening()]
        upheld = sum(bool(ruling.outcome.verified) for ruling in self.rulings)
        count = f"{upheld} of {len(self.rulings)} claims to {self.suspect.name}"
        if not upheld:
            headline = f"NOT VERIFIED: none of the claims to {self.suspect.name} holds."
            return [printable(headline), "So nothing here rests on a keeper's word."]
        word = "VERIFIED:" if self.conclusive else "VERIFIED, as an indication only:"
        why = "" if self.conclusive else ", but a claimant could have produced each of them"
        lines = [f"{word} {count}{why}.", *self._standing(), self._precedence()]
        if len(self.rivals) < upheld:
            lines.append("A claim that is only an indication is left out, whatever its date.")
        return [printable(line) for line in lines]

    def _standing(self) -> Iterator[str]:
        conclusive = [str(ruling.file) for ruling in self.rulings if ruling.outcome.conclusive]
        yield f"Conclusive: {', '.join(conclusive)}." if conclusive else "No claim is conclusive."
        resting = [str(r.file) for r in self.rulings if r and r.outcome.rests_on_keeper]
        if resting:
            yield f"Resting on the keeper's word: {', '.join(resting)}."
        else:
            yield "No claim that holds rests on a keeper's word."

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
        """Compares the suspect with the one that a claim was made about.

        Args:
            ruling: One of `rulings`.

        Returns:
            Whether their hashes differ.
        """
        return ruling.claim.suspect_sha256 != self.suspect.sha256

    def to_dict(self) -> dict[str, Any]:
        """The finding as `fedseal judge --json` prints it.

        Returns:
            A dictionary of plain values. Its p-value and recipients are the leading claim's.
        """
        leading = self.first or next(iter(self.rivals), self.rulings[0])
        return {
            "verified": self.verified,
            "conclusive": self.conclusive,
            "rests_on_keeper": self.rests_on_keeper,
            "p_value": leading.outcome.p_value,
            "recipients": leading.outcome.recipients,
            "first": str(self.first.file) if self.first else None,
            "summary": self.summary(),
            "suspect": self.suspect.name,
            "suspect_sha256": self.suspect.sha256,
            "base_sha256": self.base.sha256 if self.base else None,
            "particulars": self.particulars.plain(),
            "claims": [
                ruling.to_dict() | {"same_suspect": not self.is_other_file(ruling)}
                for ruling in self.rulings
            ],
        }

    def __str__(self) -> str:
        lines = self.summary()
        for ruling in self.rulings:
            own = ruling.lines()
            if len(self.rulings) == 1:
                del own[: len(ruling.outcome.opening())]  # that is the summary
            own += map(printable, ruling.outcome.notes)
            if self.is_other_file(ruling):
                own.append("The claim was made about another file than this.")
            lines += ["", printable(f"{ruling.file}, by {ruling.claimant}:")]
            lines += [f"  {line}" for line in own]
        return "\n".join(lines)
