"""Sanitizer's server half. Its clients are plain FedAvg ones, who train as they like."""

from typing import Any

from fedseal.evidence.keys import Key
from fedseal.federation.records import Receipt
from fedseal.federation.server import Progress, ServerHalf, Submission
from fedseal.schemes.base import ServerInputs
from fedseal.schemes.sanitizer.pipeline import SanitizerPipeline
from fedseal.schemes.sanitizer.server_model import ServerModel
from fedseal.schemes.sanitizer.settings import SanitizerSettings


class SanitizerServerHalf(ServerHalf):
    """Searches each upload for a trigger, and relearns the final model."""

    def __init__(
        self, inputs: ServerInputs[SanitizerSettings], key: Key, issued: list[Key]
    ) -> None:
        super().__init__(inputs.body(), inputs.rules())
        assert inputs.defence
        spare = ServerModel(inputs.model, inputs.layout, inputs.defence, inputs.seed, inputs.bf16)
        self.pipeline = SanitizerPipeline(inputs.model, spare, key, issued, inputs.settings)
        self.pipeline.keys = issued  # the same list, so that each sees the other's changes
        self.unsanitised = self.weights

    def _examine(self, submission: Submission) -> None:
        upload = submission.upload
        treated = self.pipeline.inspect(upload, submission.update, self.weights)
        self._accept(Receipt(upload.client, True), submission, treated)

    def _after_uploads(self) -> None:
        self.pipeline.inspector.recover_pending(self.round, self.weights)

    def finish(self, progress: Progress) -> None:
        self.unsanitised = self.weights
        self.weights = self.pipeline.sanitise(self.weights, progress)

    def state(self) -> dict[str, Any]:
        return super().state() | {"searches": self.pipeline.inspector.state()}

    def load_state(self, state: dict[str, Any]) -> None:
        super().load_state(state)
        self.pipeline.inspector.load_state(state["searches"])
