"""Sanitizer's server half. Its clients are plain FedAvg ones, who train as they like."""

from typing import Any

from fedseal.federation.records import Receipt, Upload
from fedseal.federation.screening import Screening
from fedseal.federation.server import Progress, Server
from fedseal.models.weights import Weights
from fedseal.schemes.sanitizer.pipeline import SanitizerPipeline


class SanitizerServerHalf(Server):
    def __init__(self, weights: Weights, pipeline: SanitizerPipeline, screening: Screening) -> None:
        super().__init__(weights, len(pipeline.keys), screening, by_samples=True)
        self.pipeline = pipeline
        self.unsanitised = weights

    def _examine(self, upload: Upload, update: Weights) -> None:
        super()._examine(upload, self.pipeline.inspect(upload, update, self.weights))

    def close_round(self) -> list[Receipt]:
        self.pipeline.inspector.recover_pending(self.round, self.weights)
        return super().close_round()

    def finish(self, progress: Progress) -> None:
        self.unsanitised = self.weights
        self.weights = self.pipeline.sanitise(self.weights, progress)

    def state(self) -> dict[str, Any]:
        return super().state() | {"searches": self.pipeline.inspector.state()}

    def load_state(self, state: dict[str, Any]) -> None:
        super().load_state(state)
        self.pipeline.inspector.load_state(state["searches"])
