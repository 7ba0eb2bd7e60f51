"""Scoring a suspect's weights: its residuals are the directions that are set against the noise."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import torch

from fedseal.fingerprints.correlation import Correlation
from fedseal.fingerprints.decision import IMAGE_FACTOR, Score, worth_checking
from fedseal.fingerprints.history import History, RecordedModel
from fedseal.fingerprints.leading import LeadingPart
from fedseal.fingerprints.offsets import noise
from fedseal.fingerprints.precision import precision_of
from fedseal.fingerprints.residuals import Residual, Sample

Reading = Callable[[Sample], Iterator[Residual]]
Secrets = Mapping[str, Mapping[str, bytes]]
"""For the id of each marking, the secret of each recipient of it."""
SCREENING_BUDGET = 2e9
"""The values of noise that are expanded before only the promising recipients are followed up."""
_PROMISING = 2.5
_SHORTEST_RUN = 1 / 8
_CHANCE_ERRORS, _REAL_ERRORS = 4, 1
_MAGNIFICATION = 10
_MOST_MAGNIFIED = 0.4
"""The largest share that is put down to magnifying, so that a whole copy is still named."""


def screened_share(models: Sequence[RecordedModel]) -> float:
    """The share of the weights on which every recipient can be tested within the budget."""
    values = sum(len(model.secrets) * marked_values(model) for model in models)
    return min(1.0, SCREENING_BUDGET / max(values, 1))


def marked_values(model: RecordedModel) -> int:
    return sum(model.weights[name].numel() for name in model.marking.scales)


def scores_of(
    reading: Reading,
    history: History,
    tested: Sequence[RecordedModel],
    leading: LeadingPart | None = None,
) -> list[Score]:
    """Everybody is scored first. Those who stand out are scored again, against their images.

    A secret seed picks the weights that are screened, so that no thief can clean just them.
    """
    secrets = {model.marking.id: model.secrets for model in tested}
    screened, draw = screened_share(tested), random.Random(history.screening_seed)
    scores = _scored(reading, secrets, leading, screened, draw, with_images=False)
    standing_out = worth_checking(history, list(scores.values()))
    again: dict[str, dict[str, bytes]] = defaultdict(dict)
    for (model, name), score in scores.items():
        has_image = name in standing_out and model != history.models[-1].marking.id
        if has_image or (screened < 1 and abs(score.z) > _PROMISING):
            again[model][name] = secrets[model][name]
    if again:
        scores |= _scored(reading, again, leading, 1.0, draw, with_images=True)
    return list(scores.values())


def _scored(
    reading: Reading,
    secrets: Secrets,
    leading: LeadingPart | None,
    share: float,
    draw: random.Random,
    with_images: bool,
) -> dict[tuple[str, str], Score]:
    blocks = min(1.0, share / _SHORTEST_RUN)
    sums: dict[str, _Sums] = {}
    for residual in reading(Sample(secrets, lambda: draw.random() < blocks, leading)):
        model, size = residual.marking.id, residual.values[0].numel()
        length = math.ceil(size * share / blocks)
        first = draw.randrange(size - length + 1)
        if model not in sums:
            sums[model] = _Sums(residual, secrets[model])
        sums[model].add(residual, slice(first, first + length), with_images)
    return {(s.model_id, s.recipient): s for total in sums.values() for s in total.scores()}


class _Sums:
    """The running sums of one model, with a column for each of its two residuals."""

    def __init__(self, first: Residual, secrets: Mapping[str, bytes]) -> None:
        self._model_id, self._secrets = first.marking.id, secrets
        self._correlation = Correlation(first.marking, secrets, 2)
        self._gains = np.zeros(2)
        """What the whole of an offset would add to a product."""
        self._images: dict[str, np.ndarray] = defaultdict(lambda: np.zeros((len(secrets), 2)))
        """The products that each later model would give in the suspect's place."""
        self._image_variances: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))

    def add(self, residual: Residual, part: slice, with_images: bool) -> None:
        factors = gains = precision_of(residual)
        if residual.amplitudes is not None:
            factors = factors * residual.amplitudes
            gains = factors * residual.amplitudes
        factors, gains, values = (t.flatten(1)[:, part] for t in (factors, gains, residual.values))
        start = residual.start + part.start
        self._correlation.add(residual.tensor, start, (factors * values).expand(2, -1))
        self._gains += residual.coverage * gains.sum(1).numpy()
        if not (with_images and (later := residual.later()).ids):
            return
        squares = factors.square().sum(1).numpy()
        for model_id, mean_square in zip(later.ids, later.mean_squares.tolist()):
            self._image_variances[model_id] += mean_square * squares
        for row, secret in enumerate(self._secrets.values()):
            own = noise(secret, self._model_id, residual.tensor, factors.shape[1], start)
            products = later.stack[:, part] @ (factors * own).to(torch.float64).T
            for model_id, image in zip(later.ids, (later.coefficients @ products).numpy()):
                self._images[model_id][row] += image

    def scores(self) -> Iterator[Score]:
        products, lengths = self._correlation.products, self._correlation.lengths
        of_images = np.zeros_like(products)
        for model_id, image in self._images.items():
            error = np.sqrt(self._image_variances[model_id])
            explained = _explained_by(np.abs(image), error, lengths, self._gains)
            of_images = np.maximum(of_images, explained)
        z, explained = products / lengths, of_images / lengths
        shares = products[:, 0] / max(self._gains[0], 1e-30)
        for name, own_z, own_explained, share in zip(self._secrets, z, explained, shares.tolist()):
            # The weaker of the two is kept: each residual can be biased where the other is not.
            weaker = float(min(own_z, key=abs)) if own_z.prod() > 0 else 0.0
            unexplained = float((np.abs(own_z) - own_explained).min())
            yield Score(name, self._model_id, weaker, max(abs(weaker) - unexplained, 0.0), share)


def _explained_by(
    image: np.ndarray, error: np.ndarray, lengths: np.ndarray, gains: np.ndarray
) -> np.ndarray:
    """How much of a product a later model's image could explain. `error` is its standard error.

    A model far from the round has a large image by chance. A suspect that is much nearer can hold
    only a part of that model's move, and so of that chance. A faint image that is real counts many
    times over, because a thief can extrapolate to magnify it, and then train the move away.
    """
    by_chance = np.minimum(image, _CHANCE_ERRORS * error)
    reach = np.minimum(1.0, lengths / error.clip(min=1e-30))
    in_reach = image - by_chance + reach * by_chance
    magnified = _MAGNIFICATION * (image - _REAL_ERRORS * error).clip(max=in_reach)
    return np.maximum(IMAGE_FACTOR * in_reach, magnified.clip(max=_MOST_MAGNIFIED * gains))
