"""The grounds of a claim that a suspect was made from copies that named recipients were sent."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from fedseal.disputes.grounds import SHA256, Case, Grounds, Outcome
from fedseal.errors import CannotCheck
from fedseal.evidence.registry import Registry
from fedseal.evidence.statistics import CONCLUSIVE, THRESHOLD, corrected, doubt, explained_by_base
from fedseal.evidence.suspects import Suspect
from fedseal.evidence.verification import cautions
from fedseal.fingerprints.folder import KeeperFolder
from fedseal.fingerprints.marking import Marking
from fedseal.fingerprints.offsets import commitment
from fedseal.fingerprints.result import Leak
from fedseal.fingerprints.scoring import CopyScore, score_copy
from fedseal.marks.record import Bytes32, Record

MAX_RECIPIENTS = 100
_FRAMING = (
    "This does not show that the recipient passed its copy on. The claimant made every copy, so "
    "it could have leaked this one itself, or put another name on it."
)
_RESEARCH = "the secret is a research one, which anyone can derive"
_PICKED = "its answers or prompts were supplied, and could have been picked to suit"


class IssuedCopy(Record):
    """What makes one recipient's copy of one attached model."""

    recipient: str = Field(min_length=1, max_length=1000)
    round: int = Field(ge=0, lt=1 << 32)
    secret: Bytes32
    """This recipient's alone."""
    model: str = Field(pattern=SHA256)
    scales: dict[str, Annotated[float, Field(ge=0, allow_inf_nan=False)]] = Field(min_length=1)
    ties: dict[str, str]

    @classmethod
    def of(cls, kept: KeeperFolder, leak: Leak) -> Self:
        marking = kept.models[leak.model_id].marking
        return cls(
            recipient=leak.recipient,
            round=leak.round,
            secret=kept.secret_of(leak.recipient),
            model=marking.sha256,
            scales=dict(marking.scales),
            ties=dict(marking.ties),
        )

    @property
    def marking(self) -> Marking:
        return Marking(self.model, self.scales, self.ties)

    def score(self, case: Case) -> CopyScore:
        weights = case.models[self.model]
        if not {*self.scales, *self.ties, *self.ties.values()} <= set(weights):
            raise CannotCheck("The claim marks tensors that its unmarked model does not have.")
        return case.subject.score(weights, self.marking, self.secret, case.architecture)

    def score_of(self, public: Suspect, case: Case) -> CopyScore:
        base = Suspect(public.name, public.stored, base=public)  # read as the suspect was
        return score_copy(base, case.models[self.model], self.marking, self.secret)


class LeakGrounds(Grounds):
    """The secrets of the accused recipients, and of no other."""

    kind: Literal["fingerprints"] = "fingerprints"
    copies: tuple[IssuedCopy, ...] = Field(min_length=1, max_length=MAX_RECIPIENTS)
    tries: int = Field(ge=1, lt=1 << 62)
    """How many tests the claimant says that it made. It can only weaken the claim."""
    research: bool = False

    @model_validator(mode="after")
    def _names_each_once(self) -> Self:
        distinct = ({c.recipient for c in self.copies}, {c.secret for c in self.copies})
        if any(len(values) < len(self.copies) for values in distinct):
            raise ValueError("a recipient or a secret is repeated")
        return self

    def party(self, registry: Registry | None) -> str:
        name = registry.members.names.get(None) if registry else None
        return f"{name}, as the issuer of the copies" if name else "the issuer of the copies"

    def assertion(self) -> str:
        names = ", ".join(f"“{copy.recipient}”" for copy in self.copies)
        return f"The suspect was made from what the claimant sent to {names}."

    def reveals(self) -> list[str]:
        return [
            "the unmarked model, which carries nobody's fingerprint",
            "each accused recipient's secret, with which its fingerprint can be removed or forged",
        ]

    def attached(self) -> set[str]:
        return {copy.model for copy in self.copies}

    def federation(self, registry: Registry | None) -> bytes | None:
        return registry.federation if registry else None

    def test(self, case: Case) -> Outcome:
        return self.outcome(case, [copy.score(case) for copy in self.copies])

    def outcome(self, case: Case, scores: Sequence[CopyScore]) -> Outcome:
        tested = {c.recipient: self._weigh(c, found, case) for c, found in zip(self.copies, scores)}
        shown = {name: p_value for name, (p_value, holds, _) in tested.items() if holds}
        if not shown:
            case.subject.suspect.require_no_doubt()
        position = case.registry.members.keepers.get(case.claimant) if case.registry else None
        if position is not None and case.published is not None and position > case.published:
            position = None
        suspect, names = case.subject.suspect.name, ", ".join(f"“{n}”" for n in sorted(shown))
        p_value = max(shown.values()) if shown else min(found[0] for found in tested.values())
        why = _RESEARCH if self.research else doubt(p_value)
        why = why or (_PICKED if any(found.answers_supplied_by_user for found in scores) else None)
        if case.registry and position is None:
            shown, headline = {}, "NOT VERIFIED: the issuer is not committed in this registry."
        elif not shown:
            headline = f"NOT VERIFIED: {suspect} is not shown to come from the copies claimed."
        elif why:
            headline = f"VERIFIED, as an indication only: {suspect} shows the fingerprint of "
            headline += f"{names}, but {why}."
        else:
            headline = f"VERIFIED: {suspect} carries the fingerprint of {names}."
        needs = f"A verdict needs {THRESHOLD:g} or less, and a conclusive one {CONCLUSIVE:g}."
        return Outcome(
            verified=bool(shown),
            conclusive=bool(shown) and not why,
            p_value=p_value,
            headline=headline,
            details=(*(line for _, _, line in tested.values()), needs),
            notes=(_FRAMING, *cautions(case.subject.examination(None, None))),
            position=position,
            also_registered=self._registered(case),
            recipients=tuple(sorted(shown)),
        )

    def _weigh(self, copy: IssuedCopy, found: CopyScore, case: Case) -> tuple[float, bool, str]:
        """The p-value, whether the copy shows, and a sentence that says so."""
        tries = max(self.tries, len(self.copies) * found.forms)
        p_value = corrected(found.p_value, math.ceil(tries / max(found.forms, 1)))
        line = f"“{copy.recipient}”, round {copy.round}: score {found.z:.1f}, p = {p_value:.2g}."
        holds = p_value <= THRESHOLD
        if holds and (public := case.subject.base):
            try:
                if explained_by_base(found.p_value, copy.score_of(public, case).p_value):
                    return p_value, False, f"{line} The public model shows it too."
            except CannotCheck as error:
                line += f" The public model could not be read in the suspect's place: {error}"
        return p_value, holds, line

    def _registered(self, case: Case) -> tuple[tuple[str, int], ...]:
        held = case.registry.members.fingerprint_hashes if case.registry else {}
        parts = {}
        for copy in self.copies:
            parts[f"The secret of “{copy.recipient}”"] = commitment(copy.recipient, copy.secret)
            parts[f"The unmarked model {copy.model[:16]}"] = copy.marking.id
        wanted = {part: (case.claimant, bytes.fromhex(digest)) for part, digest in parts.items()}
        return tuple((part, held[name]) for part, name in wanted.items() if name in held)
