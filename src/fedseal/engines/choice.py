"""Which engine runs an experiment."""

import copy

from torch import nn

from fedseal.engines.batched import BatchedEngine
from fedseal.engines.reference import ReferenceEngine
from fedseal.federation.training import Recipe


def choose_engine(
    name: str, model: nn.Module, recipe: Recipe, clients: int, in_memory: bool
) -> ReferenceEngine:
    if name == "reference":
        return ReferenceEngine(copy.deepcopy(model), recipe)
    return BatchedEngine(model, recipe, clients, in_memory)
