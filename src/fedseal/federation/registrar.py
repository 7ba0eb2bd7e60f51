"""The part of a server that makes its keys, invites clients and keeps the registry."""

from collections.abc import Iterable
from numbers import Integral
from pathlib import Path
from typing import Any

from fedseal.errors import FedsealError
from fedseal.federation.checkpoint import REGISTRY_FILE
from fedseal.federation.frozen import FrozenTensors
from fedseal.federation.invitation import Invitation
from fedseal.federation.members import Acceptance
from fedseal.federation.scheme import Scheme, ServerInputs
from fedseal.registry.entries import StartingModel
from fedseal.registry.keys import Key, key_name, load_key
from fedseal.registry.members import Members, Names
from fedseal.registry.registry import Commitment
from fedseal.settings import MAX_CLIENTS

NO_FEDERATION = bytes(32)


class Registrar:
    """Enrols the clients of any scheme. One without marks has no keys and no registry."""

    def __init__(
        self,
        scheme: Scheme[Any],
        inputs: ServerInputs[Any],
        folder: Path,
        resume: bool,
        names: Names,
    ) -> None:
        self.scheme, self.inputs, self.folder = scheme, inputs, folder
        file = self.key_file(None)
        self.key = scheme.server_key(inputs, load_key(file) if resume and file.exists() else None)
        self.members = Members(self.key, folder / REGISTRY_FILE, names) if self.key else None
        self.clients = max(inputs.clients, self.members.places if self.members else 0)
        """How many numbers there are, with those of clients who have left or not yet joined."""
        self.issued: list[Key] = []
        self._issue_keys()
        self.frozen = FrozenTensors(inputs.model, inputs.layout, folder)
        self._lacking_frozen: set[int] = set()
        self._is_registered = False

    @property
    def round(self) -> int:
        """How many rounds have been closed."""
        return 0

    @property
    def federation(self) -> bytes:
        return self.key.federation if self.key else NO_FEDERATION

    @property
    def digest(self) -> str | None:
        """The registry's, as it stands."""
        return self.members.registry.digest if self.members and self.members.registry else None

    def key_file(self, client: int | None) -> Path:
        return self.folder / "keys" / key_name(client)

    def has_left(self, client: int) -> bool:
        return self.members is not None and self.members.has_left(client)

    def recipient(self, client: int) -> str:
        """The name under which a client's fingerprinted copies are on record."""
        return self.name_of(client) or f"client-{client}"

    def name_of(self, client: int) -> str | None:
        return self.members.name_of(client) if self.members else None

    def name_client(self, client: int, name: str) -> None:
        """The name goes on the client's copies, and into the registry if it has yet to join."""
        assert self.members
        self.members.expect(client, name, replaces_key=False)

    def add_client(self, name: str | None = None) -> int:
        """Make a place for one more client, and return its number."""
        if self.clients >= MAX_CLIENTS:
            raise FedsealError(f"The federation has reached the limit of {MAX_CLIENTS} clients.")
        if self.members:
            self.members.expect(self.clients, name, replaces_key=False)
        self.clients += 1
        self._issue_keys()
        self._store_keys()
        return self.clients - 1

    def remove(self, client: int) -> None:
        assert self.members
        self.members.remove(self._number(client), self.round)

    def invite(self, client: int, replace: bool = False) -> Invitation:
        """With `replace`, the client may register another key in place of one that it lost."""
        client, inputs = self._number(client), self.inputs
        if self.members:
            self.members.expect(client, None, replace)
        return Invitation(
            federation=self.federation,
            client=client,
            slice=self.scheme.slice_for(self.key, client) if self.key else None,
            scheme=self.scheme.name,
            settings=inputs.settings.model_dump(mode="json", exclude_none=True),
            head=inputs.layout.head_modules,
            frozen_digest=self.frozen.digest,
            wants_samples=inputs.aggregation.weighting == "samples",
            key_digest=self.members.key_digest(client) if self.members else None,
            replaces_key=replace,
        )

    def register(self, acceptances: Iterable[Acceptance]) -> str | None:
        """Put the clients' commitments in the registry, and return the digest to publish."""
        given = list(acceptances)
        clients = [self._number(acceptance.client) for acceptance in given]
        if len(set(clients)) < len(clients):
            raise FedsealError("A client's commitment is repeated. Each client must commit once.")
        if self.members and not self.scheme.issues_keys:
            commitments = [a.commitment for a in given if a.commitment]
            self.members.register(commitments, self.round, self._starting_model)
        self._lacking_frozen -= set(clients)
        self._lacking_frozen |= {a.client for a in given if a.needs_frozen}
        self._is_registered = True
        return self.digest

    def _number(self, client: int) -> int:
        if not isinstance(client, Integral) or not 0 <= client < self.clients:
            raise FedsealError(
                f"Clients are numbered 0 to {self.clients - 1}, not {client}. "
                "add_client() makes a place for one more."
            )
        return int(client)

    def _issue_keys(self) -> None:
        if self.scheme.issues_keys:
            assert self.key
            new = range(len(self.issued), self.clients)
            self.issued += [self.scheme.issued_key(self.inputs, self.key, c) for c in new]

    def _store_keys(self) -> None:
        """Keys come first, so that a registry never commits to a key that is lost."""
        if not (self.key and self.members):
            return
        keys = [key for client, key in enumerate(self.issued) if not self.has_left(client)]
        commitments = list(map(Commitment.to, keys))
        self.members.require_registrable(commitments)
        for key in (self.key, *keys):
            store_key(key, self.key_file(key.client))
        if self.scheme.issues_keys:
            self.members.register(commitments, self.round, self._starting_model)
            self._is_registered = True

    def _starting_model(self) -> StartingModel:
        return StartingModel.of(self.inputs.model.state_dict())


def store_key(key: Key, file: Path) -> None:
    """One that is there already may have been completed since, and stays."""
    if not file.exists() or load_key(file).digest() != key.digest():
        key.save(file)
