"""How much each value of a residual counts: one over its variance. No secret is used here."""

import torch
from torch import Tensor

from fedseal.fingerprints.residuals import Residual

_LEAST_VARIANCE = 0.05
_ROUNDING = 1e-6
_SHORTEST_LINE = 16
_MOST_PROPORTIONAL = 0.95


def precision_of(residual: Residual) -> Tensor:
    """Rows and columns that tuning moved count less, and pruned weights do not count."""
    squares, unpruned = residual.values.square(), residual.unpruned

    def mean(values: Tensor, *axes: int) -> Tensor:
        if unpruned is None:
            return values.mean(axes, keepdim=True)
        counts = unpruned.sum(axes, keepdim=True).clamp(min=1)
        return (values * unpruned).sum(axes, keepdim=True) / counts

    overall = mean(squares, -2, -1)
    # A line too short to give its own variance takes the block's.
    rows, columns = (
        mean(squares, axis) if squares.shape[axis] >= _SHORTEST_LINE else overall
        for axis in (-1, -2)
    )
    variance = (rows / overall.clamp(min=_ROUNDING) * columns).maximum(rows.minimum(columns))
    least = _LEAST_VARIANCE * residual.coverage
    if residual.amplitudes is not None and residual.coverage == 1:
        sizes = residual.amplitudes.square()
        sizes = sizes / mean(sizes, -2, -1).clamp(min=1e-30)
        # Offsets and rounding grow with each weight, and training and added noise do not.
        contrast = (sizes > 1).float()
        contrast -= mean(contrast, -2, -1)
        slope = mean(squares * contrast, -2, -1) / mean(sizes * contrast, -2, -1).clamp(min=1e-30)
        proportional = (slope / overall.clamp(min=_ROUNDING)).clamp(0, _MOST_PROPORTIONAL)
        variance = torch.lerp(variance, overall * sizes, proportional)
    # What is left of an unmarked model is the fit's own error, which is no evidence.
    precision = (overall > _ROUNDING) / variance.add_(least)
    return precision.expand_as(squares) if unpruned is None else precision * unpruned
