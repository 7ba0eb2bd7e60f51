"""Sanitizer's server half. Its clients are plain FedAvg ones, who train as they like."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from fedseal.evidence.keys import Key
from fedseal.federation.records import Receipt, Upload
from fedseal.federation.screening import Screening
from fedseal.federation.server import Progress, Server
from fedseal.marks.challenge import StoredTrigger
from fedseal.models.weights import Weights, weights_of
from fedseal.randomness import seeded
from fedseal.schemes.sanitizer.inspection import Inspector
from fedseal.schemes.sanitizer.lessons import Lessons
from fedseal.schemes.sanitizer.relearning import relearn
from fedseal.schemes.sanitizer.settings import SanitizerSettings
from fedseal.schemes.sanitizer.targets import Finding
from fedseal.schemes.sanitizer.workbench import Workbench


class SanitizerServerHalf(Server):
    def __init__(
        self,
        model: nn.Module,
        bench: Workbench,
        server_key: Key,
        keys: Sequence[Key],
        settings: SanitizerSettings,
        screening: Screening,
    ) -> None:
        super().__init__(weights_of(model), len(keys), screening, by_samples=True)
        self._bench, self._settings, self._server_key = bench, settings, server_key
        self._convolves = any(
            isinstance(module, nn.Conv2d) and module.stride != module.kernel_size
            for module in model.modules()
        )
        # On the CPU, stacked subnets measure no faster than one after another.
        self.inspector = Inspector(bench, model, settings, stack=bench.device.type == "cuda")
        self.keys = list(keys)
        self.findings: dict[int, Finding] = {}
        self.unsanitised = self.weights

    def _examine(self, upload: Upload, update: Weights) -> None:
        treated = self.inspect(upload)
        for name, tensor in treated.items():
            if self._settings.alters_uploads and tensor.is_floating_point():
                update[name] = (tensor - self.weights[name]).nan_to_num(0, 0, 0)
        super()._examine(upload, update)

    def inspect(self, upload: Upload) -> Weights:
        """Recover from a well-formed upload, and give the weights to average in its place."""
        weights = {name: t.detach().to(self._bench.device) for name, t in upload.weights.items()}
        if self._settings.when == "end":
            return weights
        return self.inspector.inspect(upload.client, self.round, weights, self.weights)

    def close_round(self) -> list[Receipt]:
        self.inspector.settle(self.round, self.weights)
        return super().close_round()

    def finish(self, progress: Progress) -> None:
        inspector, bench = self.inspector, self._bench
        if self._settings.when == "end":
            self.findings = inspector.findings_in(self.weights, list(range(len(self.keys))))
        else:
            self.findings = {c: inspector.finding(c) for c in sorted(inspector.searches)}
        shifts = self._convolves and self._settings.relearning == "distil"
        lessons = Lessons([self._server_key, *self.keys], self.findings, bench.device, shifts)
        self.unsanitised = self.weights
        with seeded(bench.seed, "relearn"):
            self.weights = relearn(bench, self.weights, lessons, self._settings, progress)
        for row, client in enumerate(lessons.clients):
            stranger = lessons.clients[int(lessons.likeness[row].argmin())]
            self._complete_key(client, stranger)

    def _complete_key(self, client: int, stranger: int) -> None:
        own, other = self.findings[client], self.findings[stranger]
        # The paper takes the smallest mask whether or not it stands out.
        if own.is_clear or self._settings.target == "outlier":
            decoy = None if stranger == client else StoredTrigger.of(other.trigger)
            triggers = {"trigger": StoredTrigger.of(own.trigger), "decoy": decoy}
            self.keys[client] = self.keys[client].model_copy(update=triggers)

    def state(self) -> dict[str, Any]:
        return super().state() | {"searches": self.inspector.state()}

    def load_state(self, state: dict[str, Any]) -> None:
        super().load_state(state)
        self.inspector.load_state(state["searches"])
