"""How a model's logits would have to change to explain what a suspect wrote."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fedseal.fingerprints.queries.sampling_fit import RepetitionPenalty, SamplingFit, penalised
from fedseal.fingerprints.queries.tokens import Passage, spellings, unreadable_tokens

_LISTED = 40
"""Among so many of our best tokens, those of the suspect are looked for."""
_GUMBEL_VARIANCE = math.pi**2 / 6
"""Sampling at the temperature T adds noise of this variance, times T squared, to each logit."""
_PRIOR_VARIANCE = 2.0
"""Of the suspect's weights around the unmarked ones, in squared offsets, for sampled text."""
_POOLED_ERRORS = 6
"""A token's own errors say how sensitive it is, together with so many errors of a usual size."""


@dataclass(frozen=True)
class _Listed:
    """The written tokens that came with log-probabilities."""

    rows: Tensor
    places: Tensor
    """For each row, our best tokens."""
    known: Tensor
    """Which of those the suspect listed."""

    def centred(self, values: Tensor) -> Tensor:
        """Differences are compared where there are several, since a server may renormalise."""
        values, counts = values.where(self.known, 0), self.known.sum(1, True)
        return (values - (counts > 1) * values.sum(1, True) / counts) * self.known

    def values_in(self, logits: Tensor) -> Tensor:
        logits = logits[self.rows]
        return self.centred(logits.gather(1, self.places) - logits.logsumexp(1, True))

    def fill(self, slopes: Tensor, logits: Tensor, weighted_errors: Tensor) -> None:
        """Writes slopes along log-probabilities as slopes along logits."""
        rest = logits[self.rows].softmax(1).mul_(-weighted_errors.sum(1, True))
        slopes[self.rows] = rest.scatter_add_(1, self.places, weighted_errors)


@dataclass(frozen=True)
class Weighing:
    """How much each token of a batch counted. Another writer's tokens can be weighed alike."""

    listed: _Listed
    precisions: Tensor
    """Of the errors in each of the listed rows."""
    unlisted: Tensor
    temperature: float

    def expected_slopes(self, ours: Tensor, theirs: Tensor) -> Tensor:
        """The slopes to expect if a model with the logits `theirs` had been the suspect."""
        slopes, rows, listed = torch.zeros_like(ours), self.unlisted, self.listed
        own, other = ((logits[rows] / self.temperature).softmax(1) for logits in (ours, theirs))
        slopes[rows] = (other - own) / self.temperature
        errors = listed.values_in(theirs) - listed.values_in(ours)
        listed.fill(slopes, ours, errors * self.precisions)
        return slopes


@dataclass(frozen=True)
class Comparison:
    """What one batch of text says about the logits."""

    slopes: Tensor
    """Of its log-likelihood, along each logit of each written token."""
    distance: float
    """How much further than the model's the suspect's logits lie along the slopes."""
    longest_step: float
    """Sampled text differs from the model mostly by chance, so it is followed only so far."""
    weighing: Weighing


class TextReader:
    """Compares batches of one suspect's text with logits, and learns how the text was sampled."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._sampling: dict[float | None, SamplingFit] = defaultdict(SamplingFit)
        self._penalty_in_logprobs = RepetitionPenalty()

    def compare(self, batch: Sequence[Passage], logits: Tensor) -> Comparison:
        """`logits` has a row for each written token. The passages state one temperature."""
        written = torch.tensor([token for p in batch for token in p.ids[-p.written :]])
        is_repeat, slopes = _repeats(batch, logits.shape[1]), torch.zeros_like(logits)
        listed, given = self._listed(batch, logits)
        errors = self._errors(listed, given, logits, is_repeat)
        precisions = _precisions(errors, listed.known)
        listed.fill(slopes, logits, errors * precisions)
        distance = float((errors.square() * precisions).sum())

        # Runs of white space are split in many ways, and special tokens never show in text. So
        # only the choice among the other tokens counts.
        unseen = unreadable_tokens(self._tokenizer, logits.shape[1])
        unlisted = (~unseen[written]).index_fill_(0, listed.rows, False)
        stated, longest_step = batch[0].temperature, math.inf
        sampling = self._sampling[stated]
        if unlisted.any():
            choices = logits[unlisted].masked_fill_(unseen, -1e4)
            own = sampling.slopes(choices, written[unlisted], is_repeat[unlisted])
            slopes[unlisted] = own
            distance += _GUMBEL_VARIANCE * sampling.temperature**2 * float(own.square().sum())
            if stated != 0 and not len(listed.rows):
                # Colder text is more likely to be greedy, with no noise but the suspect's own.
                longest_step = _PRIOR_VARIANCE / sampling.temperature**2
        weighing = Weighing(listed, precisions, unlisted, sampling.temperature)
        return Comparison(slopes, distance, longest_step, weighing)

    def _listed(self, batch: Sequence[Passage], logits: Tensor) -> tuple[_Listed, Tensor]:
        """The rows that have log-probabilities, and the suspect's values there, or NaN."""
        known = [p.alternatives + [{}] * (p.written - len(p.alternatives)) for p in batch]
        by_row = {row: a for row, a in enumerate(a for each in known for a in each) if a}
        rows = torch.tensor(list(by_row), dtype=torch.long)
        places = logits[rows].topk(min(_LISTED, logits.shape[1])).indices
        values = []
        for alternatives, tokens in zip(by_row.values(), places.tolist()):
            unused = dict(alternatives)
            for token in tokens:
                names = [name for name in spellings(self._tokenizer, token) if name in unused]
                values.append(unused.pop(names[0]) if names else math.nan)
        given = torch.tensor(values).view(places.shape)
        # A server that reports values after greedy sampling gives only zeros.
        telling = (given < -1e-4).any(1)
        given = given[telling]
        return _Listed(rows[telling], places[telling], given.isfinite()), given

    def _errors(self, listed: _Listed, given: Tensor, logits: Tensor, is_repeat: Tensor) -> Tensor:
        """By how much the suspect's log-probabilities are above ours."""
        theirs, penalty = listed.centred(given), self._penalty_in_logprobs
        if not len(theirs):
            return theirs

        def errors_of(ours: Tensor) -> Tensor:
            scale = (ours * theirs).sum() / ours.square().sum().clamp_min(1e-30)
            return (theirs - scale * ours) / scale.clamp_min(1)  # a temperature may be in them

        def misfit(best: Tensor) -> float:
            errors = errors_of(listed.centred(best.log_softmax(1)))
            return len(errors) * math.log(float(errors.square().sum()) + 1e-30)

        best, repeats = (t[listed.rows[:, None], listed.places] for t in (logits, is_repeat))
        penalty.learn(best, repeats, misfit)
        return errors_of(listed.values_in(penalised(logits, is_repeat, penalty.size)))


def _precisions(errors: Tensor, known: Tensor) -> Tensor:
    """Some tokens are far more sensitive than others, and would otherwise drown them."""
    squares, counts = errors.square().sum(1, True), known.sum(1, True)
    usual = (squares / counts).median() + 1e-12
    return (counts + _POOLED_ERRORS) / (squares + _POOLED_ERRORS * usual)


def _repeats(batch: Sequence[Passage], vocabulary: int) -> Tensor:
    """For each written token, which tokens have come before it."""
    is_repeat = torch.zeros(sum(p.written for p in batch), vocabulary, dtype=torch.bool)
    befores = (p.ids[:end] for p in batch for end in range(len(p.ids) - p.written, len(p.ids)))
    for row, before in zip(is_repeat, befores):
        row[before] = True
    return is_repeat
