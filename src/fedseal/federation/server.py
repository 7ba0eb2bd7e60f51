"""The server of any scheme: its rounds and its checkpoint."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

from torch import Tensor

from fedseal.errors import FedsealError
from fedseal.federation.checkpoint import (
    CHECKPOINT_FILE,
    State,
    read_checkpoint,
    write_checkpoint,
)
from fedseal.federation.members import Acceptance, refuse_unregistered
from fedseal.federation.messages import Broadcast, Receipt, Upload
from fedseal.federation.registrar import Registrar
from fedseal.federation.scheme import Scheme, ServerInputs
from fedseal.federation.server_half import Progress
from fedseal.fingerprints.issuing import Fingerprinter
from fedseal.models.weights import Weights, aliases_of, require_form
from fedseal.registry.members import Names


class Server(Registrar):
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
        inputs = replace(inputs, aggregation=aggregation)
        super().__init__(scheme, inputs, folder, resume, names or {})
        self._resume, self.aliases = resume, aliases_of(inputs.model)
        self.half = scheme.server_half(inputs, self.key, self.issued)
        if resume and self.frozen.weights and not self.frozen.take_stored():
            # The first release kept them in every checkpoint.
            state = read_checkpoint(folder) or {"server": {}}
            self.frozen.take_from(state["server"].get("weights", {}))
        self.fingerprints: Fingerprinter | None = None
        self._keepers = self.members.keepers_in_training if self.members else set()
        """The public keys of the keepers whose copies this federation has been sent."""
        self._given_copies: set[int] = set()
        self.has_stored_model = False
        """Whether `weights` came from a checkpoint."""

    @property
    def round(self) -> int:
        return self.half.round

    @property
    def weights(self) -> Weights:
        """The shared model, without frozen tensors, heads or any client's fingerprint."""
        return self.half.weights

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

    def _load(self, state: State) -> None:
        stored = state["server"].get("weights", self.weights)
        fits = all(n in stored and stored[n].shape == t.shape for n, t in self.weights.items())
        if not fits or state.get("federation", self.federation.hex()) != self.federation.hex():
            raise FedsealError(
                f"{self.folder / CHECKPOINT_FILE} is from another run, model or head. Restore this "
                "run's own checkpoint and keys, or start in a new folder."
            )
        self.half.load_state(state["server"])
        self._keepers |= set(state.get("keepers", ()))
        self.has_stored_model = "weights" in state["server"]
        self._lacking_frozen = set(state.get("lacking_frozen", range(self.clients)))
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

    def register(self, acceptances: Iterable[Acceptance]) -> str | None:
        super().register(acceptances)
        if self.fingerprints:  # it may have come before there was a registry
            self.use_fingerprints(self.fingerprints)
        return self.digest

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
        weights = self.weights if client is None else self.model_for(int(client))
        lacks = bool(self._lacking_frozen) if client is None else client in self._lacking_frozen
        frozen = self.frozen.weights if lacks else {}
        return Broadcast(self.round, weights | frozen, last, unregistered)

    def _unregistered(self, clients: Iterable[int]) -> tuple[int, ...]:
        return tuple(filter(self.members.is_unregistered, clients)) if self.members else ()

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
        if not isinstance(upload.client, Integral) or not 0 <= upload.client < self.clients:
            return self.half.reject(Receipt(upload.client, False, "comes from an unknown client"))
        client, restore = int(upload.client), None
        upload = replace(upload, client=client, weights=self.as_own(upload.weights))
        if self.members and (fault := self.members.fault_of(client, upload.key_digest)):
            return self.half.reject(Receipt(client, False, fault))
        if self.fingerprints:
            if client not in self._given_copies:
                return self.half.reject(Receipt(client, False, "follows no copy of this round"))
            sender, sent = self.recipient(client), self.half.model_for(client)
            restore = partial(self.fingerprints.restore, sender=sender, sent=sent)
        self._lacking_frozen.discard(client)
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
