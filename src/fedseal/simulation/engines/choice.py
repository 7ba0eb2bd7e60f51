"""Which engine runs an experiment."""

import logging

from torch import nn

from fedseal.devices import free_memory
from fedseal.federation.recipe import Recipe
from fedseal.models.copying import copy_model
from fedseal.models.weights import device_of
from fedseal.simulation.engines.batched import BatchedEngine, why_one_at_a_time
from fedseal.simulation.engines.reference import ReferenceEngine
from fedseal.simulation.engines.stacked import StackedEngine, why_not_stacked

log = logging.getLogger("fedseal")


def choose_engine(
    name: str, model: nn.Module, recipe: Recipe, clients: int, in_memory: bool
) -> ReferenceEngine:
    """`clients` is how many train in a round; `in_memory`, whether all their data is."""
    if name == "reference":
        return ReferenceEngine(copy_model(model), recipe)
    obstacle = why_one_at_a_time(recipe, in_memory)
    may_stack = free_memory(device_of(model)) is not None and in_memory
    if may_stack and not (obstacle := why_not_stacked(model, recipe)):
        stacked = StackedEngine(model, recipe, clients)
        if not (obstacle := stacked.obstacle()):
            return stacked
        stacked.close()
    engine = BatchedEngine(model, recipe, clients, in_memory)
    if not obstacle:
        return engine
    # Stacked heads and channels-last convolutions still pay when clients must take turns.
    if name != "auto" or engine.stacks_heads or any(p.ndim == 4 for p in model.parameters()):
        log.info("Clients train one after another, because %s.", obstacle)
        return engine
    engine.close()
    log.info("Using the reference engine, because %s.", obstacle)
    return ReferenceEngine(copy_model(model), recipe)
