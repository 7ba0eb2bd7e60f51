"""Changes to the weights that need no gradient: shrinking unused ones, and restoring used ones."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from fedseal.schemes.sanitizer.moments import Layer, LayerInputs, Moments, times, watching

# As a multiple of the mean moment over all directions.
_MOST_USED = 1.03
_TRIGGER_WEIGHT = 10.0


class Regulariser:
    """Treats each direction of a layer's inputs by how much clean images and triggers use it."""

    def __init__(self, layers: Sequence[LayerInputs]) -> None:
        self._layers = {inputs.layer: inputs for inputs in layers}
        self._originals = [weight.clone() for weight in self._weights]
        self._of_triggers = {layer: Moments() for layer in self._layers}
        self._kept: list[list[Tensor]] = []

    @property
    def _weights(self) -> list[Tensor]:
        return [inputs.part(layer.weight.detach()) for layer, inputs in self._layers.items()]

    @torch.no_grad()
    def measure_triggers(self, model: nn.Module, pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
        """From batches of clean images, each with the same images stamped."""
        waiting: dict[Layer, list[Tensor]] = {layer: [] for layer in self._layers}

        def remember(layer: Layer, values: Tensor, _: Tensor) -> None:
            waiting[layer].append(values.clone())

        def compare(layer: Layer, values: Tensor, _: Tensor) -> None:
            # A model that routes its inputs may give a layer other rows for stamped images.
            if waiting[layer] and (before := waiting[layer].pop(0)).shape == values.shape:
                rows = self._layers[layer].rows(values - before)
                self._of_triggers[layer].observe(rows, len(clean))

        for clean, stamped in pairs:
            for images, observe in (clean, remember), (stamped, compare):
                with watching(self._layers, observe):
                    model(images)
        self._kept = [
            inputs.clean.unused(_MOST_USED, self._of_triggers[layer], _TRIGGER_WEIGHT)
            for layer, inputs in self._layers.items()
        ]

    def shrink_unused(self, share: float) -> None:
        """Wear away the weights on inputs that clean images seldom or never give."""
        for weight, inputs in zip(self._weights, self._layers.values()):
            weight.sub_(times(weight.flatten(1), inputs.inverses).view(weight.shape), alpha=share)

    def restore_used(self, share: float) -> None:
        """Undo a share of the change on the inputs that clean images give most.

        Gradients from a few images are too noisy to undo what earlier steps did by chance. The
        inputs that triggers move are spared, or a backdoor would come back too.
        """
        for weight, original, kept in zip(self._weights, self._originals, self._kept):
            change = (weight - original).flatten(1)
            weight.sub_((change - times(change, kept)).view(weight.shape), alpha=share)
