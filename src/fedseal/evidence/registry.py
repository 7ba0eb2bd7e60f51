"""The public record, made before training, of which keys exist."""

import hashlib
import os
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from pydantic import Field, ValidationError

from fedseal.errors import FedsealError
from fedseal.evidence.keys import Key, key_name, load_key, public_key, signing_key
from fedseal.marks.record import Blob, Bytes32, Record, canonical
from fedseal.settings import MAX_CLIENTS
from fedseal.storage import read_json, write_document

MAX_REGISTRY_BYTES = 64 << 20


def is_signed(public: bytes, message: bytes, signature: bytes) -> bool:
    try:
        Ed25519PublicKey.from_public_bytes(public).verify(signature, message)
    except (InvalidSignature, ValueError):
        return False
    return True


def _statement(federation: bytes, client: int | None, key_digest: bytes) -> bytes:
    return f"fedseal commitment {federation.hex()} {client} {key_digest.hex()}".encode()


class Commitment(Record):
    """A key's hash, signed by its owner. It reveals nothing of the key."""

    client: int | None = Field(default=None, ge=0, lt=MAX_CLIENTS)
    public_key: Bytes32
    key_digest: Bytes32
    signature: Blob

    @classmethod
    def to(cls, key: Key) -> Self:
        digest = key.digest()
        return cls(
            client=key.client,
            public_key=public_key(key.secret),
            key_digest=digest,
            signature=signing_key(key.secret).sign(_statement(key.federation, key.client, digest)),
        )

    def holds_in(self, federation: bytes) -> bool:
        statement = _statement(federation, self.client, self.key_digest)
        return is_signed(self.public_key, statement, self.signature)


class Registry(Record):
    format: Literal["fedseal-registry"] = "fedseal-registry"
    version: Literal[1] = 1
    federation: Bytes32
    commitments: tuple[Commitment, ...] = Field(max_length=MAX_CLIENTS + 1)
    signature: Blob = b""

    @classmethod
    def gather(cls, server: Key, clients: Iterable[Commitment]) -> Self:
        commitments = sorted(clients, key=lambda commitment: commitment.client or 0)
        seen: set[int | None] = {None}
        for commitment in commitments:
            if commitment.client in seen or not commitment.holds_in(server.federation):
                raise FedsealError(
                    f"Client {commitment.client}'s commitment is repeated, or was made for "
                    "another federation. Each client must commit once, to this server's invitation."
                )
            seen.add(commitment.client)
        draft = cls(federation=server.federation, commitments=(Commitment.to(server), *commitments))
        signature = signing_key(server.secret).sign(draft._statement())
        return draft.model_copy(update={"signature": signature})

    @cached_property
    def digest(self) -> str:
        """The one value to publish before training."""
        return hashlib.sha256(canonical(self.plain({"signature"})).encode()).hexdigest()

    def _statement(self) -> bytes:
        return f"fedseal registry {self.digest}".encode()

    def is_intact(self) -> bool:
        return is_signed(self.federation, self._statement(), self.signature)

    def commitment_to(self, key: Key) -> Commitment | None:
        wanted = Commitment.to(key)
        return wanted if key.federation == self.federation and wanted in self.commitments else None

    def save(self, path: Path) -> None:
        """Refuses to replace another registry, whose digest may have been published."""
        if not path.exists():
            write_document(path, self.plain())
        elif load_registry(path).digest != self.digest:
            raise FedsealError(
                f"{path} commits to other keys than these. Restore any missing key files, or "
                "start in a new folder."
            )

    def store_with(self, keys: Iterable[Key], folder: Path) -> None:
        """Into a run's folder, keys first: a registry must never commit to a key that is lost."""
        path = folder / "registry.json"
        if path.exists():
            self.save(path)  # refuses if a key has gone missing
        for key in keys:
            file = folder / "keys" / key_name(key.client)
            # One that is there already may have been completed since.
            if not file.exists() or load_key(file).digest() != key.digest():
                key.save(file)
        self.save(path)


def load_registry(source: str | os.PathLike[str] | Registry) -> Registry:
    if isinstance(source, Registry):
        return source
    path = Path(source)
    content = read_json(path, "registry", MAX_REGISTRY_BYTES)
    if "secret" in content:
        raise FedsealError(f"{path} is a secret key, not a registry. Give the run's registry.json.")
    try:
        registry = Registry.model_validate(content)
    except ValidationError:
        raise FedsealError(
            f"{path} is damaged, altered or not a fedseal registry. Use the published copy."
        ) from None
    if not registry.is_intact():
        raise FedsealError(
            f"The registry {path} was altered or damaged: the server's signature does not match. "
            "Use the published copy."
        )
    return registry
