"""Many clients' copies of a model as one, each tensor with a first axis for the client."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap
from torch.nn import functional as F

from fedseal.federation.messages import Phase
from fedseal.federation.recipe import Recipe
from fedseal.models.layout import set_part
from fedseal.models.weights import Weights, logits, tensors_of


class Stack:
    """Trains one phase for several clients, each from its own weights."""

    def __init__(
        self, model: nn.Module, recipe: Recipe, weights: Sequence[Weights], phases: Sequence[Phase]
    ) -> None:
        self._model, self._recipe, self._phases = model, recipe, phases
        set_part(model, recipe.layout, phases[0].part)
        self._weights = {
            name: torch.stack([own[name] for own in weights]).detach()
            for name in tensors_of(model)
            if name not in recipe.layout.frozen
        }
        self._velocity = {
            name: torch.zeros_like(self._weights[name])
            for name in recipe.layout.trained_in(phases[0].part)
        }
        self._buffers = [name for name, _ in model.named_buffers() if name in self._weights]

    def results(self) -> list[Weights]:
        return [
            {name: stacked[at].clone() for name, stacked in self._weights.items()}
            for at in range(len(self._phases))
        ]

    def _loss(self, weights: Weights, inputs: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(
            logits(functional_call(self._model, weights, (inputs,))).float(), labels
        )

    @torch.enable_grad()
    def step(self, inputs: Tensor, labels: Tensor, active: Tensor) -> None:
        """Inputs and labels are (client, example, ...). Only the `active` clients move."""
        sgd = self._recipe.sgd
        trained = {name: self._weights[name].detach().requires_grad_() for name in self._velocity}
        buffers = {name: self._weights[name].clone() for name in self._buffers}
        weights = self._weights | trained | buffers
        in_bf16 = self._recipe.precision == "bf16"
        with torch.autocast(inputs.device.type, torch.bfloat16, in_bf16, cache_enabled=False):
            loss = vmap(self._loss, randomness="different")(weights, inputs, labels).sum()
        for at, phase in enumerate(self._phases):
            if phase.penalty:
                loss = loss + phase.penalty({name: tensor[at] for name, tensor in weights.items()})
        gradients = torch.autograd.grad(loss, list(trained.values()))
        keep = partial(_keep_where, active)
        for name, gradient in zip(trained, gradients):
            own, velocity = self._weights[name], self._velocity[name]
            keep(
                velocity,
                gradient.add(own, alpha=sgd.weight_decay).add_(velocity, alpha=sgd.momentum),
            )
            keep(own, own.add(velocity, alpha=-sgd.lr))
        for name, updated in buffers.items():
            keep(self._weights[name], updated.detach())


def _keep_where(active: Tensor, stored: Tensor, updated: Tensor) -> None:
    torch.where(active.view(-1, *[1] * (stored.ndim - 1)), updated, stored, out=stored)
