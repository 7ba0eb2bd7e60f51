"""The gradient of a text's likelihood at the unmarked model, which points towards its writer."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fedseal.fingerprints.queries.surrogate import Surrogate
from fedseal.fingerprints.queries.tokens import Passage, spellings, unreadable_tokens
from fedseal.models.weights import Weights
from fedseal.randomness import seeded

_TOKENS_AT_ONCE = 512
_BEST = 64
_WIDE = 64
_TEMPERATURES = torch.logspace(-2, 0.3, 47)
_STRAY = 0.02
"""The share of tokens that may ignore the temperature, such as those split in another way."""
_IMPLAUSIBLE = 1e-6
_LOGPROB_WEIGHT = 5.0


class SamplingFit:
    """Estimates how a server sampled, from where its tokens rank in the unmarked model.

    Stated settings leave out top-p and top-k. Greedy text gets the temperature at which the offset
    itself overturns close choices.
    """

    def __init__(self) -> None:
        self._likelihoods = torch.zeros(len(_TEMPERATURES))
        self._rare_seen = self._rare_expected = 0.0

    def slopes(self, logits: Tensor, written: Tensor) -> Tensor:
        """Learns from these tokens, then gives their likelihood's slope along each logit."""
        best, places = logits.topk(min(_BEST, logits.shape[1]))
        is_written = places == written[:, None]
        among_best = is_written.any(1)
        tempered = (best[among_best] / _TEMPERATURES.view(-1, 1, 1)).softmax(2)
        chances = tempered[:, is_written[among_best]]
        stray = _STRAY * best.softmax(1)[is_written]
        self._likelihoods += ((1 - _STRAY) * chances + stray + 1e-30).log().sum(1)
        expected = (logits / _TEMPERATURES[self._likelihoods.argmax()]).softmax(1)
        likeliest = expected.gather(1, places)
        self._rare_seen += float((~among_best).sum())
        self._rare_expected += float((1 - likeliest.sum(1)).sum())
        if self._rare_seen < self._rare_expected / 3:  # the server cuts the rare tokens off
            expected = expected.zero_().scatter_(1, places, likeliest / likeliest.sum(1, True))
        own = expected.gather(1, written[:, None])
        stray = _STRAY * logits.softmax(1).gather(1, written[:, None])
        slopes = (-expected).scatter_add_(1, written[:, None], torch.ones_like(own))
        slopes *= own / (own + stray + _IMPLAUSIBLE)
        # A token that is too common throughout says more of the server than of the offset.
        slopes.addcmul_(expected, slopes.sum(0) / (expected.sum(0) + 1), value=-1)
        # Rows must add up to zero, or the logits' common level, which no text shows, swamps all.
        return slopes.addcmul_(expected, slopes.sum(1, True), value=-1)


