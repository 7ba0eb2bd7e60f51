"""The public record of which keys exist. It is made before training, and then only grows."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Final, Self

from pydantic import ValidationError

from fedseal.errors import FedsealError
from fedseal.registry.commitments import Commitment
from fedseal.registry.entries import (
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
from fedseal.registry.keys import Key, signing_key
from fedseal.registry.membership import Membership
from fedseal.registry.record import MAX_STAMPS, RegistryRecord, statement
from fedseal.storage import as_path, read_json, write_document

MAX_REGISTRY_BYTES = 64 << 20
VERSION: Final = 2


class Registry(RegistryRecord):
    """A registry that can be founded, added to and stored."""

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
        records = tuple(Institution(client=c, name=checked_name(names[c])) for c in named)
        draft = cls(
            version=VERSION,
            federation=server.federation,
            institutions=records or None,
            starting_model=starting_model,
            commitments=founders,
        )
        return draft._with(signature=signing_key(server.secret).sign(statement(draft.digest)))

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
        signature = signing_key(server.secret).sign(statement(draft.digest))
        return self._with(entries=(*earlier, entry.model_copy(update={"signature": signature})))

    def _with(self, **changes: Any) -> Self:
        # Not `model_copy`, which would keep the cached digests.
        own = {name: getattr(self, name) for name in type(self).model_fields}
        return self.model_validate(own | changes | {"version": VERSION})

    def save(self, path: Path) -> "Registry":
        """Returns what the file then holds. Nothing in it is ever replaced, only added to."""
        stored = load_registry(path) if path.exists() else None
        merged = self if stored is None else self._merged_with(stored, path)
        if merged != stored:
            write_document(path, merged.plain())
        return merged

    def _merged_with(self, stored: "Registry", path: Path) -> "Registry":
        shorter, longer = sorted((self, stored), key=lambda registry: len(registry.digests))
        if shorter.digest not in longer.digests:
            raise FedsealError(
                f"{path} commits to other keys, names or changes than these. Restore any missing "
                "key files, or start in a new folder."
            )
        stamps = tuple(dict.fromkeys((*(stored.stamps or ()), *(self.stamps or ())))) or None
        return longer if stamps == longer.stamps else longer._with(stamps=stamps)


def load_registry(source: str | os.PathLike[str] | Registry) -> Registry:
    if isinstance(source, Registry):
        return source
    path = as_path(source)
    content = read_json(path, "registry", MAX_REGISTRY_BYTES, VERSION, "fedseal-registry")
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
