"""RobWE for a hand-written client loop."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fedseal.data.datasets import from_dataset
from fedseal.errors import FedsealError
from fedseal.evidence.keys import Secrets, key_name
from fedseal.evidence.registry import Commitment
from fedseal.federation.records import Broadcast, Phase, Plan, Upload
from fedseal.federation.training import Job, Optimisation, Recipe, Trainer
from fedseal.loops.checks import require_form, settings_from
from fedseal.models.copying import copy_model
from fedseal.models.layout import set_part
from fedseal.models.weights import device_of, is_finite, load_weights, tensors_of, weights_of
from fedseal.schemes.robwe import enrolment
from fedseal.schemes.robwe.client import RobWEClientHalf
from fedseal.schemes.robwe.settings import PAPER, RobWESettings
from fedseal.schemes.robwe.stored_head import layout_for
from fedseal.storage import pack, read_bytes, tensors_to_bytes, unpack, write_atomically


class RobWEClient:
    """Keeps one client's private head and marks, and trains `model` in place.

    `example` is a batch of inputs. `folder` gets the client's key, its head, and after the last
    broadcast its model; given the same folder again, it is the same client. `settings` are those
    of [robwe] in an experiment file.
    """

    def __init__(
        self,
        model: nn.Module,
        example: Tensor,
        *,
        invitation: bytes,
        folder: str | os.PathLike[str],
        head: Sequence[str] | None = None,
        head_epochs: int = 10,
        body_epochs: int = 1,
        preset: str = "default",
        **settings: Any,
    ) -> None:
        own, _ = settings_from(RobWESettings, PAPER, preset, settings)
        self._model, self._example = model, example
        invited = enrolment.Invitation.from_bytes(invitation)
        secret, research = Secrets(Path(folder, "keys")).recall(invited.client)
        self.key_file = Path(folder, "keys", key_name(invited.client))
        self._layout = layout_for(self.key_file, own, model, example, head)
        self._key = enrolment.client_key(secret, invited, self._layout, own, research)
        self.model_file = Path(folder, "models", f"client-{invited.client}.safetensors")
        self._key.save(self.key_file)
        start = weights_of(model, self._layout.head)
        self._half = RobWEClientHalf(self._key, start, body_epochs, head_epochs, own)
        self._state_file = Path(folder, f"state-{invited.client}.safetensors")
        if self._state_file.exists():
            content = read_bytes(self._state_file, "head")
            self._half.load_state(unpack(content, str(self._state_file)))
        self._phase: Phase | None = None
        self._upload: Upload | None = None

    @property
    def commitment(self) -> bytes:
        """For the server's registry. It reveals nothing of the key."""
        return Commitment.to(self._key).to_bytes()

    def epochs(self, broadcast: Broadcast) -> Iterator[str]:
        """Train one epoch for each item, "head" or "body". The other part is frozen meanwhile."""
        plan = self._begin(broadcast)
        try:
            for self._phase in plan.phases:
                for _ in range(self._phase.epochs):
                    set_part(self._model, self._layout, self._phase.part)
                    self._model.zero_grad()  # or an optimiser would go on moving the frozen part
                    yield self._phase.part
        finally:
            self._phase = None
            set_part(self._model, self._layout, "all")
        self._end(broadcast)

    def penalty(self) -> Tensor:
        """With preset="paper", add this to each step's loss. By default it is zero."""
        if self._phase and self._phase.penalty:
            return self._phase.penalty(tensors_of(self._model))
        return torch.zeros((), device=device_of(self._model))

    def train(self, broadcast: Broadcast, dataset: Any, *, seed: int = 0, **sgd: Any) -> None:
        """In place of `epochs`, plain SGD with `batch_size`, `lr`, `momentum`, `weight_decay`."""
        recipe = Recipe(self._layout, self._example, Optimisation.checked(sgd), seed)
        job = Job(self._begin(broadcast), from_dataset(dataset))
        load_weights(self._model, Trainer(copy_model(self._model), recipe).train(job))
        self._end(broadcast)

    def upload(self) -> Upload:
        """The trained body with its slice. It holds neither the head nor the key."""
        if self._upload is None:
            raise FedsealError(
                "There is nothing to upload. Go through all of a round's epochs first."
            )
        return self._upload

    def _begin(self, broadcast: Broadcast) -> Plan:
        own = tensors_of(self._model)
        require_form(
            broadcast.weights, {name: own[name] for name in self._layout.body}, "The broadcast"
        )
        body = {name: broadcast.weights[name].to(own[name].device) for name in self._layout.body}
        received, self._upload = Broadcast(broadcast.round, body), None
        plan = self._half.last_plan(received) if broadcast.is_last else self._half.plan(received)
        plan = plan or Plan(
            self._half.client, received.round, body | self._half.private_weights(), ()
        )
        load_weights(self._model, plan.weights)
        return plan

    def _end(self, broadcast: Broadcast) -> None:
        trained = weights_of(self._model)
        if not is_finite({name: trained[name] for name in self._layout.trained}):
            raise FedsealError("Training diverged: weights became NaN or infinite. Lower the rate.")
        if broadcast.is_last:
            self._half.keep(trained)
        else:
            self._upload = self._half.upload(broadcast.round, trained, samples=1)
        load_weights(self._model, self._half.private_weights())
        write_atomically(self._state_file, pack(self._half.state()), secret=True)
        if broadcast.is_last:
            content = tensors_to_bytes(self._model.state_dict(), {})
            write_atomically(self.model_file, content, secret=True)
