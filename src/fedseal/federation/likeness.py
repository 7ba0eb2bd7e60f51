"""Telling whether arrays that travel beside a model could be weights too."""

import math

from fedseal.models.weights import Weights

LEAST_VALUES = 1000
"""Fewer numbers than this are taken for a table, such as class weights, and not for a model."""
_LEAST_COSINE = 0.5


def resembles(first: Weights, second: Weights) -> bool:
    """Whether the tensors that both have point the same way, as after training or averaging.

    NaN counts as resembling, so that it reaches the keeper, which refuses it.
    """
    names = shared_names(first, second)

    def product(left: Weights, right: Weights) -> float:
        return sum(float(left[n].flatten().double() @ right[n].flatten().double()) for n in names)

    bound = _LEAST_COSINE * math.sqrt(product(first, first) * product(second, second))
    return not product(first, second) <= bound < math.inf


def shared_names(first: Weights, second: Weights) -> list[str]:
    return [n for n, tensor in first.items() if n in second and tensor.shape == second[n].shape]
