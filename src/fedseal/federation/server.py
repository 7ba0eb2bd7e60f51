"""The server of any scheme: its members, its rounds and its checkpoint."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

from torch import Tensor

from fedseal.default_device import ignores_default_device
from fedseal.errors import FedsealError
from fedseal.federation.checkpoint import (
    CHECKPOINT_FILE,
    REGISTRY_FILE,
    State,
    read_checkpoint,
    write_checkpoint,
)
from fedseal.federation.frozen import FrozenTensors
from fedseal.federation.invitation import Acceptance, Invitation
from fedseal.federation.messages import Broadcast, Receipt, Upload, refuse_unregistered
from fedseal.federation.scheme import Scheme, ServerInputs
from fedseal.federation.server_half import Progress
from fedseal.fingerprints.issuing import Fingerprinter
from fedseal.migrations.checkpoints import complete_checkpoint, frozen_tensors_in
from fedseal.models.weights import Weights, aliases_of, require_form
from fedseal.registry.commitments import Commitment
from fedseal.registry.entries import StartingModel
from fedseal.registry.keys import Key, key_name, load_key, store_key
from fedseal.registry.members import Members, Names
from fedseal.settings import MAX_CLIENTS

NO_FEDERATION = bytes(32)


@ignores_default_device
class Server:
    """Runs a scheme's server half, and keeps in `folder` all that it needs to go on after a kill.

    Making one refuses whatever can be refused, and writes nothing. Then call `open`. Under a
    scheme without marks there is no key and no registry, and `members` is None.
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
        inputs = replace(inputs, aggregation=aggregation)
        self.scheme, self.inputs, self.folder, self._resume = scheme, inputs, folder, resume
        file = self.key_file(None)
        self.key = scheme.server_key(inputs, load_key(file) if resume and file.exists() else None)
        self.members = Members(self.key, folder / REGISTRY_FILE, names or {}) if self.key else None
        self.clients = max(inputs.clients, self.members.places if self.members else 0)
        """How many numbers there are, with those of clients who have left or not yet joined."""
        self.issued: list[Key] = []
        self._issue_keys()
        self._is_registered = False

        self.half = scheme.server_half(inputs, self.key, self.issued)
        self.aliases = aliases_of(inputs.model)
        self.frozen = FrozenTensors(inputs.model, inputs.layout, folder)
        if resume and self.frozen.weights and not self.frozen.take_stored():
            self.frozen.take_from(frozen_tensors_in(read_checkpoint(folder)))
        self._lacking_frozen: set[int] = set()

        self.fingerprints: Fingerprinter | None = None
        self._keepers = self.members.keepers_in_training if self.members else set()
        """The public keys of the keepers whose copies this federation has been sent."""
        self._given_copies: set[int] = set()
        self.has_stored_model = False
        """Whether `weights` came from a checkpoint."""

    @property
    def round(self) -> int:
        """How many rounds have been closed."""
        return self.half.round

    @property
    def weights(self) -> Weights:
        """The shared model, without frozen tensors, heads or any client's fingerprint."""
        return self.half.weights

    @property
    def flagged(self) -> list[int]:
        """The clients that the scheme has caught cheating."""
        return sorted(self.half.flagged)

    @property
    def federation(self) -> bytes:
        return self.key.federation if self.key else NO_FEDERATION

    @property
    def digest(self) -> str | None:
        """The registry's, as it stands."""
        return self.members.registry.digest if self.members and self.members.registry else None

    # The folder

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
        self._store_keys()
        self.frozen.store(replace=not self._resume)
        return state or {}

    def _load(self, checkpoint: State) -> None:
        state = complete_checkpoint(checkpoint, self.federation, self.clients, self.weights)
        stored = state["server"]["weights"]
        fits = all(n in stored and stored[n].shape == t.shape for n, t in self.weights.items())
        if not fits or state["federation"] != self.federation.hex():
            raise FedsealError(
                f"{self.folder / CHECKPOINT_FILE} is from another run, model or head. Restore this "
                "run's own checkpoint and keys, or start in a new folder."
            )
        self.half.load_state(state["server"])
        self._keepers |= set(state.get("keepers", ()))
        self.has_stored_model = state["has_model"]
        self._lacking_frozen = set(state["lacking_frozen"])
        self._is_registered = True

    def save(self, **beside: Any) -> None:
        own = {
            "server": self.half.state(),
            "federation": self.federation.hex(),
            "head": list(self.inputs.layout.head_modules),
            "lacking_frozen": sorted(self._lacking_frozen),
        }
        keepers = {"keepers": sorted(self._keepers)} if self._keepers else {}
        write_checkpoint(self.folder, own | keepers | beside)

    def key_file(self, client: int | None) -> Path:
        return self.folder / "keys" / key_name(client)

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

    # Members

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
        if self.fingerprints:  # the keeper may have come before there was a registry
            self.use_fingerprints(self.fingerprints)
        return self.digest

    def _number(self, client: int) -> int:
        if not isinstance(client, Integral) or not 0 <= client < self.clients:
            raise FedsealError(
                f"Clients are numbered 0 to {self.clients - 1}, not {client}. "
                "add_client() makes a place for one more."
            )
        return int(client)

    # Fingerprints

    def use_fingerprints(self, keeper: Fingerprinter) -> None:
        """From now on each client is sent a copy of its own, and the registry names the keeper."""
        # A trace tells a leaker from the others by the models that followed, so one keeper must
        # hold them all.
        if self._keepers and keeper.public_key.hex() not in self._keepers:
            raise FedsealError(
                f"The federation in {self.folder} has been sent the fingerprints of another keeper "
                f"than {keeper.folder}. Give that keeper's folder, restored from a copy if need "
                "be, or start in a new folder."
            )
        self.fingerprints = keeper
        self._keepers.add(keeper.public_key.hex())
        if self.members:
            self.members.add_keeper(keeper.public_key, self.round)

    def require_keeper(self) -> None:
        """One unmarked model would let every client leak without a trace."""
        if self._keepers and self.fingerprints is None:
            raise FedsealError(
                f"The federation in {self.folder} is fingerprinted, and would now be sent unmarked "
                "models. Give its keeper again: pass fingerprints=Fingerprinter(FOLDER), or on "
                "Flower wrap the strategy in FingerprintStrategy."
            )

    # Rounds

    def broadcast(self, client: int | None = None, *, last: bool = False) -> Broadcast:
        """What a client is sent. Without `client`, what all are sent, if that is one model."""
        if not self._is_registered:
            raise FedsealError("Call register() with the clients' commitments before training.")
        self.require_keeper()
        if client is None and self.sends_own_models:
            raise FedsealError("Each client has a copy of its own. Say whose: broadcast(to=N).")
        if client is not None and self.has_left(self._number(client)):
            raise FedsealError(f"Client {client} has left, and is sent nothing more.")
        unregistered = self._unregistered(range(self.clients) if client is None else [client])
        if client is not None and unregistered:
            refuse_unregistered(client)
        weights = self.weights if client is None else self.model_for(int(client), is_sent=True)
        lacks = bool(self._lacking_frozen) if client is None else client in self._lacking_frozen
        frozen = self.frozen.weights if lacks else {}
        return Broadcast(self.round, weights | frozen, last, unregistered)

    def _unregistered(self, clients: Iterable[int]) -> tuple[int, ...]:
        return tuple(filter(self.members.is_unregistered, clients)) if self.members else ()

    @property
    def sends_own_models(self) -> bool:
        return self.fingerprints is not None or self.half.sends_own_models

    def model_for(self, client: int, is_sent: bool = False) -> Weights:
        """With fingerprints, the copy is on record before it is returned."""
        weights = self.half.model_for(client)
        if self.fingerprints is None:
            return weights
        self._given_copies.add(client)
        recipient = self.recipient(client)
        return self.fingerprints.issue(weights, recipient, self.round + 1, list_again=is_sent)

    def receive(self, upload: Upload) -> None:
        if not isinstance(upload.client, Integral) or not 0 <= upload.client < self.clients:
            return self.half.reject(Receipt(upload.client, False, "comes from an unknown client"))
        client, restore = int(upload.client), None
        upload = replace(upload, client=client, weights=self.as_own(upload.weights))
        if fault := self._fault_of_sender(upload):
            return self.half.reject(Receipt(client, False, fault))
        if self.fingerprints:
            if client not in self._given_copies:
                return self.half.reject(Receipt(client, False, "follows no copy of this round"))
            sender, sent = self.recipient(client), self.half.model_for(client)
            restore = partial(self.fingerprints.restore, sender=sender, sent=sent)
        self._lacking_frozen.discard(client)
        return self.half.receive(upload, restore)

    def _fault_of_sender(self, upload: Upload) -> str | None:
        if self.members is None:
            return None
        if self.scheme.issues_keys:  # the client does not hold its key until training is over
            return self.members.fault_of(upload.client, self.members.key_digest(upload.client))
        return self.members.fault_of(upload.client, upload.key_digest)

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

    def accepted(self) -> dict[int, tuple[Weights, float]]:
        """For an outside aggregator: each client's model that it may average, and its weight."""
        return self.half.accepted()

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

    def require_usable_result(self) -> None:
        """After `finish`, and before the model is handed out. A simulation only measures it."""
        if fault := self.half.fault_of_result():
            raise FedsealError(fault)


def _in_type_of(tensor: Any, own: Tensor | None) -> Any:
    if own is None or not (isinstance(tensor, Tensor) and tensor.is_floating_point()):
        return tensor
    if own.is_floating_point():
        return tensor.to(own.dtype)
    return tensor.round().to(own.dtype) if tensor.isfinite().all() else tensor
