"""How a server picked its tokens, estimated from where they rank in the unmarked model."""

from collections.abc import Callable

import torch
from torch import Tensor

BEST = 64
_TEMPERATURES = torch.logspace(-2, 0.3, 47)
_STRAY = 0.02
"""The share of tokens that may ignore the temperature, such as those split in another way."""
_IMPLAUSIBLE = 1e-6
_PENALTIES = (1.0, 1.03, 1.05, 1.1, 1.15, 1.2, 1.3)
_DOUBT_OF_A_PENALTY = 5.0
"""By how many nats a penalty must explain the text better than none does."""


class RepetitionPenalty:
    """Finds the penalty that a server applies although it was asked for none, as Ollama does."""

    def __init__(self) -> None:
        self._misfits = [0.0] + [_DOUBT_OF_A_PENALTY] * (len(_PENALTIES) - 1)

    @property
    def size(self) -> float:
        return _PENALTIES[self._misfits.index(min(self._misfits))]

    def learn(self, logits: Tensor, is_repeat: Tensor, misfit: Callable[[Tensor], float]) -> None:
        """`misfit` says, in nats, how badly some logits explain what the server gave."""
        for place, size in enumerate(_PENALTIES):
            self._misfits[place] += misfit(penalised(logits, is_repeat, size))


def penalised(logits: Tensor, is_repeat: Tensor, size: float) -> Tensor:
    """The repetition penalty of llama.cpp, vLLM and transformers."""
    if size == 1:
        return logits
    return torch.minimum(logits / size, logits * size).where(is_repeat, logits)


class SamplingFit:
    """Estimates the temperature and the repetition penalty of text.

    Stated settings leave out top-p and top-k. Greedy text gets the temperature at which the
    suspect's difference from the model overturns close choices.
    """

    def __init__(self) -> None:
        self.penalty = RepetitionPenalty()
        self._likelihoods = torch.zeros(len(_TEMPERATURES))
        self._rare_seen = self._rare_expected = 0.0

    @property
    def temperature(self) -> float:
        return float(_TEMPERATURES[self._likelihoods.argmax()])

    def slopes(self, logits: Tensor, written: Tensor, is_repeat: Tensor) -> Tensor:
        """Learns from these tokens, then gives their log-likelihood's slope along each logit."""
        best, places = logits.topk(min(BEST, logits.shape[1]))
        is_written, repeats = places == written[:, None], is_repeat.gather(1, places)
        self.penalty.learn(best, repeats, lambda own: -float(_likelihoods(own, is_written).max()))
        self._likelihoods += _likelihoods(penalised(best, repeats, self.penalty.size), is_written)
        logits = penalised(logits, is_repeat, self.penalty.size)
        expected = (logits / self.temperature).softmax(1)
        likeliest = expected.gather(1, places)
        self._rare_seen += float((~is_written.any(1)).sum())
        self._rare_expected += float((1 - likeliest.sum(1)).sum())
        if self._rare_seen < self._rare_expected / 3:  # the server cuts the rare tokens off
            likeliest /= likeliest.sum(1, True).clamp_min(1e-30)
            expected = expected.zero_().scatter_(1, places, likeliest)
        own = expected.gather(1, written[:, None])
        stray = _STRAY * logits.softmax(1).gather(1, written[:, None])
        slopes = (-expected).scatter_add_(1, written[:, None], torch.ones_like(own))
        slopes *= own / (own + stray + _IMPLAUSIBLE) / self.temperature
        # A token that is too common throughout says more of the server than of the offset.
        slopes.addcmul_(expected, slopes.sum(0) / (expected.sum(0) + 1), value=-1)
        # Rows must add up to zero, or the logits' common level, which no text shows, swamps all.
        return slopes.addcmul_(expected, slopes.sum(1, True), value=-1)


def _likelihoods(logits: Tensor, is_written: Tensor) -> Tensor:
    """At each temperature, the log-likelihood of the written tokens that are among these."""
    rows = is_written.any(1)
    chances = (logits[rows] / _TEMPERATURES.view(-1, 1, 1)).softmax(2)[:, is_written[rows]]
    stray = _STRAY * logits.softmax(1)[is_written]
    return ((1 - _STRAY) * chances + stray + 1e-30).log().sum(1)
