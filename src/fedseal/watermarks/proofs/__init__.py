"""The kinds of evidence that a key can hold. A new kind is a file here and a line in `Evidence`."""

import hashlib
from functools import cache
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from fedseal.errors import CannotCheck
from fedseal.records import Bytes32, Record, canonical
from fedseal.settings import MAX_CLIENTS
from fedseal.verification.verdict import party_name
from fedseal.watermarks.challenge import Challenge, StoredTrigger
from fedseal.watermarks.placement import CommonMark
from fedseal.watermarks.proofs.base import DecisiveProof, Proof
from fedseal.watermarks.proofs.challenge import ChallengeProof
from fedseal.watermarks.proofs.common_mark import CommonMarkProof
from fedseal.watermarks.proofs.private_mark import PrivateMarkProof
from fedseal.watermarks.proofs.slice import SliceProof
from fedseal.watermarks.proofs.trigger import TriggerProof
from fedseal.watermarks.weight_mark import WeightMark


class Evidence(Record):
    """All of a key but its owner's secret: enough to check a suspect, and not to sign."""

    format: Literal["fedseal-key"] = "fedseal-key"
    version: Literal[1] = 1
    scheme: str = Field(pattern=r"^[^\p{C}\p{Zl}\p{Zp}]{1,100}$")
    """Any printable name, since others may add schemes."""
    client: int | None = Field(default=None, ge=0, lt=MAX_CLIENTS)
    """Absent in the server's key."""
    research: bool = False
    federation: Bytes32
    """The server's public key."""

    # The first decisive kind that a key holds gives its verdict.
    mark: Annotated[WeightMark | None, PrivateMarkProof] = None
    slice: Annotated[WeightMark | None, SliceProof] = None
    common: Annotated[CommonMark | None, CommonMarkProof] = None
    challenge: Annotated[Challenge | None, ChallengeProof] = None
    trigger: Annotated[StoredTrigger | None, TriggerProof] = None
    decoy: StoredTrigger | None = None
    """Another client's trigger, for the control."""

    @model_validator(mode="after")
    def _records_fit(self) -> Self:
        for proof in self.proofs():
            proof.validate()
        return self

    @property
    def owner(self) -> str:
        return party_name(self.client)

    def proofs(self) -> list[Proof[Any]]:
        held = ((kind, getattr(self, field)) for field, kind in _kinds(type(self)).items())
        return [kind(record, self) for kind, record in held if record is not None]

    def decisive_proof(self) -> DecisiveProof[Any]:
        for proof in self.proofs():
            if isinstance(proof, DecisiveProof):
                return proof
        raise CannotCheck(f"The key of {self.owner} only signs the registry, and has no mark.")

    def committed_content(self) -> dict[str, Any]:
        """All that was fixed before training, which is all that decides a verdict."""
        kinds = _kinds(type(self)).values()
        return self.plain({field for kind in kinds for field in kind.added_later})

    def disclosed_content(self) -> dict[str, Any]:
        return {name: value for name, value in self.committed_content().items() if name != "secret"}

    def evidence_digest(self) -> bytes:
        """A hash that an arbiter can check without the owner's secret."""
        return hashlib.sha256(canonical(self.disclosed_content()).encode()).digest()


@cache
def _kinds(holder: type[Evidence]) -> dict[str, type[Proof[Any]]]:
    return {
        name: note
        for name, field in holder.model_fields.items()
        for note in field.metadata
        if isinstance(note, type) and issubclass(note, Proof)
    }
