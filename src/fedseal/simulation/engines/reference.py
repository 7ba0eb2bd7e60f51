"""The reference engine: one client at a time."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from torch import nn

from fedseal.federation.recipe import Job, Recipe
from fedseal.federation.training import Trainer
from fedseal.models.weights import Weights

Item = TypeVar("Item")
Result = TypeVar("Result")


class ReferenceEngine:
    """Trains one client after another. The other engines are tested against it."""

    name = "reference"

    def __init__(self, model: nn.Module, recipe: Recipe) -> None:
        self.recipe = recipe
        self._trainer = Trainer(model, recipe)

    def map(
        self, work: Callable[[Trainer, Item], Result], items: Iterable[Item]
    ) -> Iterator[Result]:
        """Do the work for each item on a spare copy of the model. Results keep their order."""
        return (work(self._trainer, item) for item in items)

    def train(self, jobs: Iterable[Job]) -> Iterator[tuple[Job, Weights]]:
        return self.map(lambda trainer, job: (job, trainer.train(job)), jobs)

    def close(self) -> None:
        """Release any threads."""
