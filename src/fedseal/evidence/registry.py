"""The public record of which keys exist. It is made before training, and then only grows."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, ValidationError

from fedseal.errors import FedsealError
from fedseal.evidence.commitments import Commitment as Commitment
from fedseal.evidence.commitments import is_signed as is_signed
from fedseal.evidence.entries import (
    Entry,
    Fingerprinted,
    Institution,
    Joined,
    Left,
    Replaced,
    Stamp,
    StartingModel,
    checked_name,
)
from fedseal.evidence.keys import Key, key_name, load_key, signing_key
from fedseal.evidence.membership import Membership, Standing
from fedseal.marks.record import Blob, Bytes32, Record, canonical
from fedseal.settings import MAX_CLIENTS
from fedseal.storage import as_path, read_json, write_document

MAX_REGISTRY_BYTES = 64 << 20
MAX_STAMPS = 1000
VERSION = 2


class Registry(Record):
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

    @classmethod
    def gather(
        cls,
        server: Key,
        clients: Iterable[Commitment],
        *,
        institutions: Mapping[int | None, str] | None = None,
        starting_model: StartingModel | None = None,
    ) -> Self:
        """`institutions` gives names by client number, and the server's under None."""
        founders = (Commitment.to(server), *sorted(clients, key=lambda c: c.client or 0))
        for commitment in founders:
            commitment.require_made_for(server.federation)
        members, names = Membership(founders), institutions or {}
        if strangers := [client for client in names if client not in members.current]:
            raise FedsealError(f"A name was given for client {strangers[0]!r}, who has no key.")
        named = [client for client in members.current if client in names]
        draft = cls(
            version=2,
            federation=server.federation,
            institutions=tuple(Institution(client=c, name=checked_name(names[c])) for c in named)
            or None,
            starting_model=starting_model,
            commitments=founders,
        )
        return draft._with(signature=signing_key(server.secret).sign(_statement(draft.digest)))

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
            is_signed(self.federation, _statement(digest), signature)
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

    def commitment_to(self, key: Key) -> Commitment | None:
        standing = self.standing_of(key)
        return standing.commitment if standing else None

    def join(
        self,
        server: Key,
        commitment: Commitment,
        institution: str | None = None,
        round: int | None = None,
    ) -> Self:
        """Like the other changes, this returns a new registry, and may safely be repeated."""
        if self.members.is_current(commitment):
            return self
        name = None if institution is None else checked_name(institution)
        return self._append(server, Joined(commitment=commitment, institution=name, round=round))

    def leave(self, server: Key, client: int, round: int | None = None) -> Self:
        self.members.require_known(client)
        if self.members.has_left(client):
            return self
        return self._append(server, Left(client=client, round=round))

    def replace(self, server: Key, commitment: Commitment, round: int | None = None) -> Self:
        if self.members.is_current(commitment):
            return self
        return self._append(server, Replaced(commitment=commitment, round=round))

    def add_fingerprints(
        self, server: Key, keeper: bytes, round: int | None = None, hashes: Iterable[bytes] = ()
    ) -> Self:
        """`keeper` is the public key of the keeper of fingerprints, and `hashes` what it holds."""
        new = tuple(h for h in hashes if (keeper, h) not in self.members.fingerprint_hashes)
        if keeper in self.members.keepers and not new:
            return self
        return self._append(server, Fingerprinted(keeper=keeper, hashes=new or None, round=round))

    def add_stamp(self, stamp: Stamp) -> Self:
        if len(stamps := tuple(dict.fromkeys((*(self.stamps or ()), stamp)))) > MAX_STAMPS:
            raise FedsealError(f"The registry has reached its limit of {MAX_STAMPS} timestamps.")
        return self._with(stamps=stamps)

    def _append(self, server: Key, entry: Entry) -> Self:
        if server.client is not None or server.federation != self.federation:
            raise FedsealError("Only the key of this registry's server can add an entry to it.")
        if isinstance(entry, Joined | Replaced):
            entry.commitment.require_made_for(self.federation)
        earlier = self.entries or ()
        draft = self._with(entries=(*earlier, entry))
        _ = draft.members  # refuses a change that makes no sense
        signature = signing_key(server.secret).sign(_statement(draft.digest))
        return self._with(entries=(*earlier, entry.model_copy(update={"signature": signature})))

    def _with(self, **changes: Any) -> Self:
        # Not `model_copy`, which would keep the cached digests.
        own = {name: getattr(self, name) for name in type(self).model_fields}
        return type(self)(**own | changes | {"version": VERSION})

    def save(self, path: Path) -> "Registry":
        """Returns what the file then holds. Nothing in it is ever replaced, only added to.

        So the same founders gathered again give the stored registry, with its entries and stamps.
        """
        stored = load_registry(path) if path.exists() else None
        merged = self if stored is None else self._merged_with(stored, path)
        if merged != stored:
            write_document(path, merged.plain())
        return merged

    def _merged_with(self, stored: "Registry", path: Path) -> "Registry":
        shorter, longer = sorted((self, stored), key=lambda registry: len(registry.digests))
        if shorter.digest in longer.digests:
            stamps = tuple(dict.fromkeys((*(stored.stamps or ()), *(self.stamps or ())))) or None
            return longer if stamps == longer.stamps else longer._with(stamps=stamps)
        if self.entries or self.stamps or not stored._was_founded_by(self.commitments):
            raise FedsealError(
                f"{path} commits to other keys than these. Restore any missing key files, or "
                "start in a new folder."
            )
        if self.institutions not in (None, stored.institutions):
            raise FedsealError(
                f"{path} names other institutions than these, and its digest may have been "
                "published. Give the same names, or start in a new folder."
            )
        return stored

    def _was_founded_by(self, founders: tuple[Commitment, ...]) -> bool:
        pairs = zip(founders, self.commitments)
        return len(founders) == len(self.commitments) and all(a.is_same_key(b) for a, b in pairs)

    def store_with(self, keys: Iterable[Key], folder: Path) -> "Registry":
        """Into a run's folder, keys first: a registry must never commit to a key that is lost."""
        path = folder / "registry.json"
        if path.exists():
            self.save(path)  # refuses if a key has gone missing
        for key in keys:
            file = folder / "keys" / key_name(key.client)
            # One that is there already may have been completed since.
            if not file.exists() or load_key(file).digest() != key.digest():
                key.save(file)
        return self.save(path)


def _statement(digest: str) -> bytes:
    return f"fedseal registry {digest}".encode()


def load_registry(source: str | os.PathLike[str] | Registry) -> Registry:
    if isinstance(source, Registry):
        return source
    path = as_path(source)
    content = read_json(path, "registry", MAX_REGISTRY_BYTES, VERSION)
    if "secret" in content:
        raise FedsealError(f"{path} is a secret key, not a registry. Give the run's registry.json.")
    try:
        registry = Registry.model_validate(content)
    except ValidationError:
        raise FedsealError(
            f"{path} is damaged, altered or not a fedseal registry. Use the published copy."
        ) from None
    registry.require_intact(f"The registry {path}")
    return registry
