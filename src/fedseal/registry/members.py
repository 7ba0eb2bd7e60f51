"""The server's side of the registry: who may take part, with which key and under which name."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from fedseal.errors import FedsealError
from fedseal.registry.commitments import Commitment
from fedseal.registry.entries import Fingerprinted, StartingModel, checked_name
from fedseal.registry.keys import Key
from fedseal.registry.registry import Registry, load_registry

Names = Mapping[int | None, str]
"""Institutions' names by client number, and the server's under None."""


class Members:
    """Decides who is a member, and keeps registry.json.

    Every change is a signed entry, so earlier digests stay good.
    """

    def __init__(self, server: Key, file: Path, names: Names) -> None:
        self._server, self._file = server, file
        self._names = {party: checked_name(name) for party, name in names.items()}
        self.registry = load_registry(file) if file.exists() else None
        self._may_replace: set[int] = set()
        if self.registry and not self.registry.commitment_to(server):
            raise FedsealError(
                f"{file} commits to another key of the server, for another federation, model or "
                "settings. Restore any missing key files, or start in a new folder."
            )

    @property
    def places(self) -> int:
        """One more than the highest number in the registry."""
        parties = self.registry.members.current if self.registry else ()
        return max((1 + client for client in parties if client is not None), default=0)

    def key_digest(self, client: int) -> str | None:
        """Of the key with which a client takes part now."""
        if not self.registry or self.has_left(client):
            return None
        commitment = self.registry.members.current.get(client)
        return commitment.key_digest.hex() if commitment else None

    def has_left(self, client: int) -> bool:
        return self.registry is not None and self.registry.members.has_left(client)

    def is_unregistered(self, client: int) -> bool:
        """Whether a client has never committed to a key."""
        return self.registry is None or client not in self.registry.members.current

    @property
    def keepers_in_training(self) -> set[str]:
        """The keepers that a server added. One that `fedseal stamp` added has no round."""
        entries = (self.registry.entries or ()) if self.registry else ()
        keepers = (entry for entry in entries if isinstance(entry, Fingerprinted))
        return {entry.keeper.hex() for entry in keepers if entry.round is not None}

    def name_of(self, client: int) -> str | None:
        registered = self.registry.members.names.get(client) if self.registry else None
        return registered or self._names.get(client)

    def expect(self, client: int, name: str | None, replaces_key: bool) -> None:
        """Note what the operator said in inviting a client."""
        if name is not None:
            self._names[client] = checked_name(name)
        if replaces_key:
            self._may_replace.add(client)

    def require_registrable(self, commitments: Sequence[Commitment]) -> None:
        for commitment in commitments:
            client = commitment.client
            commitment.require_made_for(self._server.federation)
            assert client is not None
            known = self.key_digest(client) in (None, commitment.key_digest.hex())
            if not known and client not in self._may_replace:
                raise FedsealError(
                    f"{self._file} commits to another key of client {client}. Restore any missing "
                    "key files. If the key is lost for good, invite that client with replace=True."
                )

    def register(
        self, commitments: Sequence[Commitment], round: int, start: Callable[[], StartingModel]
    ) -> None:
        """The first call founds the registry. Later ones add what is new to it."""
        self.require_registrable(commitments)
        if self.registry is None:
            founders = {None, *(commitment.client for commitment in commitments)}
            names = {party: name for party, name in self._names.items() if party in founders}
            return self._store(
                Registry.gather(
                    self._server, commitments, institutions=names, starting_model=start()
                )
            )
        registry = self.registry
        for commitment in commitments:
            assert commitment.client is not None
            if self.key_digest(commitment.client):
                registry = registry.replace(self._server, commitment, round)
            else:
                name = self._names.get(commitment.client)
                registry = registry.join(self._server, commitment, name, round)
        self._may_replace -= {commitment.client for commitment in commitments}
        return self._store(registry)

    def remove(self, client: int, round: int) -> None:
        if self.registry is None:
            raise FedsealError("Nobody can leave before the clients are registered.")
        self._store(self.registry.leave(self._server, client, round))

    def add_keeper(self, keeper: bytes, round: int) -> None:
        if self.registry:
            self._store(self.registry.add_fingerprints(self._server, keeper, round))

    def _store(self, registry: Registry) -> None:
        if registry is not self.registry:
            self.registry = registry.save(self._file)

    def fault_of(self, client: int, key_digest: str | None) -> str | None:
        """Why the registry rules out a client's upload, or None if it does not."""
        if self.has_left(client):
            return "comes from a client that has left"
        if self.is_unregistered(client):
            return "would prove nothing until the client's commitment is passed to register()"
        if key_digest is None:
            return "lacks its key_digest, which must be sent with its other fields"
        if key_digest != self.key_digest(client):
            return "was made with a key that is not the registered one, and would prove nothing"
        return None
