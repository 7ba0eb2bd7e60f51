"""The server half that only averages. Schemes extend it with their own steps."""

import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

from fedseal.federation.averaging import (
    Aggregation,
    Contribution,
    RoundAverage,
    ServerOptimiser,
    moved,
)
from fedseal.federation.messages import Receipt, Upload
from fedseal.federation.screening import Screen, Screening, difference
from fedseal.models.weights import Weights

log = logging.getLogger("fedseal.uploads")
Progress = Callable[[int, int], None]


@dataclass(frozen=True)
class RoundRules:
    """How a server screens and averages, whatever its scheme."""

    trained: Collection[str]
    screening: Screening
    aggregation: Aggregation


@dataclass(frozen=True)
class Submission:
    """An upload that passed screening."""

    upload: Upload
    """Without its fingerprint, if it had one."""
    update: Weights
    """Its difference from the model that its client was sent."""
    as_received: Weights


class ServerHalf:
    """The shared model, and the steps of a round: receive each upload, settle, and close."""

    def __init__(self, weights: Weights, rules: RoundRules) -> None:
        self.weights, self.round = weights, 0
        self.flagged: set[int] = set()
        self._screen = Screen(rules.screening)
        self._by_samples = rules.aggregation.weighting == "samples"
        self._optimiser = ServerOptimiser(rules.aggregation, rules.trained)
        self._holds_uploads = False
        self._open_round()

    def _open_round(self) -> None:
        self._refusals: list[Receipt] = []
        self._average = RoundAverage(self.weights, self._screen.settings, self._holds_uploads)
        self._settled: list[Contribution] | None = None

    def start_from(self, weights: Weights) -> None:
        """Begin the round from the model of an outside aggregator, and hold the uploads for it."""
        self.weights, self._holds_uploads = weights, True
        self._open_round()

    def model_for(self, client: int) -> Weights:
        """What a client is sent. A scheme may give each its own, the same throughout a round."""
        return self.weights

    def receive(self, upload: Upload, restore: Callable[[Weights], Weights] | None = None) -> None:
        """`restore` takes a fingerprint off the upload."""
        if fault := self._screen.envelope_fault(upload, self.round):
            return self.reject(Receipt(upload.client, False, fault))
        sent = self.model_for(upload.client)
        update, as_received = self._screen.admit(upload, sent), upload.weights
        if isinstance(update, str):
            return self.reject(Receipt(upload.client, False, update))
        if restore:
            upload = replace(upload, weights=restore(as_received))
            update = difference(upload.weights, sent)
        return self._examine(Submission(upload, update, as_received))

    def _examine(self, submission: Submission) -> None:
        """A scheme's look at a well-formed upload, which ends in `_accept` or `reject`."""
        self._accept(Receipt(submission.upload.client, True), submission)

    def reject(self, receipt: Receipt) -> None:
        log.warning(
            "Round %d: client %s's upload %s, and is left out.",
            self.round + 1,
            receipt.client,
            receipt.reason,
        )
        self._refusals.append(receipt)

    def _accept(
        self, receipt: Receipt, submission: Submission, update: Weights | None = None
    ) -> None:
        """`update` stands in for the submission's own, if the scheme has treated that."""
        upload, update = submission.upload, update or submission.update
        is_exact = update is submission.update and not self.sends_own_models
        weight = upload.samples if self._by_samples else 1
        contribution = Contribution(receipt, update, weight, upload.weights if is_exact else None)
        self._average.add(contribution, self._by_samples)

    @property
    def sends_own_models(self) -> bool:
        return type(self).model_for is not ServerHalf.model_for

    def _after_uploads(self) -> None:
        """A scheme's work that needs all of a round's uploads."""

    def _settle(self) -> list[Contribution]:
        if self._settled is None:
            self._after_uploads()
            self._settled = self._average.settle(model_is_trained=self.round > 0)
            for receipt in (c.receipt for c in self._settled if "BatchNorm" in c.receipt.reason):
                log.warning(
                    "Round %d: client %d's upload %s.",
                    self.round + 1,
                    receipt.client,
                    receipt.reason,
                )
        return self._settled

    def accepted(self) -> dict[int, tuple[Weights, float]]:
        """After `start_from` and the last upload: each model to average, and its weight."""
        return {
            c.receipt.client: (c.result or moved(self.weights, c.update), c.weight)
            for c in self._settle()
        }

    def close_round(self, averaged: Weights | None = None) -> list[Receipt]:
        """Average what was accepted, or take an outside aggregator's result.

        With no good upload the model stays as it was.
        """
        accepted = [contribution.receipt for contribution in self._settle()]
        if accepted and not self._holds_uploads:
            averaged = moved(self.weights, self._optimiser.step(self._average.mean()))
        if averaged is not None:
            self.weights = averaged
            self._after_averaging()
        receipts = self._refusals + accepted
        self.round += 1
        self._screen.next_round()
        self._open_round()
        return receipts

    def _after_averaging(self) -> None:
        """A scheme's change to the new model, whose tensors nobody else holds yet."""

    def finish(self, progress: Progress) -> None:
        """A scheme's work after the last round."""

    def fault_of_result(self) -> str | None:
        """After `finish`, why the model must not be handed out, with the remedy."""
        return None

    def state(self) -> dict[str, Any]:
        return {
            "round": self.round,
            "weights": self.weights,
            "flagged": sorted(self.flagged),
            "seen": self._screen.state(),
            "moments": self._optimiser.moments,
        }

    def load_state(self, state: dict[str, Any]) -> None:
        self.round, self.flagged = state["round"], set(state["flagged"])
        stored = state["weights"]
        self.weights = {name: stored[name].to(t.device) for name, t in self.weights.items()}
        self._screen.load_state(state["seen"])
        self._optimiser.moments = state["moments"]
        self._open_round()
