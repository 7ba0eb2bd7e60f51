"""A model's scores, together with what its last layers are given."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from fedseal.models.watching import watching
from fedseal.models.weights import logits
from fedseal.schemes.sanitizer.moments import layers_of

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

    def observe(_layer: nn.Module, values: Tensor, _output: Tensor) -> None:
        if len(values) == len(images) and not any(values is earlier for earlier in seen):
            seen.append(values)

    with watching(layers_of(model), observe):
        scores = logits(model(images)).float()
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
