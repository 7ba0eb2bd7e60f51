"""Scoring a suspect's weights: its residuals are the directions that are set against the noise."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from fedseal.fingerprints.correlation import Correlation
from fedseal.fingerprints.decision import Score, worth_checking
from fedseal.fingerprints.history import History, RecordedModel
from fedseal.fingerprints.images import explained_by_image
from fedseal.fingerprints.leading import LeadingPart
from fedseal.fingerprints.offsets import noise
from fedseal.fingerprints.precision import precision_of
from fedseal.fingerprints.residuals import Residual, Sample
from fedseal.fingerprints.sampling import Sampling
from fedseal.progress import advance, stage

Reading = Callable[[Sample], Iterator[Residual]]
Secrets = Mapping[str, Mapping[str, bytes]]
"""For the id of each marking, the secret of each recipient of it."""
Scores = dict[tuple[str, str], Score]
"""By the id of the marking, and the recipient."""
SCREENING_BUDGET = 2e9
"""The values of noise that are expanded before only the promising recipients are followed up."""
_PROMISING = 2.5
_IN_DOUBT = (3.5, 15.0)
"""The scores on a sample of a large model that more of its weights could settle."""
_SHORTEST_RUN = 1 / 32
_UNTOUCHED = 0.95
_VALUES_OF_ERROR = 1 << 13


def screened_share(
    models: Sequence[RecordedModel], sampling: Sampling | None, is_leading: bool = False
) -> float:
    """The share of the weights read on which every recipient can be tested within the budget."""
    values = sum(len(m.secrets) * values_read(m, sampling, is_leading) for m in models)
    return min(1.0, SCREENING_BUDGET / max(values, 1))


def marked_values(model: RecordedModel) -> int:
    return model.lazy.only(model.marking.scales).size


def values_read(model: RecordedModel, sampling: Sampling | None, is_leading: bool = False) -> int:
    if sampling is None or not sampling.applies_to(model.lazy.size):
        return marked_values(model)
    extent = sampling.extent
    return min(marked_values(model), extent.leading if is_leading else extent.values)


def may_read_further(history: History) -> bool:
    """Whether a recipient can be scored on two samples, which are two chances to be named."""
    sampling = history.sampling
    if sampling is None or not sampling.extent.further:
        return False
    return any(values_read(model, sampling) < marked_values(model) for model in history.issued)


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
    screened = screened_share(tested, history.sampling, leading is not None)
    draw = random.Random(history.screening_seed)
    sizes = {m.marking.id: values_read(m, history.sampling, leading is not None) for m in tested}
    with stage("Screening (million products)", _products(secrets, sizes, screened)):
        scores = _scored(reading, Sample((), leading=leading), secrets, screened, draw)
    standing_out = worth_checking(history, list(scores.values()))
    again: dict[str, dict[str, bytes]] = defaultdict(dict)
    for (model, name), score in scores.items():
        has_image = name in standing_out and model != history.models[-1].marking.id
        if has_image or (screened < 1 and abs(score.z) > _PROMISING):
            again[model][name] = secrets[model][name]
    if again:
        with stage("Testing (million products)", _products(again, sizes)):
            scores |= _scored(reading, Sample((), leading=leading), again, None, draw)
    if history.sampling and not leading and may_read_further(history):
        scores |= _scored_further(reading, history.sampling, secrets, scores, draw)
    return list(scores.values())


def _products(secrets: Secrets, sizes: Mapping[str, int], share: float = 1.0) -> int:
    return int(share * sum(len(own) * sizes[model] for model, own in secrets.items()))


def _scored_further(
    reading: Reading, sampling: Sampling, secrets: Secrets, scores: Scores, draw: random.Random
) -> Scores:
    """Unless somebody is beyond doubt, those in doubt are scored on many more of the weights."""
    low, high = _IN_DOUBT
    in_doubt = [key for key, score in scores.items() if abs(score.z) > low]
    if not in_doubt or any(score.unexplained > high for score in scores.values()):
        return {}
    own: dict[str, dict[str, bytes]] = defaultdict(dict)
    for model, name in in_doubt:
        own[model][name] = secrets[model][name]
    # It is sized by the models, and never by how many are in doubt, which depends on the noise.
    values = max(sampling.extent.further // len(secrets), sampling.extent.values)
    with stage("Testing further (million products)", values * len(in_doubt)):
        return _scored(reading, Sample((), further=values), own, None, draw)


def _scored(
    reading: Reading, sample: Sample, secrets: Secrets, screened: float | None, draw: random.Random
) -> Scores:
    """On the share `screened` of the weights, or else on all of them and against the images."""
    share, with_images = screened or 1.0, screened is None
    blocks = min(1.0, share / _SHORTEST_RUN)
    sample = replace(sample, model_ids=secrets, reads_next_block=lambda: draw.random() < blocks)
    sums: dict[str, _Sums] = {}
    for residual in reading(sample):
        model, size = residual.marking.id, residual.values[0].numel()
        length = math.ceil(size * share / blocks)
        first = draw.randrange(size - length + 1)
        if model not in sums:
            sums[model] = _Sums(residual, secrets[model])
        sums[model].add(residual, slice(first, first + length), with_images)
        advance(length * len(secrets[model]))
    return {(s.model_id, s.recipient): s for total in sums.values() for s in total.scores()}


class _Sums:
    """The running sums of one model, with a column for each of its two residuals."""

    def __init__(self, first: Residual, secrets: Mapping[str, bytes]) -> None:
        self._model_id, self._secrets = first.marking.id, secrets
        self._correlation = Correlation(first.marking, secrets, 2)
        self._gains = np.zeros(2)
        """What the whole of an offset would add to a product."""
        self._energy = 0.0
        """The weighted sum of the first residual's squares."""
        self._images: dict[str, np.ndarray] = defaultdict(lambda: np.zeros((len(secrets), 2)))
        """The products that each later model would give in the suspect's place."""
        self._image_variances: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))

    def add(self, residual: Residual, part: slice, with_images: bool) -> None:
        factors = gains = precision_of(residual)
        self._energy += float((factors[0] * residual.values[0].square()).flatten()[part].sum())
        if residual.amplitudes is not None:
            factors = factors * residual.amplitudes
            gains = factors * residual.amplitudes
        factors, gains, values = (t.flatten(1)[:, part] for t in (factors, gains, residual.values))
        start = residual.start + part.start
        self._correlation.add(residual.tensor, start, factors * values)
        self._gains += residual.coverage * gains.sum(1).numpy()
        if not (with_images and (later := residual.later()).ids):
            return
        # An odd step visits every column, and a sample is enough for a standard error.
        step = factors.shape[1] // _VALUES_OF_ERROR | 1
        sampled = (later.coefficients @ later.stack[:, part][:, ::step]).square()
        variances = step * sampled @ factors[:, ::step].double().square().T
        for model_id, variance in zip(later.ids, variances.numpy()):
            self._image_variances[model_id] += variance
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
            explained = explained_by_image(np.abs(image), error, lengths, self._gains)
            of_images = np.maximum(of_images, explained)
        z, explained = products / lengths, of_images / lengths
        shares = products[:, 0] / max(self._gains[0], 1e-30)
        # Nothing made from later models is one recipient's offset and almost nothing else.
        explained[shares * products[:, 0] > _UNTOUCHED * self._energy] = 0
        for name, own_z, own_explained, share in zip(self._secrets, z, explained, shares.tolist()):
            # The weaker of the two is kept: each residual can be biased where the other is not.
            weaker = float(min(own_z, key=abs)) if own_z.prod() > 0 else 0.0
            unexplained = float((np.abs(own_z) - own_explained).min())
            yield Score(name, self._model_id, weaker, max(abs(weaker) - unexplained, 0.0), share)
