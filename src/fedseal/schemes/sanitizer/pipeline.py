"""Sanitizer's steps apart from averaging, so that any aggregator can sit between them."""

import logging
from collections.abc import Sequence

from torch import nn

from fedseal.devices import free_memory
from fedseal.federation.messages import Upload
from fedseal.federation.server_half import Progress
from fedseal.models.weights import Weights, weights_of
from fedseal.randomness import seeded
from fedseal.registry.keys import Key
from fedseal.schemes.sanitizer.inspection import Inspector
from fedseal.schemes.sanitizer.published_relearning import relearn_as_published
from fedseal.schemes.sanitizer.relearning_data import RelearningData
from fedseal.schemes.sanitizer.removal import Relearnt, remove_backdoors
from fedseal.schemes.sanitizer.searching import FoundBackdoor
from fedseal.schemes.sanitizer.server_model import ServerModel
from fedseal.schemes.sanitizer.settings import SanitizerSettings
from fedseal.schemes.sanitizer.targets import Finding
from fedseal.watermarks.challenge import StoredTrigger

log = logging.getLogger("fedseal")


class SanitizerPipeline:
    """Inspects each upload, and at the end relearns the model and searches it once more."""

    def __init__(
        self,
        model: nn.Module,
        server_model: ServerModel,
        server_key: Key,
        keys: Sequence[Key],
        settings: SanitizerSettings,
    ) -> None:
        self._server_model, self._settings, self._server_key = server_model, settings, server_key
        # On the CPU, stacked subnets measure no faster than one after another.
        stack = free_memory(server_model.device) is not None
        self.inspector = Inspector(server_model, model, settings, stack)
        self.keys = list(keys)
        self.findings: dict[int, Finding] = {}
        self.remaining_backdoor: FoundBackdoor | None = None
        """The strongest that a fresh search finds in the sanitised model."""
        self.fault: str | None = None
        """Set if relearning left a backdoor, or a key unlearnt."""

    def inspect(self, upload: Upload, update: Weights, sent: Weights) -> Weights:
        """Recover from an upload that passed screening, and give the update to average."""
        if self._settings.when == "end":
            return update
        weights = {
            name: t.detach().to(self._server_model.device) for name, t in upload.weights.items()
        }
        treated = self.inspector.inspect(upload.client, upload.round, weights, sent)
        if not self._settings.alters_uploads:
            return update
        return update | {
            name: treated[name] - sent[name] for name in self._server_model.layout.trained
        }

    def sanitise(self, final: Weights, progress: Progress) -> Weights:
        """The final model, relearnt. Each key gains the trigger that was found for it."""
        inspector, server_model = self.inspector, self._server_model
        if self._settings.when == "end":
            self.findings = inspector.findings_in(final, list(range(len(self.keys))))
        else:
            self.findings = {c: inspector.finding(c) for c in sorted(inspector.searches)}
        keys = [self._server_key, *self.keys]
        data = RelearningData(keys, self.findings, server_model.device)
        relearnt = self._relearnt(server_model.with_weights(final), data, progress)
        for row, client in enumerate(data.clients):
            self._complete_key(client, data.clients[int(data.likeness[row].argmin())])
        self.remaining_backdoor, self.fault = relearnt.remaining, None
        if relearnt.fault:
            log.warning(relearnt.fault)
            self.fault = f"{relearnt.fault} The training is kept, so you can resume."
        else:
            log.info("The strongest trigger that a fresh search finds: %s.", relearnt.remaining)
        return weights_of(relearnt.model, final)

    def _relearnt(self, model: nn.Module, data: RelearningData, progress: Progress) -> Relearnt:
        server_model, steps = self._server_model, self._settings.relearning_steps
        with seeded(server_model.seed, "relearn"):
            if self._settings.relearning == "paper":
                return relearn_as_published(server_model, model, data, steps, progress)
            return remove_backdoors(server_model, model, data, steps, progress)[1]

    def _complete_key(self, client: int, stranger: int) -> None:
        own, other = self.findings[client], self.findings[stranger]
        # The paper's methods give every key a trigger, whether or not one stands out.
        is_published = self._settings.target == "outlier" or self._settings.when == "end"
        if own.is_planted or is_published:
            decoy = None if stranger == client else StoredTrigger.of(other.trigger)
            triggers = {"trigger": StoredTrigger.of(own.trigger), "decoy": decoy}
            self.keys[client] = self.keys[client].model_copy(update=triggers)
