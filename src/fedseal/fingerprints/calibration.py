"""Choosing a strength by what it costs."""

import math
from collections.abc import Callable
from statistics import fmean

from fedseal.errors import FedsealError

_WEAKEST, _STRONGEST = 0.002, 0.5
_TRIALS, _HALVINGS = 3, 6


def highest_strength(score: Callable[[float, int], float], unmarked: float, loss: float) -> float:
    """By bisection. `score` gives the metric of a numbered trial copy at a strength."""
    if not (math.isfinite(unmarked) and 0 <= loss < math.inf):
        raise FedsealError("The metric must give a number, and the loss must be 0 or more.")
    low, high = _WEAKEST, _STRONGEST
    for _ in range(_HALVINGS):
        middle = float(f"{math.sqrt(low * high):.3g}")
        lost = unmarked - fmean(float(score(middle, trial)) for trial in range(_TRIALS))
        low, high = (middle, high) if lost <= loss else (low, middle)
    if low == _WEAKEST:
        raise FedsealError(
            f"Even the strength {high:g} loses more than {loss:g}. Allow a larger loss, or give a "
            "metric that varies less. Higher must mean better."
        )
    return low
