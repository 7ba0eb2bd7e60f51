"""The batched engine: a round's clients trained together.

On the CPU, stacking whole models measures slower than giving each core its own client, so only
linear heads are stacked. On CUDA all of the training is: see stacked.py.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import islice
from queue import SimpleQueue

import torch
from torch import Tensor, nn

from fedseal.federation.recipe import Job, Recipe
from fedseal.federation.training import Trainer
from fedseal.models.channels_last import fastest_form
from fedseal.models.copying import copy_model
from fedseal.models.threads import using_cores
from fedseal.models.weights import Weights, device_of, load_weights
from fedseal.simulation.engines.cpu_layers import speed_up_layers
from fedseal.simulation.engines.linear_heads import head_is_linear, train_linear_heads
from fedseal.simulation.engines.reference import Item, ReferenceEngine, Result

_MAX_THREADS = 8  # beyond this they queue for the interpreter


def why_one_at_a_time(recipe: Recipe, in_memory: bool) -> str | None:
    if not in_memory:
        return "their data is fetched as it is needed"
    return "the model draws random numbers as it trains" if recipe.layout.is_random else None


class BatchedEngine(ReferenceEngine):
    """Trains linear heads as one batch, and all else on a thread for each core."""

    name = "batched"
    group_size = 50

    def __init__(self, model: nn.Module, recipe: Recipe, clients: int, in_memory: bool) -> None:
        self.recipe = recipe
        self._cores = torch.get_num_threads()
        # Threads would draw from one global generator in no fixed order.
        repeatable = not why_one_at_a_time(recipe, in_memory)
        on_cpu = device_of(model).type == "cpu"
        self._threads = min(self._cores, clients, _MAX_THREADS) if repeatable and on_cpu else 1
        fast, around = fastest_form(model, recipe.example)
        self._spares: SimpleQueue[Trainer] = SimpleQueue()
        for _ in range(self._threads):
            own = copy_model(fast, share=recipe.layout.frozen)
            if on_cpu:
                speed_up_layers(own, recipe.example, around)
            self._trainer = Trainer(own, recipe, fused=True, around=around)
            self._spares.put(self._trainer)
        self._pool = ThreadPoolExecutor(self._threads, initializer=self._claim_cores)

    @property
    def stacks_heads(self) -> bool:
        return head_is_linear(self._trainer)

    def _claim_cores(self) -> None:
        torch.get_num_threads()  # a thread's first call sets its count, and would undo the next
        torch.set_num_threads(self._cores // self._threads)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        torch.set_num_threads(self._cores)

    def map(
        self, work: Callable[[Trainer, Item], Result], items: Iterable[Item]
    ) -> Iterator[Result]:
        if self._threads == 1:
            yield from super().map(work, items)
            return

        def on_a_spare(item: Item) -> Result:
            trainer = self._spares.get()
            try:
                return work(trainer, item)
            finally:
                self._spares.put(trainer)

        running: deque[Future[Result]] = deque()
        # The caller's idle threads would otherwise spin on the cores that the workers need.
        with using_cores(self._cores // self._threads):
            for item in items:
                running.append(self._pool.submit(on_a_spare, item))
                if len(running) > 2 * self._threads:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()

    def train(self, jobs: Iterable[Job]) -> Iterator[tuple[Job, Weights]]:
        waiting = iter(jobs)
        while group := list(islice(waiting, self.group_size)):
            heads = self._train_heads(group)
            started = with_weights(group, heads) if heads else group
            yield from zip(group, self._train_from(started, 1 if heads else 0), strict=True)

    def _train_from(self, jobs: list[Job], phase: int) -> Iterator[Weights]:
        def rest_of(trainer: Trainer, job: Job) -> Weights:
            is_done = phase == len(job.plan.phases)
            return job.plan.weights if is_done else trainer.train(job, slice(phase, None))

        return self.map(rest_of, jobs)

    def _train_heads(self, jobs: list[Job]) -> list[Weights] | None:
        """The first phase of all the jobs at once, where it is a linear head's."""
        firsts = [job.plan.phases[0] if job.plan.phases else None for job in jobs]
        if not self.stacks_heads or any(not p or p.part != "head" or p.penalty for p in firsts):
            return None
        features = list(self.map(_features, jobs))
        if any(found is None or found.ndim != 2 for found in features):
            return None
        return train_linear_heads(jobs, [f for f in features if f is not None], self.recipe)


def _features(trainer: Trainer, job: Job) -> Tensor | None:
    load_weights(trainer.model, job.plan.weights)
    with trainer.randomness(job, 0):
        features = trainer.features(job.data)
    return features[0] if features else None


def with_weights(jobs: list[Job], changed: Iterable[Weights]) -> list[Job]:
    return [
        replace(job, plan=replace(job.plan, weights=job.plan.weights | weights))
        for job, weights in zip(jobs, changed)
    ]
