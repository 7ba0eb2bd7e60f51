"""Running a `Client` on the user's own model, which is trained in place."""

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
from fedseal.default_device import ignores_default_device
from fedseal.errors import CannotCheck, FedsealError
from fedseal.federation.client import Client
from fedseal.federation.frozen import FrozenTensors
from fedseal.federation.invitation import Invitation, read_invitation
from fedseal.federation.keywords import client_settings, scheme_settings
from fedseal.federation.messages import Broadcast, Phase, Plan, Upload
from fedseal.federation.optimisers import Optimisation
from fedseal.federation.penalty import added_to_gradients
from fedseal.federation.recipe import Job, Measure, Recipe
from fedseal.federation.scheme import ClientInputs, Scheme
from fedseal.federation.signatures import takes_settings
from fedseal.federation.training import Trainer
from fedseal.models.calls import Inputs
from fedseal.models.copying import copy_model
from fedseal.models.heads import last_weight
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
from fedseal.storage import pack, read_bytes, unpack, write_atomically, write_weights


@ignores_default_device
class ClientLoop:
    """Keeps one client's private head and marks, and trains `model` in place, under any scheme.

    The arguments after `scheme` are those of `RobWEClient`.
    """

    def __init__(
        self,
        scheme: Scheme[Any],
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
        def own_last_weight() -> str:
            return last_weight(scheme.layout(model, example, None, None).trained)

        chosen, home = scheme_settings(scheme, preset, settings), Path(folder)
        invited = read_invitation(invitation, chosen, head, own_last_weight)
        if invited.scheme != scheme.name:
            raise FedsealError(f"The invitation is for another scheme than {scheme.name}.")
        agreed = client_settings(scheme, invited, chosen)
        self._model, self._example = model, example
        self._layout = layout = _layout(scheme, invited, model, example, head)
        start = weights_of(model, layout.head)
        inputs = ClientInputs(invited, layout, start, agreed, body_epochs, head_epochs)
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
        """The answer to the invitation, for the server's `register`. It reveals no secret."""
        return self._acceptance.to_bytes()

    def epochs(self, broadcast: Broadcast) -> Iterator[str]:
        """Load the broadcast's body, and go through a round's epochs, which you train.

        After the last broadcast, the client's model is written to `model_file`.

        Args:
            broadcast: What the server sent.

        Returns:
            An iterator with an item for each epoch: "head" or "body", the part to train. The other
            part is frozen meanwhile.

        Raises:
            FedsealError: The client is not registered, the broadcast is of another model, training
                diverged, or the final model does not verify.
        """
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
        """Give the marks' term of the loss, for a loop that must add it itself.

        A loop that never asks for it has its gradient added in each backward pass.

        Returns:
            The term under preset="paper", and otherwise zero.
        """
        self._adds_penalty = True
        if self._phase and self._phase.penalty:
            return self._phase.penalty(tensors_of(self._model))
        return torch.zeros((), device=device_of(self._model))

    @takes_settings(Optimisation)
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
        """Train a round with the built-in loop, in place of `epochs`.

        Args:
            broadcast: What the server sent.
            dataset: A torch Dataset of (input, target) pairs or of dicts.
            seed: Decides the order of the examples, and dropout.
            loss: A function of a batch's outputs and targets. By default it is the model's own
                loss, or else cross-entropy.
            collate_fn: Makes a batch of examples, as for a DataLoader.
            **sgd: The settings of local training in [federation].

        Raises:
            FedsealError: A setting, the data or the loss is unusable, or as for `epochs`.
        """
        recipe = Recipe(self._layout, self._example, Optimisation.checked(sgd), seed, loss=loss)
        any_targets = loss is not None or recipe.uses_own_loss
        data = from_dataset(
            dataset, collate_fn=collate_fn, any_targets=any_targets, model=self._model
        )
        job, self._samples = Job(self._begin(broadcast), data), len(data)
        trainer = Trainer(copy_model(self._model, share=self._frozen.weights), recipe)
        if any_targets:
            trainer.check_loss(data)
        load_weights(self._model, trainer.train(job))
        self._end(broadcast)

    def upload(self, samples: int | None = None) -> Upload:
        """Give the round's result, for the server's `receive`.

        Args:
            samples: The size of the client's data, if the server weights uploads by that.

        Returns:
            The trained body with its slice. It holds no head, key or frozen tensor.

        Raises:
            FedsealError: The round's epochs are not finished, or the server needs `samples`.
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
        """Embed the slice again in a body that was clipped or given noise, which may cost it bits.

        Args:
            upload: What `upload` returned.
            body: Its weights after that change.

        Returns:
            The upload to send in its place.
        """
        weights = body | self._client.half.private_weights()
        return self._client.upload(upload.round, weights, upload.samples)

    def personalised(self, broadcast: Broadcast) -> Weights:
        """Load a broadcast's body under this client's head, without training.

        Args:
            broadcast: What the server sent.

        Returns:
            The model's whole state_dict.

        Raises:
            FedsealError: The broadcast is of another model.
        """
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

    @ignores_default_device  # `epochs` is a generator, and so runs after its call has ended
    def _begin(self, broadcast: Broadcast) -> Plan:
        self._upload = None
        plan = self._client.plan(replace(broadcast, weights=self._body_in(broadcast)))
        load_weights(self._model, plan.weights)
        return plan

    @ignores_default_device
    def _end(self, broadcast: Broadcast) -> None:
        half, layout = self._client.half, self._layout
        trained = weights_of(self._model, (*layout.body, *layout.head))
        if not is_finite({name: trained[name] for name in layout.trained}):
            raise FedsealError(
                "Training diverged: weights became NaN or infinite. Standardise any inputs or "
                "targets that are in raw units. If all are near 1 in size, lower the rate."
            )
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


def _layout(
    scheme: Scheme[Any],
    invitation: Invitation,
    model: nn.Module,
    example: Inputs,
    head: Sequence[str] | None,
) -> Layout:
    if head is None:
        head, names = invitation.head, model.state_dict()
        if not all(any(within(name, module) for name in names) for module in head):
            raise FedsealError("The invitation is for another model or head. Use the server's.")
    return scheme.layout(model, example, head, None)
