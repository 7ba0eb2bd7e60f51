"""One client's local training, as plainly as it can be written."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from fedseal.data.examples import Examples
from fedseal.federation.records import Plan
from fedseal.models.cut import find_cut
from fedseal.models.dropout import give_dropout_a_generator
from fedseal.models.layout import Layout, set_part
from fedseal.models.weights import Weights, device_of, load_weights, logits, tensors_of, weights_of
from fedseal.randomness import derive_seed, generator, seeded
from fedseal.settings import Settings

_FEATURE_BYTES = 1 << 30
_INFERENCE_BATCH = 64


class Optimisation(Settings):
    batch_size: int = Field(default=10, ge=1)
    lr: float = Field(default=0.01, gt=0)
    momentum: float = Field(default=0.5, ge=0, lt=1)
    weight_decay: float = Field(default=0.0, ge=0)


@dataclass(frozen=True)
class Recipe:
    """Everything but the data that decides how a plan is trained."""

    layout: Layout
    example: Tensor
    sgd: Optimisation
    seed: int
    precision: Literal["fp32", "bf16"] = "fp32"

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
    plan: Plan
    data: Examples


class Trainer:
    """Trains plans on one copy of the model, which it overwrites."""

    def __init__(
        self,
        model: nn.Module,
        recipe: Recipe,
        *,
        fused: bool = False,
        around: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> None:
        self.model, self.recipe, self._fused, self._around = model, recipe, fused, around
        self.device, self._dropout = device_of(model), give_dropout_a_generator(model)
        with around():
            self.cut = find_cut(model, recipe.layout, recipe.example.to(self.device))

    def train(self, job: Job, phases: slice = slice(None)) -> Weights:
        load_weights(self.model, job.plan.weights)
        for phase in range(len(job.plan.phases))[phases]:
            with self.randomness(job, phase), torch.enable_grad():
                self._train_phase(job, phase)
        return weights_of(self.model)

    def randomness(self, job: Job, phase: int) -> AbstractContextManager[None]:
        """Only a random model or a user's data set draws from the global generators."""
        occasion = "train", job.plan.round, job.plan.client, phase
        self._dropout.manual_seed(derive_seed(self.recipe.seed, "dropout", *occasion))
        if job.data.in_memory and not self.recipe.layout.is_random:
            return nullcontext()
        return seeded(self.recipe.seed, *occasion)

    def _train_phase(self, job: Job, index: int) -> None:
        phase, sgd = job.plan.phases[index], self.recipe.sgd
        features = self.features(job.data) if phase.part == "head" else None
        parameters = set_part(self.model, self.recipe.layout, phase.part)
        if not parameters:
            return
        optimiser = torch.optim.SGD(
            parameters, sgd.lr, sgd.momentum, weight_decay=sgd.weight_decay, fused=self._fused
        )
        tensors, labels = tensors_of(self.model), job.data.labels.to(self.device)
        epochs = self.recipe.epochs(job.plan, index, len(job.data))
        for batch in (batch for epoch in epochs for batch in epoch.split(sgd.batch_size)):
            if features and self.cut:
                with self._around():
                    scores = self.cut.back(*(feature[batch] for feature in features))
            else:
                with self.forward_pass():
                    scores = self.model(job.data.fetch(batch).to(self.device))
            loss = F.cross_entropy(logits(scores).float(), labels[batch])
            if phase.penalty:
                loss = loss + phase.penalty(tensors)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()

    @torch.no_grad()
    def features(self, data: Examples) -> list[Tensor] | None:
        """What the body as it stands gives the head, unless that cannot be cut out or held."""
        if self.cut is None:
            return None
        self.model.eval()
        pieces = []
        for batch in data.batches(_INFERENCE_BATCH):
            with self.forward_pass():
                pieces.append(self.cut.front(batch.to(self.device)))
            if sum(part[0].nbytes for part in pieces[0]) * len(data) > _FEATURE_BYTES:
                return None
        whole = [torch.cat(parts) for parts in zip(*pieces)]
        return [part.float() if part.is_floating_point() else part for part in whole]

    @torch.no_grad()
    def answers(self, data: Examples, features: list[Tensor] | None = None) -> Tensor:
        """The classes that the model as it stands predicts."""
        self.model.eval()
        if features and self.cut:
            with self._around():
                return logits(self.cut.back(*features)).argmax(1).cpu()
        with self.forward_pass():
            scores = [logits(self.model(x.to(self.device))) for x in data.batches(_INFERENCE_BATCH)]
        return torch.cat(scores).argmax(1).cpu()

    @contextmanager
    def forward_pass(self) -> Iterator[None]:
        enabled = self.recipe.precision == "bf16"
        with torch.autocast(self.device.type, torch.bfloat16, enabled), self._around():
            yield
