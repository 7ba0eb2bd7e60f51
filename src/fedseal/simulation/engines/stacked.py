"""The batched engine on CUDA, where whole models are stacked and step together."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from fedseal.data.examples import Examples
from fedseal.devices import free_memory
from fedseal.errors import first_line
from fedseal.federation.messages import Phase, Plan
from fedseal.federation.recipe import Job, Recipe
from fedseal.models.copying import copy_model
from fedseal.models.footprint import bytes_an_input, weight_bytes
from fedseal.models.weights import Weights, device_of, weights_of
from fedseal.randomness import seeded
from fedseal.simulation.engines.batched import BatchedEngine, with_weights
from fedseal.simulation.engines.stack import Stack


def why_not_stacked(model: nn.Module, recipe: Recipe) -> str | None:
    """A stack takes one tensor, and steps with cross-entropy and plain SGD in float32."""
    if not isinstance(recipe.example, Tensor):
        return "the model takes several inputs"
    if recipe.loss or recipe.uses_own_loss or not recipe.layout.classes:
        return "the loss is not the default one"
    if recipe.sgd.optimizer != "sgd" or recipe.sgd.proximal:
        return "the optimiser is not plain SGD"
    is_float32 = all(parameter.dtype == torch.float32 for parameter in model.parameters())
    return None if is_float32 else "some parameters are not float32"


class StackedEngine(BatchedEngine):
    """Trains clients whose next phase is alike as one stack of models."""

    def __init__(self, model: nn.Module, recipe: Recipe, clients: int) -> None:
        super().__init__(model, recipe, 1, in_memory=True)
        self._model, self._device = copy_model(model), device_of(model)
        if (free := free_memory(self._device)) is not None:
            activations = bytes_an_input(self._model.eval(), recipe.example.to(self._device))
            each = recipe.sgd.batch_size * activations + 6 * weight_bytes(model)
            self.group_size = max(1, min(free // 3 // each, clients, 256))

    def obstacle(self) -> str | None:
        """Why the model cannot be stacked, found by trying."""
        example = self.recipe.example
        data = Examples(torch.zeros(len(example), dtype=torch.long), example.__getitem__)
        job = Job(Plan(0, 0, weights_of(self._model), (Phase("all", 1),)), data)
        try:
            self._train_together([job, job], 0)
        except Exception as error:  # the user's code may raise anything under vmap
            return f"the model cannot be stacked ({first_line(error)})"
        return None

    def _train_from(self, jobs: list[Job], phase: int) -> Iterator[Weights]:
        for at in range(phase, max(len(job.plan.phases) for job in jobs)):
            alike: dict[tuple[str, int], list[int]] = defaultdict(list)
            for place, job in enumerate(jobs):
                for own in job.plan.phases[at : at + 1]:
                    alike[own.part, own.epochs].append(place)
            trained: dict[int, Weights] = {}
            for (part, _), places in alike.items():
                group = [jobs[place] for place in places]
                if part == "head" and self._trainer.cut:  # on cached features
                    results = [self._trainer.train(job, slice(at, at + 1)) for job in group]
                else:
                    results = self._train_together(group, at)
                trained |= zip(places, results)
            jobs = with_weights(jobs, (trained.get(place, {}) for place in range(len(jobs))))
        return (job.plan.weights for job in jobs)

    def _train_together(self, jobs: list[Job], phase: int) -> list[Weights]:
        first, phases = jobs[0].plan, [job.plan.phases[phase] for job in jobs]
        stack = Stack(self._model, self.recipe, [job.plan.weights for job in jobs], phases)
        inputs = torch.cat([job.data.inputs() for job in jobs]).to(self._device)
        labels = torch.cat([job.data.labels for job in jobs]).to(self._device)
        starts = torch.tensor([0, *(len(job.data) for job in jobs)]).cumsum(0)
        orders = [
            self.recipe.epochs(job.plan, phase, len(job.data)) + start
            for job, start in zip(jobs, starts)
        ]
        with seeded(self.recipe.seed, "stack", first.round, first.client, phase):
            for epoch in zip(*orders):
                for run in _runs_of_steps(epoch, self.recipe.sgd.batch_size):
                    run = run.to(self._device)
                    for positions, active in zip(run.clamp(min=0), run[:, :, 0] >= 0):
                        stack.step(inputs[positions], labels[positions], active)
        return stack.results()


def _runs_of_steps(orders: Sequence[Tensor], size: int) -> Iterator[Tensor]:
    """Positions as (step, client, place), with -1 for a client that sits the step out.

    Padding a batch would change its BatchNorm statistics. So full batches come first, and then
    the last, short ones, a step for each length.
    """
    full = [order[: len(order) // size * size].view(-1, size) for order in orders]
    yield nn.utils.rnn.pad_sequence(full, padding_value=-1)
    for length in sorted({len(order) % size for order in orders} - {0}):
        absent = torch.full((length,), -1)
        yield torch.stack([o[-length:] if len(o) % size == length else absent for o in orders])[
            None
        ]
