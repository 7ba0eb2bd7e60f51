"""Sanitizer's server half. Its clients are plain FedAvg ones, who train as they like."""

from dataclasses import replace
from typing import Any

import torch

from fedseal.federation.messages import Receipt
from fedseal.federation.scheme import ServerInputs
from fedseal.federation.server_half import Progress, ServerHalf, Submission
from fedseal.models.copying import copy_model
from fedseal.models.weights import Weights
from fedseal.registry.keys import Key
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
        is_narrow = any(p.dtype == torch.bfloat16 for p in inputs.model.parameters())
        model = copy_model(inputs.model).float() if is_narrow else inputs.model
        spare = ServerModel(model, inputs.layout, inputs.defence, inputs.seed, inputs.bf16)
        self.pipeline = SanitizerPipeline(model, spare, key, issued, inputs.settings)
        self.pipeline.keys = issued  # the same list, so that each sees the other's changes
        self.unsanitised = self.weights

    def _examine(self, submission: Submission) -> None:
        upload = replace(submission.upload, weights=_widened(submission.upload.weights))
        treated = self.pipeline.inspect(upload, submission.update, _widened(self.weights))
        self._accept(Receipt(upload.client, True), submission, treated)

    def _after_uploads(self) -> None:
        self.pipeline.inspector.recover_pending(self.round, _widened(self.weights))

    def finish(self, progress: Progress) -> None:
        self.unsanitised = self.weights
        sanitised = self.pipeline.sanitise(_widened(self.weights), progress)
        self.weights = {name: sanitised[name].to(like) for name, like in self.weights.items()}

    def fault_of_result(self) -> str | None:
        return self.pipeline.fault

    def state(self) -> dict[str, Any]:
        return super().state() | self.pipeline.inspector.state()

    def load_state(self, state: dict[str, Any]) -> None:
        super().load_state(state)
        self.pipeline.inspector.load_state(state)


def _widened(weights: Weights) -> Weights:
    """The server's steps are finer than bfloat16 can resolve."""
    return {name: t.float() if t.dtype == torch.bfloat16 else t for name, t in weights.items()}
