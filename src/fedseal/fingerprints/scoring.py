"""The test: how far a suspect lies along each recipient's offset.

A direction `v` is made from the suspect and the unmarked models alone. Then `<v, noise> / |v|` is
standard normal for any recipient whose copy played no part, however `v` was made.
"""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from fedseal.errors import CannotCheck
from fedseal.evidence.statistics import corrected
from fedseal.evidence.suspects import Suspect
from fedseal.fingerprints.marking import Marking, model_hash, tensor_hashes
from fedseal.fingerprints.offsets import CHUNK, NoiseStream
from fedseal.fingerprints.readings import Readings, readings_of
from fedseal.fingerprints.residuals import Residual, Sample, Unmarked
from fedseal.fingerprints.result import Score, chance_of

Secrets = Mapping[str, Mapping[str, bytes]]
"""For the id of each marking, the secret of each recipient of it."""
SCREENING_BUDGET = 2e9
"""The values of noise that are expanded before only the promising recipients are followed up."""
_PROMISING = 2.5
_SHORTEST_RUN = 1 / 8
_LEAST_VARIANCE = 0.05
_ROUNDING = 1e-6
_SHORTEST_LINE = 16


@dataclass(frozen=True)
class CopyScore:
    """The test of one recipient's copy of one model."""

    z: float
    share: float
    forms: int
    """The readings of the suspect that were tried."""
    p_value: float
    """Corrected for the readings, and not for other recipients or rounds."""
    answers_supplied_by_user: bool = False
    """Whether the answers or prompts behind it were supplied, and so could have been picked."""


def score_copy(
    suspect: Suspect, weights: Mapping[str, Tensor], marking: Marking, secret: bytes
) -> CopyScore:
    """The test that an arbiter can repeat. Nothing in it could be chosen to suit the offset."""
    if model_hash(tensor_hashes(weights)) != marking.sha256:
        raise CannotCheck("The unmarked model does not match the hash that seeded its offsets.")
    readings = readings_of(suspect, [Unmarked(weights, marking)])
    scores = scores_of(readings, {marking.id: {"": secret}})
    best = max(scores, key=lambda score: score.z, default=Score("", marking.id, 0.0, 0.0))
    forms = len(readings.each)
    return CopyScore(best.z, best.share or 0.0, forms, corrected(chance_of(best.z), forms))


def screened_share(models: Sequence[Unmarked], secrets: Secrets) -> float:
    """The share of the weights on which every recipient can be tested within the budget."""
    values = sum(
        len(secrets[model.marking.id]) * model.weights[name].numel()
        for model in models
        for name in model.marking.scales
    )
    return min(1.0, SCREENING_BUDGET / max(values, 1))


def scores_of(
    readings: Readings, secrets: Secrets, screened: float = 1.0, seed: bytes = b""
) -> list[Score]:
    """A secret `seed` picks the weights that are screened, so that no thief can clean just them."""
    scores: list[Score] = []
    for form, residuals in enumerate(readings.each):
        found = _scored(residuals, secrets, form, screened, random.Random(seed))
        if screened < 1:
            promising: dict[str, dict[str, bytes]] = defaultdict(dict)
            for (model, name), score in found.items():
                if score.z > _PROMISING:
                    promising[model][name] = secrets[model][name]
            if promising:
                found |= _scored(residuals, promising, form, 1.0, random.Random(seed))
        scores += found.values()
    return scores


@dataclass
class _Sums:
    """The running sums of one model, with a column for each of its two residuals."""

    products: np.ndarray
    squares: np.ndarray = field(default_factory=lambda: np.zeros(2))
    gain: float = 0.0
    """What the whole of an offset would add to its product."""


def _scored(
    residuals: Callable[[Sample], Iterator[Residual]],
    secrets: Secrets,
    form: int,
    share: float,
    draw: random.Random,
) -> dict[tuple[str, str], Score]:
    blocks = min(1.0, share / _SHORTEST_RUN)
    sums: dict[str, _Sums] = {}
    noise = np.empty(CHUNK, np.float32)
    for residual in residuals(lambda: draw.random() < blocks):
        model = residual.marking.id
        if not secrets.get(model):
            continue
        weights = precision_of(residual)
        size = residual.values[0].numel()
        length = math.ceil(size * share / blocks)
        first = draw.randrange(size - length + 1)
        weights, values = (
            t.flatten(1)[:, first : first + length] for t in (weights, residual.values)
        )
        direction = weights * values
        total = sums.setdefault(model, _Sums(np.zeros((len(secrets[model]), 2))))
        total.squares += direction.square().sum(1).numpy()
        total.gain += float(weights[-1].sum())
        parts = [part.numpy() for part in direction.split(CHUNK, 1)]
        for products, secret in zip(total.products, secrets[model].values()):
            stream = NoiseStream(secret, model, residual.tensor, residual.start + first)
            for part in parts:
                stream.fill(own := noise[: part.shape[1]])
                products += part @ own
    scores = {}
    for model, total in sums.items():
        if not np.isfinite(total.squares).all():
            raise CannotCheck("The suspect's weights are too large to compare: it is damaged.")
        # The lower of the two is kept: each residual can be biased where the other is not.
        z = (total.products / np.sqrt(total.squares).clip(min=1e-30)).min(1)
        shares = total.products[:, -1] / max(total.gain, 1e-30)
        for name, own_z, own_share in zip(secrets[model], z.tolist(), shares.tolist()):
            scores[model, name] = Score(name, model, own_z, own_share, form)
    return scores


def precision_of(residual: Residual) -> Tensor:
    """One over each value's variance, so that rows and columns that tuning moved count less."""
    squares, kept = residual.values.square(), residual.kept

    def mean(*axes: int) -> Tensor:
        if kept is None:
            return squares.mean(axes, keepdim=True)
        return squares.sum(axes, keepdim=True) / kept.sum(axes, keepdim=True).clamp(min=1)

    overall = mean(-2, -1)
    # A line too short to give its own variance takes the block's.
    rows, columns = (
        mean(axis) if squares.shape[axis] >= _SHORTEST_LINE else overall for axis in (-1, -2)
    )
    variance = (rows / overall.clamp(min=_ROUNDING) * columns).maximum(rows.minimum(columns))
    # What is left of an unmarked model is the fit's own error, which is no evidence.
    weights = (overall > _ROUNDING) / variance.add_(_LEAST_VARIANCE)
    return weights.expand_as(squares) if kept is None else weights * kept
