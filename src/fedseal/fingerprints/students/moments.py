"""From a student's answers to the offset that its teacher seems to have had. No secret is used.

A student's probabilities differ from the unmarked model's mostly by what it could not learn, and
that is far larger than an offset. But training leaves no error along anything that the student can
express: there it agrees with its teacher on average. So the difference is first smoothed, by a
regression on simple functions of the input, and only then set against the offset's directions.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from fedseal.fingerprints.inherited import InheritedOffset
from fedseal.fingerprints.students.classifier import Pass
from fedseal.fingerprints.students.directions import doubt_of
from fedseal.models.calls import Inputs, tensors_in
from fedseal.randomness import generator
from fedseal.suspects.batches import count_of, rows_of, slices

_ROWS_FITTED = 5000
_SIDE, _WIDEST, _TOKEN_BINS = 32, 4096, 2048
_COMPONENTS, _FULL_COMPONENTS, _MIXED_COMPONENTS, _MIXTURES = 200, 30, 50, 100
_FLOOR, _RIDGE = 0.25, 0.1
_OWN_SIZE = 10.0
"""That of the constant and of the suspect's own probabilities, which the ridge should spare."""
_SOFTER = 0.8
_NEWTON_STEPS = 8


class SimpleFunctions:
    """The inputs' principal components, and some rectified mixtures of the leading ones."""

    def __init__(self, inputs: Inputs) -> None:
        first = rows_of(inputs, slice(_ROWS_FITTED))
        rows = _as_rows(first)
        self._mean, self._units = rows.mean(0), torch.ones(rows.shape[1])
        if all(t.ndim <= 2 and t.is_floating_point() for t in tensors_in(first)):
            self._units = rows.std(0).clamp_min(1e-12)  # a table's columns have units of their own
        rows = (rows - self._mean) / self._units
        draws = generator(0, "simple functions")
        sketch = rows @ torch.randn(rows.shape[1], _COMPONENTS, generator=draws)
        span = torch.linalg.qr(rows @ torch.linalg.qr(rows.T @ sketch)[0])[0]
        _, sizes, axes = torch.linalg.svd(span.T @ rows, full_matrices=False)
        sizes = sizes / len(rows) ** 0.5 + 1e-12
        # Students learn faint components late, so those count less.
        least = sizes[:_FULL_COMPONENTS][-1].clamp_min(1e-2 * float(sizes[0]))
        self._components = axes.T / sizes.maximum(least)
        leading = axes[:_MIXED_COMPONENTS].T / sizes[:_MIXED_COMPONENTS].norm()
        self._mixtures = 2 * leading @ torch.randn(leading.shape[1], _MIXTURES, generator=draws)

    def of(self, inputs: Inputs) -> Tensor:
        parts = []
        for part in slices(count_of(inputs), _ROWS_FITTED):
            rows = (_as_rows(rows_of(inputs, part)) - self._mean) / self._units
            parts.append(torch.cat([rows @ self._components, (rows @ self._mixtures).relu()], 1))
        return torch.cat(parts)


def _as_rows(inputs: Inputs) -> Tensor:
    """Images are made small, and a text becomes the set of its tokens."""
    parts = []
    for tensor in tensors_in(inputs):
        if tensor.ndim == 2 and not tensor.is_floating_point():
            bins = tensor.long() % _TOKEN_BINS
            parts.append(torch.zeros(len(tensor), _TOKEN_BINS).scatter_(1, bins, 1.0))
            continue
        values = tensor.float()
        if values.ndim == 4 and max(values.shape[2:]) > _SIDE:
            height, width = (min(side, _SIDE) for side in values.shape[2:])
            values = F.adaptive_avg_pool2d(values, (height, width))
        rows = values.reshape(len(values), -1)
        parts.append(F.adaptive_avg_pool1d(rows, _WIDEST) if rows.shape[1] > _WIDEST else rows)
    return torch.cat(parts, 1)


def direction_of(
    answers: Tensor, unmarked: Pass, simple: Tensor, offset: InheritedOffset, temperature: float
) -> Tensor:
    """A value for each of the offset's directions. `answers` holds logits, or one label a row."""
    classes = list(offset.classes)
    ours = (unmarked.logits / temperature).softmax(1)
    columns = [simple, torch.full((len(simple), 1), _OWN_SIZE)]
    if answers.ndim == 1:
        theirs, doubt = F.one_hot(answers, ours.shape[1]).float(), doubt_of(ours)
    else:
        logits = _rescaled(answers - answers.mean(1, True), ours)
        theirs = logits.softmax(1)
        doubt = (doubt_of(ours) + doubt_of(theirs)) / 2
        columns += [logits[:, classes], _OWN_SIZE * theirs[:, classes]]
    functions, doubt = torch.cat(columns, 1), doubt[:, classes]
    doubt = doubt / doubt.mean().clamp_min(1e-30) + _FLOOR
    # Most students are less sure than their teacher, whoever that was.
    softer = (unmarked.logits * (_SOFTER / temperature)).softmax(1)
    differences = torch.stack([theirs - ours, softer - ours], 2)
    ridge = _RIDGE * len(functions) * torch.eye(functions.shape[1])
    found = []
    for number, weights, directions in zip(classes, doubt.T, offset.whole_directions()):
        weighted = functions * weights[:, None]
        gram = (weighted.T @ functions + ridge).double()
        fit = torch.linalg.solve(gram, (functions.T @ differences[:, number]).double())
        found.append(
            directions.double() @ (unmarked.features.T @ (weighted @ fit.float())).double()
        )
    direction, common = torch.cat(found).T
    direction = direction - common * (common @ direction) / (common @ common).clamp_min(1e-300)
    return (direction / direction.norm().clamp_min(1e-300)).float()


def _rescaled(logits: Tensor, target: Tensor) -> Tensor:
    """The multiple of the logits that best predicts the target, whatever their own temperature."""
    logits = logits / logits.std().clamp_min(1e-30)
    scale = 1.0
    for _ in range(_NEWTON_STEPS):
        chances = (scale * logits).softmax(1)
        mean = (chances * logits).sum(1, True)
        slope = float(((chances - target) * logits).sum())
        curvature = float((chances * (logits - mean).square()).sum()) + 1e-30
        scale = min(max(scale - slope / curvature, scale / 2), 2 * scale)
    return scale * logits
