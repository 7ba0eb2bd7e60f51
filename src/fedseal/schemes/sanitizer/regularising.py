"""Changes to the weights that need no gradient: shrinking unused ones, and restoring used ones."""

from collections.abc import Iterable, Sequence

from torch import Tensor, nn

from fedseal.schemes.sanitizer.moments import LayerInputs, moments_of_changes, times

# As a multiple of the mean moment over all directions.
_MOST_USED = 1.03
_TRIGGER_WEIGHT = 10.0


class Regulariser:
    """Treats each direction of a layer's inputs by how much clean images and triggers use it."""

    def __init__(self, layers: Sequence[LayerInputs]) -> None:
        self._layers = layers
        self._originals = [inputs.weight.clone() for inputs in layers]
        self._kept: list[list[Tensor]] = []

    def measure_triggers(self, model: nn.Module, pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
        """From batches of clean images, each with the same images stamped."""
        self._kept = [
            inputs.clean.unused(_MOST_USED, changes, _TRIGGER_WEIGHT)
            for inputs, changes in zip(self._layers, moments_of_changes(model, self._layers, pairs))
        ]

    def shrink_unused(self, share: float) -> None:
        """Wear away the weights on inputs that clean images seldom or never give."""
        for inputs in self._layers:
            weight = inputs.weight
            weight.sub_(times(weight.flatten(1), inputs.inverses).view(weight.shape), alpha=share)

    def restore_used(self, share: float) -> None:
        """Undo a share of the change on the inputs that clean images give most.

        Gradients from a few images are too noisy to undo what earlier steps did by chance. The
        inputs that triggers move are spared, or a backdoor would come back too.
        """
        for inputs, original, kept in zip(self._layers, self._originals, self._kept):
            weight = inputs.weight
            change = (weight - original).flatten(1)
            weight.sub_((change - times(change, kept)).view(weight.shape), alpha=share)
