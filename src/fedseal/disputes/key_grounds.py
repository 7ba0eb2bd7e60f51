"""The grounds of a claim that a suspect carries the mark of the claimant's key."""

from typing import Literal, Self

from pydantic import Field, model_validator

from fedseal.disputes.grounds import SHA256, Case, Grounds, Outcome
from fedseal.errors import FedsealError
from fedseal.records import Bytes32
from fedseal.registry.keys import Key, public_key
from fedseal.registry.membership import Standing
from fedseal.registry.registration import registration_in
from fedseal.registry.registry import Registry
from fedseal.verification.deciding import examine
from fedseal.watermarks.evidence import Evidence

MAX_WORK = 1 << 31
_OWN_KEY = "It concerns the claimant's own mark, and no copy that was issued to somebody."
_SIGNING_SECRET = (
    "the key's signing secret, because a version 1 registry commits only to the whole key, so "
    "its reader could sign in the owner's name"
)


def secret_to_reveal(key: Key, registry: Registry | None, is_allowed: bool) -> bytes | None:
    """The signing secret, if the registry cannot be checked without it and its owner agrees."""
    commitment = registry.commitment_to(key) if registry else None
    if commitment is None or commitment.evidence_digest is not None:
        return None
    if not is_allowed:
        raise FedsealError(
            f"No claim was made. It would hold {_SIGNING_SECRET}. Leave out --registry for a "
            "claim without a date, or add --reveal-secret if you trust the arbiter with the secret."
        )
    return key.secret


class KeyGrounds(Grounds):
    """A key without its signing secret."""

    kind: Literal["key"] = "key"
    evidence: Evidence
    secret: Bytes32 | None = None
    """Present only if the registry's commitment cannot be checked without it."""
    reference: str | None = Field(default=None, pattern=SHA256)
    """The claimant's own copy, if the suspect must be aligned to it."""

    @classmethod
    def of(
        cls,
        key: Key,
        registry: Registry | None,
        reference: str | None = None,
        reveal_secret: bool = False,
    ) -> Self:
        return cls(
            evidence=Evidence.model_validate(key.disclosed_content()),
            secret=secret_to_reveal(key, registry, reveal_secret),
            reference=reference,
        )

    @model_validator(mode="after")
    def _can_be_tested(self) -> Self:
        if self.evidence.plain() != self.evidence.committed_content():
            raise ValueError("it holds evidence that no commitment covers")
        if sum(proof.work() for proof in self.evidence.proofs()) > MAX_WORK:
            raise ValueError(f"its check would expand more than the limit of {MAX_WORK} values")
        return self

    def party(self, registry: Registry | None) -> str:
        name = registry.members.names.get(self.evidence.client) if registry else None
        party = f"{self.evidence.owner} of a federation under the scheme {self.evidence.scheme}"
        return f"{name}, as {party}" if name else party

    def assertion(self) -> str:
        kinds = " and the ".join(proof.name for proof in self.evidence.proofs()) or "mark"
        return f"The suspect carries the {kinds} of the claimant's key."

    def reveals(self) -> list[str]:
        revealed = [proof.reveals for proof in self.evidence.proofs()]
        if self.reference:
            revealed.append("the claimant's own copy of the model")
        if self.secret:
            revealed.append(_SIGNING_SECRET)
        return revealed

    def attached(self) -> set[str]:
        return {self.reference} if self.reference else set()

    def federation(self, registry: Registry | None) -> bytes:
        return self.evidence.federation

    def test(self, case: Case) -> Outcome:
        reference = case.models[self.reference] if self.reference else None
        examination = case.subject.examination(reference, case.architecture)
        standing, registration = None, None
        if case.registry:
            standing = self._standing(case.registry, case.claimant)
            registration = registration_in(case.registry, standing, case.published)
        verdict = examine(examination, self.evidence, registration)
        return Outcome(
            verified=verdict.verified,
            conclusive=verdict.conclusive,
            p_value=verdict.p_value,
            headline=verdict.headline,
            details=(str(verdict.count), *verdict.remarks),
            notes=verdict.notes,
            reliance=(_OWN_KEY,),
            position=standing.position if standing and verdict.committed else None,
        )

    def _standing(self, registry: Registry, claimant: bytes) -> Standing | None:
        """Only the commitment of the claim's signer counts: others may have read the evidence."""
        if self.secret:
            whole = Key.model_validate(self.evidence.plain() | {"secret": self.secret})
            return registry.standing_of(whole) if public_key(self.secret) == claimant else None
        return registry.standing_of_evidence(self.evidence, claimant)
