"""A party's signed promise of which key it holds."""

from typing import Self

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from pydantic import Field

from fedseal.errors import FedsealError
from fedseal.records import Blob, Bytes32, Record
from fedseal.registry.keys import Key, public_key, signing_key
from fedseal.settings import MAX_CLIENTS


def is_signed(public: bytes, message: bytes, signature: bytes) -> bool:
    try:
        Ed25519PublicKey.from_public_bytes(public).verify(signature, message)
    except (InvalidSignature, ValueError):
        return False
    return True


class Commitment(Record):
    """A key's hashes, signed by its owner. They reveal nothing of the key."""

    client: int | None = Field(default=None, ge=0, lt=MAX_CLIENTS)
    public_key: Bytes32
    key_digest: Bytes32
    evidence_digest: Bytes32 | None = None
    """The hash of the key without its signing secret. A version 1 registry has none."""
    signature: Blob = b""

    @classmethod
    def to(cls, key: Key) -> Self:
        draft = cls(
            client=key.client,
            public_key=public_key(key.secret),
            key_digest=key.digest(),
            evidence_digest=key.evidence_digest(),
        )
        signature = signing_key(key.secret).sign(draft._statement(key.federation))
        return draft.model_copy(update={"signature": signature})

    def _statement(self, federation: bytes) -> bytes:
        hashes = " ".join(d.hex() for d in (self.key_digest, self.evidence_digest) if d)
        return f"fedseal commitment {federation.hex()} {self.client} {hashes}".encode()

    def holds_in(self, federation: bytes) -> bool:
        return is_signed(self.public_key, self._statement(federation), self.signature)

    def require_made_for(self, federation: bytes) -> None:
        if not self.holds_in(federation):
            raise FedsealError(
                f"Client {self.client}'s commitment is altered, or was made for another "
                "federation. Each client must commit to this server's invitation."
            )

    def is_same_key(self, other: "Commitment") -> bool:
        """Use this in place of `==`: a version 1 commitment to the same key has other bytes."""
        evidence = {self.evidence_digest, other.evidence_digest} - {None}
        own, theirs = ((c.client, c.public_key, c.key_digest) for c in (self, other))
        return own == theirs and len(evidence) <= 1
