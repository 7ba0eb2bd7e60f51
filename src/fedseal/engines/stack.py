"""Many clients' copies of a model as one, each tensor with a first axis for the client."""

import logging
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap
from torch.nn import functional as F

from fedseal.errors import first_line
from fedseal.federation.records import Phase
from fedseal.federation.training import Recipe
from fedseal.models.layout import set_part
from fedseal.models.weights import Weights, logits, tensors_of

log = logging.getLogger("fedseal")
Step = Callable[[Tensor, Tensor, Tensor], None]
"""Takes inputs and labels, as (client, example, ...), and which clients the step counts for."""


class Stack:
    """Its tensors never move in memory, so that a recorded step can be replayed in every round."""

    def __init__(self, model: nn.Module, recipe: Recipe, clients: int) -> None:
        self._model, self._recipe = model, recipe
        self._weights = {
            name: tensor.detach().expand(clients, *tensor.shape).clone()
            for name, tensor in tensors_of(model).items()
        }
        self._velocity = {
            name: torch.zeros_like(self._weights[name]) for name in recipe.layout.trained
        }
        self._buffers = [name for name, _ in model.named_buffers() if name in self._weights]
        self._graphs: dict[tuple[str, int], Step] = {}
        self._phases: Sequence[Phase] = ()

    def begin(self, weights: Sequence[Weights], phases: Sequence[Phase]) -> None:
        self._phases = phases
        set_part(self._model, self._recipe.layout, phases[0].part)
        for name, stacked in self._weights.items():
            torch.stack([own[name] for own in weights], out=stacked)
        for velocity in self._velocity.values():
            velocity.zero_()

    def results(self) -> list[Weights]:
        return [
            {name: stacked[at].clone() for name, stacked in self._weights.items()}
            for at in range(len(self._phases))
        ]

    def step(self, inputs: Tensor, labels: Tensor, active: Tensor) -> None:
        # A penalty copies its key from the host, which a graph cannot record.
        if not inputs.is_cuda or any(phase.penalty for phase in self._phases):
            return self._step(inputs, labels, active)
        kind = self._phases[0].part, inputs.shape[1]
        if kind not in self._graphs:
            self._graphs[kind] = _recorded(self._step, inputs, labels, active)
        return self._graphs[kind](inputs, labels, active)

    def _loss(self, weights: Weights, inputs: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(
            logits(functional_call(self._model, weights, (inputs,))).float(), labels
        )

    @torch.enable_grad()
    def _step(self, inputs: Tensor, labels: Tensor, active: Tensor) -> None:
        sgd, names = self._recipe.sgd, self._recipe.layout.trained_in(self._phases[0].part)
        trained = {name: self._weights[name].detach().requires_grad_() for name in names}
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


def _recorded(step: Step, inputs: Tensor, labels: Tensor, active: Tensor) -> Step:
    """The step as a CUDA graph, which launches all its kernels at once."""
    slots = inputs.clone(), labels.clone(), torch.zeros_like(active)  # so warming up moves nobody
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    try:
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(3):
                step(*slots)
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.graph(graph):
            step(*slots)
    except RuntimeError as error:
        log.info("Steps run without CUDA graphs (%s).", first_line(error))
        return step

    def replay(*values: Tensor) -> None:
        for slot, value in zip(slots, values):
            slot.copy_(value)
        graph.replay()

    return replay
