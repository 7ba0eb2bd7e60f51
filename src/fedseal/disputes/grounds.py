"""What a claim rests on, and what testing it gives."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor

from fedseal.disputes.answers import Answers, Question
from fedseal.disputes.parcel_verdict import ParcelVerdict, Result, reasons
from fedseal.disputes.subject import Subject
from fedseal.fingerprints.digests import digests_matching, with_digests
from fedseal.formats.lazy_weights import LazyWeights
from fedseal.parcels.documents import SignedRequest
from fedseal.records import Record
from fedseal.registry.registry import Registry

Models = Mapping[str, Mapping[str, Tensor]]
"""The models that are attached to a claim, by their hashes."""
SHA256 = "^[0-9a-f]{64}$"
_KEEPER_MADE_THE_COPY = (
    "The keeper is the claimant. It made every copy, so it could have leaked this one itself, or "
    "put another name on it. Nothing here shows that the recipient ever had the copy, or passed "
    "it on."
)


@dataclass(frozen=True)
class Case:
    """Everything against which a claim's grounds are tested."""

    subject: Subject
    claimant: bytes
    """The public key that signed the claim."""
    models: Models
    registry: Registry | None = None
    published: int | None = None
    """The position of the registry's digest that the arbiter knows from elsewhere."""
    architecture: str | None = None
    """As the claimant names it."""
    answers: Answers = field(default_factory=Answers)


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """The result of testing a claim's grounds, with no regard to its date."""

    verified: bool | None
    """None if it could not be checked."""
    conclusive: bool = False
    p_value: float | None = None
    headline: str
    details: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    """What limits the result."""
    position: int | None = None
    """The registry's entry that holds the claimant's commitment."""
    also_registered: tuple[tuple[str, int], ...] = ()
    """What else of the claim the registry holds, and in which entry."""
    recipients: tuple[str, ...] = ()
    rests_on_keeper: bool = False
    """Whether only the keeper's word ties the copy to its recipient."""
    reliance: tuple[str, ...] = ()
    """Why the claim of a mark needs no keeper's word."""
    parcel_verdicts: Mapping[str, ParcelVerdict] = field(default_factory=dict)
    """For each accused whose fingerprint shows and whose copy came from a parcel."""
    awaits_disclosure: bool = False
    """Whether a disclosure is all that it lacks to be conclusive."""

    def with_result(self, result: Result) -> tuple[str, ...]:
        return tuple(name for name, own in self.parcel_verdicts.items() if own.result is result)

    def opening(self) -> list[str]:
        """The answer, whether it is conclusive, and whether it rests on the keeper's word."""
        return [self.headline, self._certainty(), self._on_keepers_word()]

    def _certainty(self) -> str:
        if self.conclusive:
            about = " about which copy the suspect was made from" if self.recipients else ""
            return (
                f"This claim is conclusive{about}: neither luck nor a search for a secret that "
                "fits could give such a match."
            )
        if self.verified:
            return "This claim is not conclusive, because the claimant could have made it fit."
        if self.with_result(Result.REFUTED):
            return "This claim is not upheld, because the evidence contradicts it."
        return "This claim is not upheld. That does not prove the opposite."

    def _on_keepers_word(self) -> str:
        why = reasons(self.parcel_verdicts)
        if not self.rests_on_keeper:
            return " ".join(["It does not rest on a keeper's word.", *self.reliance, *why])
        if not self.verified:
            return " ".join(
                [*why, "Had it been upheld, it would have rested on the keeper's word."]
            )
        if not why:
            return f"It rests on the keeper's word. {_KEEPER_MADE_THE_COPY}"
        if ordinary := [
            f"“{name}”" for name in self.recipients if name not in self.parcel_verdicts
        ]:
            why += (f"The keeper made the copy of {', '.join(ordinary)}, and could leak it.",)
        part = ", in part" if self.with_result(Result.PROVED) else ""
        return " ".join([f"It rests on the keeper's word{part}.", *why])


class Grounds(Record):
    """The evidence in a claim. Each kind of claim is a subclass."""

    @abstractmethod
    def party(self, registry: Registry | None) -> str:
        """Who makes the claim."""

    @abstractmethod
    def assertion(self) -> str:
        """What is claimed, as a sentence."""

    def accused(self) -> dict[str, str]:
        """For each recipient that is accused, the hash of its copy's unmarked model."""
        return {}

    def questions(self) -> dict[Question, SignedRequest]:
        """What each accused who was sent a parcel can answer with a disclosure."""
        return {}

    def readings(self) -> dict[str, str]:
        return {request.terms.recipient: text for (_, text), request in self.questions().items()}

    @abstractmethod
    def reveals(self) -> list[str]:
        """What the claim's reader learns."""

    @abstractmethod
    def attached(self) -> set[str]:
        """The hashes of the models that the test needs."""

    def opened(self, stored: LazyWeights, sha256: str) -> LazyWeights:
        """An attached model, from the tensors that a claim's file holds for it.

        Raises:
            ValueError: They do not match the hash.
        """
        if not stored or (digests := digests_matching(stored, sha256)) is None:
            raise ValueError("the model does not match its hash")
        return with_digests(stored, digests)

    @abstractmethod
    def federation(self, registry: Registry | None) -> bytes | None:
        """The public key of the server, where the claim names one."""

    @abstractmethod
    def test(self, case: Case) -> Outcome: ...
