"""What a thief starts with, and the tools that several attacks share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from torch import Tensor, nn

from fedseal.data.examples import Examples
from fedseal.federation.messages import Phase, Plan
from fedseal.federation.optimisers import Optimisation
from fedseal.federation.recipe import Job, Recipe
from fedseal.federation.training import Trainer
from fedseal.models.channels_last import fastest_form
from fedseal.models.copying import copy_model
from fedseal.models.weights import Weights, load_weights, weights_of
from fedseal.registry.keys import Key

PAPER_TUNING = Optimisation(batch_size=10, lr=0.01, momentum=0.5)


@dataclass(frozen=True)
class AttackContext:
    model: nn.Module
    recipe: Recipe
    """Its head is the private one, or else the last layer."""
    data: Examples
    """A few hundred examples like those that the model serves."""
    more_data: Examples
    accomplices: Sequence[Weights]
    key: Key | None
    """The victim's, if any. A thief knows the kind and size of its mark, but not its secret."""
    own_copies: Sequence[Weights] = ()
    """The thief's fingerprinted copies of its last rounds, oldest first."""

    def with_weights(self, weights: Weights) -> nn.Module:
        model = copy_model(self.model)
        load_weights(model, weights)
        return model

    def trained(
        self, start: nn.Module, data: Examples, phase: Phase, sgd: Optimisation
    ) -> nn.Module:
        fast, around = fastest_form(start, self.recipe.example)
        trainer = Trainer(fast, replace(self.recipe, sgd=sgd), fused=True, around=around)
        return self.with_weights(trainer.train(Job(Plan(0, 0, weights_of(start), (phase,)), data)))


@dataclass(frozen=True)
class AttackedModel:
    model: nn.Module
    gate: Callable[[Tensor], Tensor] | None = None
    """What is done to each query before the model sees it."""
    colluders: int = 1
    """How many recipients' models went into it: the thief's, and its first accomplices'."""


@dataclass(frozen=True)
class Attack:
    name: str
    measure: str
    """What the strength counts."""
    strengths: Sequence[float]
    """From the gentlest to the harshest."""
    run: Callable[[AttackContext, float], AttackedModel]
    applies: Callable[[AttackContext], bool] = lambda _: True
