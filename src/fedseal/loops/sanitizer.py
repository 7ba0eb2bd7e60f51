"""Sanitizer for a hand-written server, whose clients and averaging stay as they are."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fedseal.data.datasets import from_dataset
from fedseal.errors import FedsealError
from fedseal.evidence.keys import Secrets, key_name
from fedseal.evidence.registry import Commitment, Registry
from fedseal.federation.records import Upload
from fedseal.federation.screening import Screen, clip_factor
from fedseal.federation.server import log_refusal
from fedseal.loops.checks import require_clients, require_form, settings_from
from fedseal.models.layout import find_layout
from fedseal.models.weights import Weights, aliases_of, load_weights, weights_of
from fedseal.schemes.sanitizer.enrolment import make_keys
from fedseal.schemes.sanitizer.pipeline import SanitizerPipeline
from fedseal.schemes.sanitizer.server_model import ServerModel
from fedseal.schemes.sanitizer.settings import PAPER, SanitizerSettings
from fedseal.storage import pack, read_bytes, unpack, write_atomically

StateDict = Mapping[str, Tensor]


class Sanitizer:
    """Looks at each round's uploads, and at the end makes the model harmless and verifiable.

    `defence` is a Dataset of clean (image, label) pairs that no client has, with images in
    [0, 1]. `folder` gets every key, the registry and a checkpoint a round, from which `resume`
    goes on. `settings` are those of [sanitizer] and [screening] in an experiment file.
    """

    def __init__(
        self,
        model: nn.Module,
        defence: Any,
        *,
        clients: int,
        folder: str | os.PathLike[str],
        resume: bool = False,
        seed: int = 0,
        preset: str = "default",
        **settings: Any,
    ) -> None:
        require_clients(clients)
        own, screening = settings_from(SanitizerSettings, PAPER, preset, settings)
        examples = from_dataset(defence, "The defence data")
        example = examples.probe()
        if example.ndim != 4 or example.min() < 0 or example.max() > 1:
            raise FedsealError(
                "Sanitizer needs images as (channel, row, column) in [0, 1]. If you normalise "
                "them, do it in the model's forward(), or in a forward pre-hook."
            )
        layout = find_layout(model, example, head=[])
        if not 0 <= examples.labels.min() <= examples.labels.max() < layout.classes:
            raise FedsealError(
                f"The defence data's labels must run from 0 to {layout.classes - 1}."
            )
        self._folder = Path(folder)
        server_model, secrets = (
            ServerModel(model, layout, examples, seed),
            Secrets(self._folder / "keys"),
        )
        server_key, keys = make_keys(secrets, clients, server_model.shape, layout.classes, own)
        registry = Registry.gather(server_key, map(Commitment.to, keys))
        registry = registry.store_with([server_key, *keys], self._folder)
        self.digest = registry.digest
        """The registry's, to publish before training."""
        self._pipeline = SanitizerPipeline(model, server_model, server_key, keys, own)
        self._screen, self._round = Screen(screening, clients), 0
        self._form, self._aliases = weights_of(model), aliases_of(model)
        self._checkpoint = self._folder / "checkpoint.safetensors"
        if resume and self._checkpoint.exists():
            state = unpack(read_bytes(self._checkpoint, "checkpoint"), str(self._checkpoint))
            self._round = state["round"]
            self._pipeline.inspector.load_state(state["searches"])
            self._screen.load_state(state["seen"])

    def inspect(
        self, sent: StateDict, uploads: Mapping[int, StateDict] | Sequence[StateDict]
    ) -> dict[int, Weights]:
        """One round: the state_dict that was sent, and those that came back, by client number.

        Returns the ones to average. A malformed one is left out, with its reason in the log.
        """
        before, accepted = self._as_own(sent, "The model that was sent"), {}
        for client, stored in (
            uploads.items() if isinstance(uploads, Mapping) else enumerate(uploads)
        ):
            if isinstance(stored, Mapping):
                stored = {name: t for name, t in stored.items() if name not in self._aliases}
            upload = Upload(client, self._round, stored, samples=1)
            update = self._screen.admit(upload, self._round, before)
            if isinstance(update, str):
                log_refusal(self._round, client, update)
            else:
                accepted[client] = self._to_average(upload, update, before)
        self._pipeline.inspector.recover_pending(self._round, before)
        self._screen.next_round()
        self._round += 1
        searches = self._pipeline.inspector.state()
        state = {"round": self._round, "searches": searches, "seen": self._screen.state()}
        write_atomically(self._checkpoint, pack(state), secret=True)
        return accepted

    def _to_average(self, upload: Upload, update: Weights, before: Weights) -> Weights:
        treated = self._pipeline.inspect(upload, update, before)
        scale, weights = clip_factor(treated, self._screen.settings.clip), dict(upload.weights)
        if treated is not update or scale < 1:
            for name in (name for name, tensor in before.items() if tensor.is_floating_point()):
                weights[name] = (before[name] + scale * treated[name]).to(weights[name].device)
        return weights | {alias: weights[first] for alias, first in self._aliases.items()}

    def finish(self, model: nn.Module) -> list[int]:
        """Relearn the final model in place, and complete the keys.

        Returns the clients in whom a trigger was found. A key needs none to verify.
        """
        final = self._as_own(model.state_dict(), "The final model")
        load_weights(model, self._pipeline.sanitise(final, lambda *_: None))
        for key in self._pipeline.keys:
            key.save(self._folder / "keys" / key_name(key.client))
        return [client for client, found in self._pipeline.findings.items() if found.is_clear]

    @torch.no_grad()
    def _as_own(self, weights: StateDict, subject: str) -> Weights:
        """An average often turns integer counters into floats."""
        require_form(weights, self._form, subject)
        return {name: weights[name].to(like, copy=True) for name, like in self._form.items()}
