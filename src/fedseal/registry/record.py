"""What a registry holds, its digests and signatures, and where a key stands in it."""

import hashlib
from functools import cached_property
from typing import Literal

from pydantic import Field

from fedseal.errors import FedsealError
from fedseal.records import Blob, Bytes32, Record, canonical
from fedseal.registry.commitments import Commitment, is_signed
from fedseal.registry.entries import Entry, Institution, Stamp, StartingModel
from fedseal.registry.keys import Key
from fedseal.registry.membership import Membership, Standing
from fedseal.settings import MAX_CLIENTS
from fedseal.watermarks.evidence import Evidence

MAX_STAMPS = 1000


def statement(digest: str) -> bytes:
    return f"fedseal registry {digest}".encode()


class RegistryRecord(Record):
    """The founders' commitments, and the signed entries that were appended since."""

    format: Literal["fedseal-registry"] = "fedseal-registry"
    version: Literal[1, 2] = 1
    federation: Bytes32
    institutions: tuple[Institution, ...] | None = Field(default=None, max_length=MAX_CLIENTS + 1)
    starting_model: StartingModel | None = None
    commitments: tuple[Commitment, ...] = Field(max_length=MAX_CLIENTS + 1)
    signature: Blob = b""
    entries: tuple[Entry, ...] | None = Field(default=None, max_length=MAX_CLIENTS)
    stamps: tuple[Stamp, ...] | None = Field(default=None, max_length=MAX_STAMPS)

    def hashed_text(self, position: int) -> bytes:
        """The text whose SHA-256 is the digest after this many entries."""
        return self._chain[position]

    @cached_property
    def _chain(self) -> list[bytes]:
        # The version is fixed here, so that appending to a version 1 registry keeps its digest.
        texts = [canonical(self.plain({"signature", "entries", "stamps"}) | {"version": 1})]
        for entry in self.entries or ():
            previous = hashlib.sha256(texts[-1].encode()).hexdigest()
            texts.append(canonical({"previous": previous, "entry": entry.plain({"signature"})}))
        return [text.encode() for text in texts]

    @cached_property
    def digests(self) -> tuple[str, ...]:
        """The founding digest, and the one after each entry. Each covers all that came before."""
        return tuple(hashlib.sha256(text).hexdigest() for text in self._chain)

    @property
    def digest(self) -> str:
        """The value to publish: before training, and again after each entry."""
        return self.digests[-1]

    @cached_property
    def members(self) -> Membership:
        return Membership(self.commitments, self.institutions, self.entries)

    def is_intact(self) -> bool:
        signatures = [self.signature, *(entry.signature for entry in self.entries or ())]
        return all(
            is_signed(self.federation, statement(digest), signature)
            for digest, signature in zip(self.digests, signatures)
        )

    def require_intact(self, subject: str) -> None:
        if not self.is_intact():
            raise FedsealError(
                f"{subject} was altered or damaged: the server's signature does not match. Use "
                "the published copy."
            )
        try:
            _ = self.members
        except FedsealError as error:
            raise FedsealError(f"{subject} contradicts itself. {error}") from None

    def standing_of(self, key: Key) -> Standing | None:
        """Of a key that is or was a member's."""
        if key.federation != self.federation:
            return None
        wanted = Commitment.to(key)
        held = self.members.history.get(key.client, ())
        return next(
            (standing for standing in held if standing.commitment.is_same_key(wanted)), None
        )

    def standing_of_evidence(self, evidence: Evidence, signer: bytes) -> Standing | None:
        """Of a key that is known without its secret, and by its owner's public key."""
        if evidence.federation != self.federation:
            return None
        wanted = (signer, evidence.evidence_digest())
        for standing in self.members.history.get(evidence.client, ()):
            held = standing.commitment
            if (held.public_key, held.evidence_digest) == wanted:
                return standing if held.holds_in(self.federation) else None
        return None

    def commitment_to(self, key: Key) -> Commitment | None:
        standing = self.standing_of(key)
        return standing.commitment if standing else None
