"""The directions among a head's inputs along which an offset is learnt by students.

A student learns only what moves the probabilities of natural inputs, and a class's probability
moves only where that class is in doubt. So each class gets the leading principal directions of the
features of those inputs, scaled so that all have the same effect.
"""

import torch
from torch import Tensor

from fedseal.fingerprints.inherited import MOST_CLASSES, MOST_DIRECTIONS
from fedseal.fingerprints.students.classifier import Pass

_FLOOR = 0.05
"""The weight of an input that is not in doubt. It limits the offset's effect on such inputs."""
_RIDGE = 0.01
_FEWEST_DIRECTIONS = 60
"""No score passes the root of their number, and naming needs about 6."""


def doubt_of(probabilities: Tensor) -> Tensor:
    """How much each probability moves with its own logit."""
    return probabilities * (1 - probabilities)


def directions_of(examples: Pass) -> tuple[list[int], Tensor] | None:
    """The classes and their directions, unless there are too few for anybody to be named."""
    features, doubt = examples.features.double(), doubt_of(examples.logits.double().softmax(1))
    classes = sorted(doubt.sum(0).argsort(descending=True)[:MOST_CLASSES].tolist())
    varying = int((features != features[0]).any(0).sum())
    per_class = min(MOST_DIRECTIONS // len(classes), varying, len(features) // 2)
    # Raising every logit alike changes nothing, so one class does not count.
    if min(len(classes), doubt.shape[1] - 1) * per_class < _FEWEST_DIRECTIONS:
        return None
    weights = doubt[:, classes] / doubt[:, classes].mean().clamp_min(1e-300) + _FLOOR
    return classes, torch.stack([_whitening(features, own, per_class) for own in weights.T])


def _whitening(features: Tensor, weights: Tensor, count: int) -> Tensor:
    """The features are not centred, so that the bias is left as it is."""
    rows = features * (weights / len(weights)).sqrt()[:, None]
    mean = weights @ features / weights.sum()
    variance = (weights @ (features - mean).square()).mean() / len(weights)
    if rows.shape[1] <= len(rows):
        energies, vectors = torch.linalg.eigh(rows.T @ rows)
        energies, vectors = energies.flip(0), vectors.flip(1).T
    else:
        _, lengths, vectors = torch.linalg.svd(rows, full_matrices=False)
        energies = lengths.square()
    return vectors[:count] / (energies[:count, None] + _RIDGE * variance).sqrt()
