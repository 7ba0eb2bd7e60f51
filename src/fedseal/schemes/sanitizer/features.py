"""A model's scores, together with what its last layers are given."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from fedseal.models.weights import logits

_LAYERS = 3


class Response(NamedTuple):
    """Each tensor has a row for each image."""

    scores: Tensor
    features: list[Tensor]

    def rows(self, which: Tensor | slice) -> "Response":
        return Response(self.scores[which], [values[which] for values in self.features])


def respond(model: nn.Module, images: Tensor) -> Response:
    """The features are the inputs of the last linear or convolutional layers, but not the first."""
    seen: list[Tensor] = []

    def observe(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if inputs and len(inputs[0]) == len(images) and not any(inputs[0] is x for x in seen):
            seen.append(inputs[0])

    layers = (layer for layer in model.modules() if isinstance(layer, nn.Linear | nn.Conv2d))
    hooks = [layer.register_forward_pre_hook(observe) for layer in layers]
    try:
        scores = logits(model(images)).float()
    finally:
        for hook in hooks:
            hook.remove()
    return Response(scores, [values.float() for values in seen[1:][-_LAYERS:]])


def distances(given: Response, wanted: Response) -> Tensor:
    """As (layer, image): squared distances of features, in units of their variance over images."""
    if not given.features:  # a model of one layer
        return given.scores.new_zeros(1, len(given.scores))
    rows = []
    for values, goal in zip(given.features, wanted.features):
        differences = values - goal
        squares = differences.square().flatten(1).mean(1)
        spread = goal.var(0, correction=0).mean() + 1e-3 * goal.square().mean() + 1e-12
        rows.append(squares / spread)
    return torch.stack(rows)
