"""Sanitizer's steps apart from averaging, so that any aggregator can sit between them."""

import logging
from collections.abc import Sequence

from torch import nn

from fedseal.federation.messages import Upload
from fedseal.federation.server_half import Progress
from fedseal.models.weights import Weights
from fedseal.randomness import seeded
from fedseal.registry.keys import Key
from fedseal.schemes.sanitizer.distilling import default_steps
from fedseal.schemes.sanitizer.inspection import Inspector
from fedseal.schemes.sanitizer.probing import FoundBackdoor, strongest_backdoor
from fedseal.schemes.sanitizer.relearning import relearn
from fedseal.schemes.sanitizer.relearning_data import RelearningData
from fedseal.schemes.sanitizer.server_model import ServerModel
from fedseal.schemes.sanitizer.settings import SanitizerSettings
from fedseal.schemes.sanitizer.targets import Finding
from fedseal.statistics import THRESHOLD
from fedseal.watermarks.challenge import StoredTrigger
from fedseal.watermarks.queries import answering, ask_challenge
from fedseal.wording import as_ranges

log = logging.getLogger("fedseal")
_LONGER = 3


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
        self.inspector = Inspector(
            server_model, model, settings, stack=server_model.device.type == "cuda"
        )
        self.keys = list(keys)
        self.findings: dict[int, Finding] = {}
        self.remaining_backdoor: FoundBackdoor | None = None
        """The strongest that a fresh search finds in the sanitised model."""
        self.fault: str | None = None
        """Set if the default relearning left a key unlearnt. Chosen steps are the user's budget."""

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
        sanitised = self._relearnt(final, data, progress)
        for row, client in enumerate(data.clients):
            self._complete_key(client, data.clients[int(data.likeness[row].argmin())])
        self._search_afresh(sanitised)
        return sanitised

    def _relearnt(self, final: Weights, data: RelearningData, progress: Progress) -> Weights:
        """If the default steps leave a key unlearnt, relearning starts over with more."""
        attempts, self.fault = [self._settings], None
        if self._settings.relearning == "distil" and not self._settings.relearning_steps:
            longer = {"relearning_steps": _LONGER * default_steps(data)}
            attempts.append(self._settings.model_copy(update=longer))
        for settings in attempts:
            with seeded(self._server_model.seed, "relearn"):
                relearnt = relearn(self._server_model, final, data, settings, progress)
            if not (failing := self._unlearnt_keys(relearnt)):
                return relearnt
        log.warning(
            "The model did not learn the keys of clients %s, so they will not verify. Use a "
            "larger model, or more relearning_steps.",
            as_ranges(failing),
        )
        if len(attempts) > 1:
            self.fault = (
                f"The keys of clients {as_ranges(failing)} would prove nothing, so the model is "
                "not handed out. The training is kept: resume with relearning_steps above "
                f"{attempts[-1].relearning_steps}, or train a larger model."
            )
        return relearnt

    def _search_afresh(self, weights: Weights) -> None:
        """The operator has no true trigger, so this stands in for measuring attack success."""
        server_model = self._server_model
        with seeded(server_model.seed, "fresh search"):
            found = strongest_backdoor(server_model.with_weights(weights), server_model)
        self.remaining_backdoor = found
        result = (
            f"The strongest trigger that a fresh search finds sends {found.success:.0%} of images "
            f"to class {found.trigger.target}."
        )
        if found.is_strong:
            log.warning(
                "%s The model can still be steered: use more relearning_steps, or more defence "
                "data.",
                result,
            )
        else:
            log.info(result)

    def _unlearnt_keys(self, weights: Weights) -> list[int]:
        ask = answering(self._server_model.with_weights(weights))
        with self._server_model.running():
            tallies = [ask_challenge(ask, key.challenge) for key in self.keys if key.challenge]
        return [client for client, tally in enumerate(tallies) if tally.p_value > THRESHOLD]

    def _complete_key(self, client: int, stranger: int) -> None:
        own, other = self.findings[client], self.findings[stranger]
        # The paper's methods give every key a trigger, whether or not one stands out.
        is_published = self._settings.target == "outlier" or self._settings.when == "end"
        if own.is_reported or own.is_likely or is_published:
            decoy = None if stranger == client else StoredTrigger.of(other.trigger)
            triggers = {"trigger": StoredTrigger.of(own.trigger), "decoy": decoy}
            self.keys[client] = self.keys[client].model_copy(update=triggers)
