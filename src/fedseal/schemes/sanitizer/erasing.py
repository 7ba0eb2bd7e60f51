"""Making a model blind to a backdoor's features, in closed form.

Training alone often leaves those features, and learns to answer to the flaws of a found trigger
instead. But a found trigger and the planted one move a layer's inputs in nearly the same
directions, in which clean images hardly vary. Erasing takes those directions out of the weights.
"""

from collections.abc import Iterator, Sequence
from itertools import cycle

import torch
from torch import Tensor, nn

from fedseal.schemes.sanitizer.held_out import HeldOut, divergence
from fedseal.schemes.sanitizer.moments import Directions, LayerInputs, moments_of_changes
from fedseal.schemes.sanitizer.server_model import ServerModel
from fedseal.schemes.sanitizer.variants import varied
from fedseal.watermarks.triggers import Trigger

_BATCH, _LEAST_BATCHES, _IMAGES_EACH = 32, 16, 4
# Of the triggers' moment to the clean one. Exchanging one clean image for another gives up to 2.
_LEAST_RATIO, _MOST_RATIO, _BISECTIONS = 3.0, 3000.0, 6
_ALLOWED_DIVERGENCE = 0.03


def erase(
    triggers: Sequence[Trigger], model: nn.Module, layers: Sequence[LayerInputs], held_out: HeldOut
) -> None:
    """Erase as many directions as the answers to held-out images allow, the most moved first."""
    server_model, before = held_out.rest, held_out.scores(model)
    with server_model.running():
        changes = moments_of_changes(model, layers, _stamped_pairs(triggers, server_model))
    moved = [
        (inputs, inputs.weight.clone(), inputs.clean.directions_of(change))
        for inputs, change in zip(layers, changes)
        if change.rows
    ]

    def erase_from(ratio: float) -> None:
        for inputs, original, blocks in moved:
            inputs.weight.copy_(_without(original, blocks, ratio))

    costly, affordable = _LEAST_RATIO, _MOST_RATIO
    for _ in range(_BISECTIONS):
        ratio = (costly * affordable) ** 0.5
        erase_from(ratio)
        if divergence(held_out.scores(model), before).mean() <= _ALLOWED_DIVERGENCE:
            affordable = ratio
        else:
            costly = ratio
    erase_from(affordable)


def _stamped_pairs(
    triggers: Sequence[Trigger], server_model: ServerModel
) -> Iterator[tuple[Tensor, Tensor]]:
    turns = cycle(triggers)
    batches = max(_LEAST_BATCHES, 2 * len(triggers) * _IMAGES_EACH // _BATCH)
    for images, _ in server_model.batches(_BATCH, batches):
        stamped = [varied(next(turns)).stamp(some) for some in images.split(_IMAGES_EACH)]
        yield images, torch.cat(stamped)


def _without(weight: Tensor, blocks: list[Directions], ratio: float) -> Tensor:
    """A direction at `ratio` is halved, and one well above it is gone."""
    parts = weight.flatten(1).tensor_split(len(blocks), 1)
    erased = [
        (part @ block.columns / (1 + (ratio / block.ratios) ** 2)) @ block.coordinates
        for part, block in zip(parts, blocks)
    ]
    return weight - torch.cat(erased, 1).view(weight.shape)
