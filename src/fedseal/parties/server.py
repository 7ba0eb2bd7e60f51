"""The server of any scheme: its keys, its members, its rounds and its checkpoint."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

from torch import Tensor

from fedseal.errors import FedsealError
from fedseal.evidence.entries import StartingModel
from fedseal.evidence.keys import Key, key_name, load_key
from fedseal.evidence.registry import Commitment
from fedseal.federation.records import Broadcast, Receipt, Upload
from fedseal.federation.server import Progress
from fedseal.fingerprints.issuing import Fingerprinter
from fedseal.models.weights import Weights, aliases_of, require_form
from fedseal.parties.checkpoint import (
    CHECKPOINT_FILE,
    REGISTRY_FILE,
    State,
    read_checkpoint,
    write_checkpoint,
)
from fedseal.parties.frozen import FrozenTensors
from fedseal.parties.members import Acceptance, Members, Names
from fedseal.schemes.base import Scheme, ServerInputs
from fedseal.schemes.invitation import Invitation
from fedseal.settings import MAX_CLIENTS

NO_FEDERATION = bytes(32)


class Server:
    """Runs a scheme's server half, and keeps in `folder` all that it needs to go on after a kill.

    Making one refuses whatever can be refused, and writes nothing. Then call `open`.
    """

    def __init__(
        self,
        scheme: Scheme[Any],
        inputs: ServerInputs[Any],
        folder: Path,
        *,
        resume: bool = False,
        names: Names | None = None,
    ) -> None:
        weighting = inputs.aggregation.weighting or scheme.weighting
        aggregation = inputs.aggregation.model_copy(update={"weighting": weighting})
        self.scheme, self.folder, self._resume = scheme, folder, resume
        self.inputs = inputs = replace(inputs, aggregation=aggregation)
        self.aliases = aliases_of(inputs.model)
        file = self.key_file(None)
        self.key = scheme.server_key(inputs, load_key(file) if resume and file.exists() else None)
        self.members = Members(self.key, folder / REGISTRY_FILE, names or {}) if self.key else None
        self.issued: list[Key] = []
        self._issue_keys(max(inputs.clients, self._registered_places()))
        self.half = scheme.server_half(inputs, self.key, self.issued)
        self.half.clients = max(inputs.clients, self._registered_places())
        self.frozen = FrozenTensors(inputs.model, inputs.layout, folder)
        if resume and not self.frozen.take_stored() and self.frozen.weights:
            # The first release kept them in every checkpoint.
            self.frozen.take_from(
                (read_checkpoint(folder) or {}).get("server", {}).get("weights", {})
            )
        self.fingerprints: Fingerprinter | None = None
        self._lacking_frozen: set[int] = set()
        self._given_copies: set[int] = set()
        self._is_registered = False

    @property
    def round(self) -> int:
        """How many rounds have been closed."""
        return self.half.round

    @property
    def weights(self) -> Weights:
        """The shared model, without frozen tensors, heads or any client's fingerprint."""
        return self.half.weights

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

    def open(self) -> State:
        """Store the keys, and go on from the checkpoint. Returns what was saved beside it."""
        state = read_checkpoint(self.folder)
        if state and not self._resume:
            raise FedsealError(
                f"{self.folder} holds {state['server']['round']} rounds of training, which would "
                "be lost. Pass resume=True to go on from them, or choose a new folder."
            )
        if state:
            self._load(state)
        if self.key:
            self.key.save(self.key_file(None))
        self.frozen.store(replace=not self._resume)
        if self.scheme.issues_keys:
            self._register_issued_keys()
        return state or {}

    def _load(self, state: State) -> None:
        stored = state["server"].get("weights", self.weights)
        fits = all(n in stored and stored[n].shape == t.shape for n, t in self.weights.items())
        if not fits or state.get("federation", self.federation.hex()) != self.federation.hex():
            raise FedsealError(
                f"{self.folder / CHECKPOINT_FILE} is from another run, model or head. Restore this "
                "run's own checkpoint and keys, or start in a new folder."
            )
        self.half.load_state(state["server"])
        self._lacking_frozen = set(state.get("lacking_frozen", range(self.half.clients)))
        self._is_registered = True

    def save(self, **beside: Any) -> None:
        own = {
            "server": self.half.state(),
            "federation": self.federation.hex(),
            "head": list(self.inputs.layout.head_modules),
            "lacking_frozen": sorted(self._lacking_frozen),
        }
        write_checkpoint(self.folder, own | beside)

    def use_fingerprints(self, keeper: Fingerprinter) -> None:
        """From now on each client is sent a copy of its own, and the registry names the keeper."""
        self.fingerprints = keeper
        if self.members:
            self.members.add_keeper(keeper.public_key, self.round)

    def recipient(self, client: int) -> str:
        """The name under which a client's copies are on record."""
        return (self.members and self.members.name_of(client)) or f"client-{client}"

    def add_client(self, name: str | None = None) -> int:
        """Make a place for one more client, and return its number."""
        client = self.half.clients
        if client >= MAX_CLIENTS:
            raise FedsealError(f"The federation has reached the limit of {MAX_CLIENTS} clients.")
        if self.members:
            self.members.expect(client, name, replaces_key=False)
        self.half.clients += 1
        if self.scheme.issues_keys:
            self._issue_keys(self.half.clients)
            self._register_issued_keys()
        return client

    def remove(self, client: int) -> None:
        assert self.members
        self.members.remove(self._number(client), self.round)

    def invite(self, client: int, replace: bool = False) -> Invitation:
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
        if self.fingerprints:
            self.use_fingerprints(self.fingerprints)
        return self.digest

    def broadcast(self, client: int | None = None, *, last: bool = False) -> Broadcast:
        """What a client is sent. Without `client`, what all are sent, if that is one model."""
        if not self._is_registered:
            raise FedsealError("Call register() with the clients' commitments before training.")
        if client is None and self.sends_own_models:
            raise FedsealError("Each client has a copy of its own. Say whose: broadcast(to=N).")
        if client is not None and self.has_left(self._number(client)):
            raise FedsealError(f"Client {client} has left, and is sent nothing more.")
        weights = self.weights if client is None else self.model_for(int(client))
        lacks = bool(self._lacking_frozen) if client is None else client in self._lacking_frozen
        return Broadcast(self.round, weights | (self.frozen.weights if lacks else {}), last)

    @property
    def sends_own_models(self) -> bool:
        return self.fingerprints is not None or self.half.sends_own_models

    def model_for(self, client: int) -> Weights:
        """With fingerprints, the copy is on record before it is returned."""
        weights = self.half.model_for(client)
        if self.fingerprints is None:
            return weights
        self._given_copies.add(client)
        return self.fingerprints.issue(weights, self.recipient(client), self.round + 1)

    def receive(self, upload: Upload) -> None:
        restore = None
        if isinstance(upload.client, Integral) and 0 <= upload.client < self.half.clients:
            upload = replace(upload, client=int(upload.client), weights=self.as_own(upload.weights))
            fault = self.members.fault_of(upload) if self.members else None
            if self.fingerprints and upload.client not in self._given_copies:
                fault = fault or "follows no copy that was sent in this round"
            elif self.fingerprints:
                sender, sent = self.recipient(upload.client), self.half.model_for(upload.client)
                restore = partial(self.fingerprints.restore, sender=sender, sent=sent)
            if fault:
                return self.half.reject(Receipt(upload.client, False, fault))
            self._lacking_frozen.discard(upload.client)
        return self.half.receive(upload, restore)

    def start_from(self, weights: Mapping[str, Tensor], subject: str) -> None:
        """Begin a round from the model of an aggregator outside fedseal."""
        self.half.start_from(self.own_copy(weights, subject))
        self._given_copies = set()

    def own_copy(self, weights: Mapping[str, Tensor], subject: str) -> Weights:
        require_form(weights, self.weights, subject)
        own = self.as_own(weights)
        return {name: own[name].detach().to(t, copy=True) for name, t in self.weights.items()}

    def as_own(self, weights: Any) -> Any:
        """With tied tensors under one name, and in the model's types, which noise may change."""
        if not isinstance(weights, Mapping):
            return weights
        return {
            name: _in_type_of(tensor, self.weights.get(name))
            for name, tensor in weights.items()
            if name not in self.aliases
        }

    def with_aliases(self, weights: Weights) -> Weights:
        tied = {alias: weights[first] for alias, first in self.aliases.items() if first in weights}
        return weights | tied

    def close_round(self, averaged: Weights | None = None, *, save: bool = True) -> list[Receipt]:
        """`averaged` is the result of an outside aggregator, if there is one."""
        receipts = self.half.close_round(averaged)
        self._given_copies = set()
        if save:
            self.save()
        return receipts

    def finish(self, progress: Progress = lambda *_: None) -> None:
        """The scheme's work after the last round, which may complete the keys that it issued."""
        if self.fingerprints:
            self.fingerprints.remember(self.weights)
        self.half.finish(progress)
        if self.fingerprints:
            self.fingerprints.remember(self.weights)
        for key in self.issued:
            key.save(self.key_file(key.client))

    def _number(self, client: int) -> int:
        if not isinstance(client, Integral) or not 0 <= client < self.half.clients:
            raise FedsealError(
                f"Clients are numbered 0 to {self.half.clients - 1}, not {client}. "
                "add_client() makes a place for one more."
            )
        return int(client)

    def _registered_places(self) -> int:
        registry = self.members.registry if self.members else None
        numbers = [c for c in registry.members.current if c is not None] if registry else []
        return 1 + max(numbers, default=-1)

    def _issue_keys(self, clients: int) -> None:
        if self.scheme.issues_keys:
            assert self.key
            new = range(len(self.issued), clients)
            self.issued += [self.scheme.issued_key(self.inputs, self.key, c) for c in new]

    def _register_issued_keys(self) -> None:
        """Keys first: a registry must never commit to a key that is lost."""
        assert self.members
        keys = [key for key in self.issued if key.client is None or not self.has_left(key.client)]
        commitments = list(map(Commitment.to, keys))
        self.members.require_registrable(commitments)
        for key in keys:
            store_key(key, self.key_file(key.client))
        self.members.register(commitments, self.round, self._starting_model)
        self._is_registered = True

    def _starting_model(self) -> StartingModel:
        return StartingModel.of(self.inputs.model.state_dict())


def store_key(key: Key, file: Path) -> None:
    """One that is there already may have been completed since, and stays."""
    if not file.exists() or load_key(file).digest() != key.digest():
        key.save(file)


def _in_type_of(tensor: Any, own: Tensor | None) -> Any:
    if own is None or not (isinstance(tensor, Tensor) and tensor.is_floating_point()):
        return tensor
    if own.is_floating_point():
        return tensor.to(own.dtype)
    return tensor.round().to(own.dtype) if tensor.isfinite().all() else tensor
