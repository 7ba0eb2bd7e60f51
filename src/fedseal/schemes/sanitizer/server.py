"""Sanitizer's server half. Its clients are plain FedAvg ones, who train as they like."""

from typing import Any

from fedseal.federation.records import Receipt, Upload
from fedseal.federation.screening import Screening
from fedseal.federation.server import Progress, Server
from fedseal.models.weights import Weights
from fedseal.schemes.sanitizer.procedure import Procedure


class SanitizerServerHalf(Server):
    def __init__(self, weights: Weights, procedure: Procedure, screening: Screening) -> None:
        super().__init__(weights, len(procedure.keys), screening, by_samples=True)
        self.procedure = procedure
        self.unsanitised = weights

    def _examine(self, upload: Upload, update: Weights) -> None:
        super()._examine(upload, self.procedure.inspect(upload, update, self.weights))

    def close_round(self) -> list[Receipt]:
        self.procedure.inspector.settle(self.round, self.weights)
        return super().close_round()

    def finish(self, progress: Progress) -> None:
        self.unsanitised = self.weights
        self.weights = self.procedure.sanitise(self.weights, progress)

    def state(self) -> dict[str, Any]:
        return super().state() | {"searches": self.procedure.inspector.state()}

    def load_state(self, state: dict[str, Any]) -> None:
        super().load_state(state)
        self.procedure.inspector.load_state(state["searches"])
