"""From a round's accepted updates to the next model: their weighted mean, and the server's step.

FedAvgM: Hsu et al., Measuring the Effects of Non-Identical Data Distribution.
FedAdam: Reddi et al., Adaptive Federated Optimization.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from fedseal.federation.batch_norm import is_statistic, outlying_statistics
from fedseal.federation.messages import Receipt
from fedseal.federation.screening import Screening, capped, clip_factor
from fedseal.models.weights import Weights
from fedseal.settings import Settings

_COUNTS_FOR_A_MEDIAN = 7


class Aggregation(Settings):
    """The settings of the server's average."""

    name: Literal["mean", "fedavgm", "fedadam"] = "mean"
    weighting: Literal["uniform", "samples"] | None = None
    lr: float | None = Field(default=None, gt=0)
    momentum: float = Field(default=0.9, ge=0, lt=1)
    beta2: float = Field(default=0.99, ge=0, lt=1)
    tau: float = Field(default=1e-3, gt=0)


@dataclass(frozen=True)
class Contribution:
    """An accepted update, with the weight that it has in the mean."""

    receipt: Receipt
    update: Weights
    weight: float
    result: Weights | None = None
    """The model plus the update, where the upload is exactly that."""


class RoundAverage:
    """Bounds each accepted update, and adds it to a running sum, so memory does not grow.

    With `holds`, it keeps the updates whole, for an aggregator outside fedseal.
    """

    def __init__(self, model: Weights, screening: Screening, holds: bool) -> None:
        self._model, self._screening, self._holds = model, screening, holds
        self._counts: list[float] = []
        self._waiting: list[Contribution] = []
        self._taken: list[Contribution] = []
        self._sum: Weights = {}

    def add(self, contribution: Contribution, is_counted: bool) -> None:
        self._counts.append(contribution.weight)
        self._waiting.append(contribution)
        # A false sample count shows only beside others, so the first few uploads wait.
        if not is_counted or (len(self._counts) >= _COUNTS_FOR_A_MEDIAN and not self._holds):
            self._take_waiting()

    def _take_waiting(self) -> None:
        for contribution in map(self._bounded, self._waiting):
            if not self._holds:
                # BatchNorm's statistics are judged against the whole round's, and are small.
                later = {n: t for n, t in contribution.update.items() if is_statistic(n)}
                self._add_to_sum(contribution, contribution.update.keys() - later.keys())
                contribution = replace(contribution, update=later, result=None)
            self._taken.append(contribution)
        self._waiting = []

    def _bounded(self, given: Contribution) -> Contribution:
        weight = capped(given.weight, self._counts, self._screening)
        if weight < given.weight:
            given = _with_reason(given, f"had its sample count capped at {weight:.0f}")
        if (scale := clip_factor(given.update, self._screening.clip)) < 1:
            update = {name: scale * change for name, change in given.update.items()}
            given = _with_reason(given, f"was clipped to {scale:.2g} of its size")
            given = replace(given, update=update, result=None)
        return replace(given, weight=weight)

    def _add_to_sum(self, contribution: Contribution, names: Collection[str]) -> None:
        for name in names:
            change, dtype = contribution.update[name], torch.float32
            if not self._model[name].is_floating_point():
                change, dtype = change.cpu(), torch.float64  # MPS has no float64
            if name not in self._sum:
                self._sum[name] = torch.zeros_like(change, dtype=dtype)
            self._sum[name].add_(change, alpha=contribution.weight)

    def settle(self, model_is_trained: bool) -> list[Contribution]:
        """Every contribution, once no more will come."""
        self._take_waiting()
        updates = [contribution.update for contribution in self._taken]
        ratio = self._screening.max_statistics_ratio
        for at, typical in outlying_statistics(self._model, updates, ratio, model_is_trained):
            reason = (
                "had BatchNorm statistics far above the others', which were replaced; check that "
                "its inputs are scaled alike"
            )
            mended = replace(self._taken[at], update=updates[at] | typical, result=None)
            self._taken[at] = _with_reason(mended, reason)
        return self._taken

    def mean(self) -> Weights:
        """The weighted mean of the settled updates. It is empty if there were none."""
        for contribution in self._taken:
            self._add_to_sum(contribution, contribution.update.keys())
        divisor = sum(contribution.weight for contribution in self._taken)
        return {name: total / divisor for name, total in self._sum.items()}


def _with_reason(contribution: Contribution, reason: str) -> Contribution:
    receipt = contribution.receipt
    reasons = " and ".join(filter(None, (receipt.reason, reason)))
    return replace(contribution, receipt=replace(receipt, reason=reasons))


def moved(model: Weights, update: Weights) -> Weights:
    """The model plus the update, in the model's own types and on its devices."""
    result = dict(model)
    for name, change in update.items():
        before = model[name]
        after = before.to(change.device) + change
        is_whole = not before.is_floating_point() and after.is_floating_point()
        result[name] = (after.round() if is_whole else after).to(before.dtype).to(before.device)
    return result


class ServerOptimiser:
    """Turns the mean update into a step. Statistics and counters always take the plain mean."""

    def __init__(self, settings: Aggregation, trained: Collection[str]) -> None:
        self._settings, self._trained = settings, trained
        self.moments: dict[str, list[Tensor]] = {}

    def step(self, mean: Weights) -> Weights:
        return {
            name: self._step(name, change) if name in self._trained else change
            for name, change in mean.items()
        }

    def _step(self, name: str, change: Tensor) -> Tensor:
        settings = self._settings
        if settings.name == "mean":
            return change * settings.lr if settings.lr else change
        previous = [moment.to(change.device) for moment in self.moments.get(name, [])]
        if settings.name == "fedavgm":
            velocity = settings.momentum * previous[0] + change if previous else change
            self.moments[name] = [velocity]
            return (settings.lr or 1.0) * velocity
        first, second = previous or (
            torch.zeros_like(change),
            torch.full_like(change, settings.tau**2),
        )
        first = first.lerp(change, 1 - settings.momentum)
        second = second.lerp(change.square(), 1 - settings.beta2)
        self.moments[name] = [first, second]
        return (settings.lr or 0.01) * first / (second.sqrt() + settings.tau)
