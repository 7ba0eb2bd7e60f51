"""What a client is asked to train, and how."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from fedseal.data.examples import Examples
from fedseal.federation.messages import Plan
from fedseal.federation.optimisers import Optimisation
from fedseal.models.calls import Inputs, field_of
from fedseal.models.layout import Layout
from fedseal.models.weights import logits
from fedseal.randomness import generator

Measure = Callable[[Any, Any], Any]
"""A loss or a metric: from a batch's outputs and targets to one number."""


@dataclass(frozen=True)
class Recipe:
    """Everything but the data that decides how a plan is trained."""

    layout: Layout
    example: Inputs
    sgd: Optimisation
    seed: int
    precision: Literal["fp32", "bf16"] = "fp32"
    loss: Measure | None = None
    """None for the model's own loss if it has one, and otherwise for cross-entropy."""

    @property
    def uses_own_loss(self) -> bool:
        return self.loss is None and self.layout.has_own_loss

    def loss_of(self, outputs: Any, targets: Any) -> Tensor:
        if self.loss is not None:
            return self.loss(outputs, targets)
        if self.layout.has_own_loss:
            own = outputs[0] if isinstance(outputs, tuple) else field_of(outputs, "loss")
            if own is not None and own.ndim == 0:
                return own
        return F.cross_entropy(logits(outputs), targets)

    def epochs(self, plan: Plan, phase: int, examples: int) -> Tensor:
        """The order of a client's examples, a row an epoch, which is the same in every engine."""
        random = generator(self.seed, "order", plan.round, plan.client, phase)
        order = torch.rand(plan.phases[phase].epochs, examples, generator=random).argsort(1)
        # BatchNorm cannot take statistics from one example.
        if self.layout.has_batch_norm and examples % self.sgd.batch_size == 1:
            return order[:, :-1] if examples > 1 else order.repeat(1, 2)
        return order


@dataclass(frozen=True)
class Job:
    """A plan, and the data to train it on."""

    plan: Plan
    data: Examples