class LikelihoodGradient:
    """The sum of the gradients of all passages so far, in units of each tensor's offset."""

    def __init__(
        self, surrogate: Surrogate, tokenizer: Any, writer: Surrogate | None = None
    ) -> None:
        """With `writer`, it is the gradient to expect if that model had written the text."""
        self._surrogate, self._tokenizer, self._writer = surrogate, tokenizer, writer
        self._leaves = {n: surrogate.weights[n].detach().requires_grad_() for n in surrogate.marked}
        self._sampling: dict[float | None, SamplingFit] = defaultdict(SamplingFit)
        self.passages = 0

    def add(self, passages: Sequence[Passage]) -> None:
        for batch in _batches(passages):
            logits, written = written_logits(self._surrogate, batch, self._leaves)
            logits.backward(self._slopes(batch, logits.detach(), written))
        self.passages += len(passages)

    def direction(self) -> Weights:
        scales = self._surrogate.scales
        found = {
            name: _levelled(leaf.grad) * scales[name]
            for name, leaf in self._leaves.items()
            if leaf.grad is not None
        }
        return self._surrogate.by_offset(found)

    @torch.no_grad()
    def _slopes(self, batch: list[Passage], logits: Tensor, written: Tensor) -> Tensor:
        temperature = batch[0].temperature
        if self._writer:
            theirs = written_logits(self._writer, batch)[0]
            return theirs.softmax(1) - logits.softmax(1)
        # Runs of white space are split in many ways, and special tokens never show in text. So
        # only the choice among the other tokens counts.
        unseen = unreadable_tokens(self._tokenizer, logits.shape[1])
        counts, slopes = ~unseen[written], torch.zeros_like(logits)
        if counts.any():
            choices = logits[counts].masked_fill_(unseen, -1e4)
            slopes[counts] = self._sampling[temperature].slopes(choices, written[counts])
        slopes /= max(1 if temperature is None else temperature, 0.3)
        rows, places, given = self._logprobs(batch, logits)
        if len(rows):
            slopes[rows] = _LOGPROB_WEIGHT * _logprob_slopes(logits[rows], places, given)
        return slopes

    def _logprobs(self, batch: list[Passage], logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The rows that have some, our best tokens there, and the suspect's values or NaN."""
        known = [p.alternatives + [{}] * (p.written - len(p.alternatives)) for p in batch]
        by_row = {row: a for row, a in enumerate(a for each in known for a in each) if a}
        rows = torch.tensor(list(by_row), dtype=torch.long)
        places = logits[rows].topk(min(_BEST // 2, logits.shape[1])).indices
        given = torch.full(places.shape, torch.nan)
        for at, (alternatives, tokens) in enumerate(zip(by_row.values(), places.tolist())):
            unused = dict(alternatives)
            for rank, token in enumerate(tokens):
                names = (
                    [n for n in spellings(self._tokenizer, token) if n in unused] if unused else []
                )
                if names:
                    given[at, rank] = unused.pop(names[0])
        # A server that reports values after greedy sampling gives only zeros.
        telling = (given < -1e-4).any(1)
        return rows[telling], places[telling], given[telling]


def _levelled(gradient: Tensor) -> Tensor:
    """With its first singular value cut to the second. All tokens share that, so it says little."""
    if gradient.ndim != 2 or min(gradient.shape) < _WIDE or not gradient.isfinite().all():
        return gradient
    with seeded(0, "singular values"):
        left, values, right = torch.svd_lowrank(gradient, 5)
    return gradient.addr(left[:, 0], right[:, 0], alpha=float(values[1] - values[0]))


def _logprob_slopes(logits: Tensor, places: Tensor, given: Tensor) -> Tensor:
    """The slope of minus the squared error of log-probabilities, with large errors clipped."""
    known, ours = given.isfinite(), logits.log_softmax(1)
    several = known.sum(1, True) > 1

    def centred(rows: Tensor) -> Tensor:
        rows = rows.where(known, 0)
        return (rows - several * rows.sum(1, True) / known.sum(1, True)) * known

    x, y = centred(ours.gather(1, places)), centred(given)
    errors = y - x * (x * y).sum() / (x * x).sum().clamp_min(1e-30)  # a temperature may be in them
    errors = (errors / (1.5 * errors[known].abs().median() + 1e-30)).clamp(-2, 2)
    return (-errors.sum(1, True) * ours.exp()).scatter_add_(1, places, errors)


def written_logits(
    surrogate: Surrogate, batch: Sequence[Passage], weights: Weights | None = None
) -> tuple[Tensor, Tensor]:
    """The model's logits for each token that the suspect wrote, and those tokens."""
    longest = max(len(passage.ids) for passage in batch)
    # Padding comes last, where a causal model's earlier places cannot see it.
    ids = torch.tensor([p.ids + p.ids[-1:] * (longest - len(p.ids)) for p in batch])
    places = torch.arange(1, longest)
    ends = torch.tensor([len(p.ids) for p in batch])[:, None]
    is_written = (places < ends) & (
        places >= ends - torch.tensor([p.written for p in batch])[:, None]
    )
    inputs = {"input_ids": ids[:, :-1], "attention_mask": torch.ones_like(ids[:, 1:])}
    return surrogate.run(inputs, weights)[is_written], ids[:, 1:][is_written]


@torch.no_grad()
def surprisal(surrogate: Surrogate, passages: Sequence[Passage]) -> float:
    """How far the model is from the first passages, in nats a token."""
    batch = next(_batches(passages))
    return float(F.cross_entropy(*written_logits(surrogate, batch)))


def _batches(passages: Sequence[Passage]) -> Iterator[list[Passage]]:
    by_temperature: dict[float | None, list[Passage]] = defaultdict(list)
    for passage in passages:
        by_temperature[passage.temperature].append(passage)
    for alike in by_temperature.values():
        batch: list[Passage] = []
        for passage in sorted(alike, key=lambda passage: len(passage.ids)):
            if batch and len(passage.ids) * (len(batch) + 1) > _TOKENS_AT_ONCE:
                yield batch
                batch = []
            batch.append(passage)
        yield batch
