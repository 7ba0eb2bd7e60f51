"""A client of any scheme that trains the user's own model in place."""

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fedseal.data.datasets import from_dataset
from fedseal.data.rows import Collate
from fedseal.errors import CannotCheck, FedsealError
from fedseal.federation.client import Client
from fedseal.federation.frozen import FrozenTensors
from fedseal.federation.invitation import Invitation
from fedseal.federation.messages import Broadcast, Phase, Plan, Upload
from fedseal.federation.scheme import ClientInputs, Scheme
from fedseal.federation.training import Job, Measure, Optimisation, Recipe, Trainer
from fedseal.loops.keywords import client_settings
from fedseal.loops.penalty import added_to_gradients
from fedseal.models.calls import Inputs
from fedseal.models.copying import copy_model
from fedseal.models.layout import Layout, set_part, within
from fedseal.models.weights import (
    Weights,
    device_of,
    is_finite,
    load_weights,
    require_form,
    tensors_of,
    weights_of,
)
from fedseal.registry.keys import Secrets
from fedseal.schemes.catalogue import DEFAULT_SCHEME, scheme_named
from fedseal.storage import pack, read_bytes, unpack, write_atomically, write_weights


class LoopClient:
    """Keeps one client's private head and marks, and trains `model` in place.

    `example` is a batch of inputs. `folder` gets the client's key, its head, and after the last
    broadcast its model; given the same folder again, it is the same client. The invitation
    carries the server's head and settings. Of `settings`, only the private ones count.
    """

    def __init__(
        self,
        model: nn.Module,
        example: Inputs,
        *,
        invitation: bytes,
        folder: str | os.PathLike[str],
        head: Sequence[str] | None = None,
        head_epochs: int = 10,
        body_epochs: int = 1,
        preset: str = "default",
        **settings: Any,
    ) -> None:
        invited, home = Invitation.from_bytes(invitation), Path(folder)
        scheme = scheme_named(invited.scheme or DEFAULT_SCHEME)
        own = client_settings(scheme, invited, preset, settings)
        self._model, self._example = model, example
        self._layout = layout = _layout(scheme, invited, model, example, head)
        start = weights_of(model, layout.head)
        inputs = ClientInputs(invited, layout, start, own, body_epochs, head_epochs)
        self._client = Client(scheme, inputs, Secrets(home / "keys"))
        self.key_file = self._client.key_file
        self.model_file = home / "models" / f"client-{invited.client}.safetensors"
        self._state_file = home / f"state-{invited.client}.safetensors"
        if self._state_file.exists():
            if self._client.key and not self.key_file.exists() and not invited.replaces_key:
                self._client.refuse_lost_key()
            content = read_bytes(self._state_file, "head")
            self._client.half.load_state(unpack(content, str(self._state_file)))
        self._frozen = FrozenTensors(model, layout, home)
        self._needs_frozen = not self._find_frozen(invited.frozen_digest)
        self._acceptance = self._client.accept(self._needs_frozen)
        self._phase: Phase | None = None
        self._upload: Upload | None = None
        self._samples: int | None = None
        self._adds_penalty = False
        self.is_marked: bool | None = None
        """After the last broadcast, whether the model verifies with this client's key."""

    def _find_frozen(self, digest: str | None) -> bool:
        """Whether this client has the server's frozen tensors, in its model or in its folder."""
        frozen = self._frozen
        if digest and frozen.digest == digest:
            frozen.store()
        elif frozen.take_stored() and digest in (None, frozen.digest):
            load_weights(self._model, frozen.weights)
        elif digest:
            return False
        return True

    @property
    def commitment(self) -> bytes:
        """For the server's registry. It reveals nothing of the key."""
        return self._acceptance.to_bytes()

    def epochs(self, broadcast: Broadcast) -> Iterator[str]:
        """Train one epoch for each item, "head" or "body". The other part is frozen meanwhile."""
        plan, self._samples = self._begin(broadcast), None
        try:
            for self._phase in plan.phases:
                for _ in range(self._phase.epochs):
                    set_part(self._model, self._layout, self._phase.part)
                    self._model.zero_grad()  # or an optimiser would go on moving the frozen part
                    with self._penalised(self._phase):
                        yield self._phase.part
        finally:
            self._phase = None
            set_part(self._model, self._layout, "all")
        self._end(broadcast)

    def _penalised(self, phase: Phase) -> AbstractContextManager[None]:
        if not phase.penalty or self._adds_penalty:
            return nullcontext()
        tensors = tensors_of(self._model)
        return added_to_gradients(phase.penalty, tensors, lambda: not self._adds_penalty)

    def penalty(self) -> Tensor:
        """The marks' term of the loss under preset="paper", and otherwise zero.

        A loop that never asks for it has its gradient added in each backward pass.
        """
        self._adds_penalty = True
        if self._phase and self._phase.penalty:
            return self._phase.penalty(tensors_of(self._model))
        return torch.zeros((), device=device_of(self._model))

    def train(
        self,
        broadcast: Broadcast,
        dataset: Any,
        *,
        seed: int = 0,
        loss: Measure | None = None,
        collate_fn: Collate | None = None,
        **sgd: Any,
    ) -> None:
        """In place of `epochs`, the built-in loop. `sgd` holds its settings from [federation]."""
        recipe = Recipe(self._layout, self._example, Optimisation.checked(sgd), seed, loss=loss)
        any_targets = loss is not None or recipe.uses_own_loss
        data = from_dataset(dataset, collate_fn=collate_fn, any_targets=any_targets)
        job, self._samples = Job(self._begin(broadcast), data), len(data)
        trainer = Trainer(copy_model(self._model, share=self._frozen.weights), recipe)
        if any_targets:
            trainer.check_loss(data)
        load_weights(self._model, trainer.train(job))
        self._end(broadcast)

    def upload(self, samples: int | None = None) -> Upload:
        """The trained body with its slice. It holds no head, key or frozen tensor.

        `samples` is the size of the client's data, if the server weights uploads by that.
        """
        if self._upload is None:
            raise FedsealError(
                "There is nothing to upload. Go through all of a round's epochs first."
            )
        if not self._client.invitation.wants_samples:
            return self._upload
        if (counted := self._samples if samples is None else samples) is None:
            raise FedsealError("The server weights uploads by size. Call upload(samples=N).")
        return replace(self._upload, samples=counted)

    def marked_again(self, upload: Upload, body: Weights) -> Upload:
        """The upload with a body that was clipped or given noise, which may have cost it bits."""
        weights = body | self._client.half.private_weights()
        return self._client.upload(upload.round, weights, upload.samples)

    def personalised(self, broadcast: Broadcast) -> Weights:
        """The model's whole state, with the broadcast's body under this client's head."""
        load_weights(self._model, self._body_in(broadcast) | self._client.half.private_weights())
        return self._model.state_dict()

    def _body_in(self, broadcast: Broadcast) -> Weights:
        own = tensors_of(self._model)
        body = {name: own[name] for name in self._layout.body}
        require_form(broadcast.weights, body, "The broadcast")
        if self._frozen.take_from(broadcast.weights):
            self._frozen.store(replace=True)
            load_weights(self._model, self._frozen.weights)
            self._needs_frozen = False
        if self._needs_frozen:
            raise FedsealError(
                "The model's frozen tensors are not the server's. Load the server's base model and "
                "freeze the same layers, or have the server register this client's commitment "
                "again, so that it sends them."
            )
        return {name: broadcast.weights[name].to(like) for name, like in body.items()}

    def _begin(self, broadcast: Broadcast) -> Plan:
        self._upload = None
        plan = self._client.plan(replace(broadcast, weights=self._body_in(broadcast)))
        load_weights(self._model, plan.weights)
        return plan

    def _end(self, broadcast: Broadcast) -> None:
        half, layout = self._client.half, self._layout
        trained = weights_of(self._model, (*layout.body, *layout.head))
        if not is_finite({name: trained[name] for name in layout.trained}):
            raise FedsealError("Training diverged: weights became NaN or infinite. Lower the rate.")
        if broadcast.is_last:
            half.keep(trained)
        else:
            self._upload = self._client.upload(broadcast.round, trained, samples=1)
        load_weights(self._model, half.private_weights())
        write_atomically(self._state_file, pack(half.state()), secret=True)
        if broadcast.is_last:
            write_weights(self.model_file, self._model.state_dict())
            self._check_own_model()

    def _check_own_model(self) -> None:
        from fedseal.verification.verifying import verify  # a node needs it for one message only

        try:
            self.is_marked = self._client.key is None or bool(verify(self._model, self._client.key))
            remedy = "Train the head for more epochs, or use the default preset."
        except CannotCheck as error:
            self.is_marked, remedy = False, str(error)
        if not self.is_marked:
            number = self._client.invitation.client
            raise FedsealError(
                f"Client {number}'s model does not verify with its key, and would prove nothing. "
                f"It is kept at {self.model_file}. {remedy}"
            )


class RobWEClient(LoopClient):
    """One RobWE client: it keeps its private head and marks, and trains `model` in place.

    `example` is a batch of inputs. `folder` gets the client's key, its head, and after the last
    broadcast its model; given the same folder again, it is the same client. The invitation
    carries the server's head and settings. Of [robwe], a client chooses `bits`, `layers` and
    `refit` for itself.
    """


def _layout(
    scheme: Scheme[Any],
    invitation: Invitation,
    model: nn.Module,
    example: Inputs,
    head: Sequence[str] | None,
) -> Layout:
    if head is None and invitation.head is None:
        head = scheme.layout(model, example, None, None).first_release_head
    elif head is None:
        head, names = invitation.head, model.state_dict()
        if not all(any(within(name, module) for name in names) for module in head or ()):
            raise FedsealError("The invitation is for another model or head. Use the server's.")
    return scheme.layout(model, example, head, None)
