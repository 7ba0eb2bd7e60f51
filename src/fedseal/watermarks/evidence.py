"""The marks that a key holds. A new kind is a field here and a class in `proofs`."""

import hashlib
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from fedseal.errors import CannotCheck
from fedseal.records import Bytes32, Record, canonical
from fedseal.settings import MAX_CLIENTS
from fedseal.watermarks.challenge import Challenge, StoredTrigger
from fedseal.watermarks.placement import CommonMark
from fedseal.watermarks.proofs import (
    AnyProof,
    ChallengeProof,
    CommonMarkProof,
    PrivateMarkProof,
    SliceProof,
)
from fedseal.watermarks.weight_mark import WeightMark
from fedseal.wording import party_name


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

    mark: WeightMark | None = None
    slice: WeightMark | None = None
    common: CommonMark | None = None
    challenge: Challenge | None = None
    trigger: StoredTrigger | None = None
    decoy: StoredTrigger | None = None
    """Another client's trigger, for the control."""

    @model_validator(mode="after")
    def _triggers_fit(self) -> Self:
        if self.trigger:
            for stored in filter(None, (self.trigger, self.decoy)):
                if not (self.challenge and stored.fits(self.challenge.shape)):
                    raise ValueError("a trigger does not fit the challenge's images")
        return self

    @property
    def owner(self) -> str:
        return party_name(self.client)

    def proofs(self) -> list[AnyProof]:
        """The test of each mark that the key holds."""
        proofs: list[AnyProof] = []
        if self.mark:
            proofs.append(PrivateMarkProof(self.mark))
        if self.slice:
            proofs.append(SliceProof(self.slice))
        if self.common:
            proofs.append(CommonMarkProof(self.common))
        if self.challenge:
            proofs.append(ChallengeProof(self.challenge))
        return proofs

    def decisive_proof(self) -> AnyProof:
        """The first that can give a verdict. A slice cannot, since every client's model has it."""
        for proof in self.proofs():
            if not isinstance(proof, SliceProof):
                return proof
        raise CannotCheck(f"The key of {self.owner} only signs the registry, and has no mark.")

    def committed_content(self) -> dict[str, Any]:
        """All that was fixed before training, which is all that decides a verdict."""
        return self.plain(without={"trigger", "decoy"})

    def disclosed_content(self) -> dict[str, Any]:
        return {name: value for name, value in self.committed_content().items() if name != "secret"}

    def evidence_digest(self) -> bytes:
        """A hash that an arbiter can check without the owner's secret."""
        return hashlib.sha256(canonical(self.disclosed_content()).encode()).digest()
