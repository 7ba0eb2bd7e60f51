"""Reading a recipient's bits from a suspect. No choice here depends on those bits."""

from collections.abc import Iterable

import numpy as np
from scipy.special import expit, logsumexp, softmax
from torch import Tensor

from fedseal.fingerprints.by_weights import weight_directions
from fedseal.fingerprints.history import History
from fedseal.models.weights import Weights
from fedseal.parcels.blocks import Noises, by_block
from fedseal.parcels.disclosing import FEWEST_READINGS
from fedseal.parcels.protocol import BLOCKS, Readings
from fedseal.suspects.suspect import Suspect

_ROUNDS_OF_FITTING = 100
_AMPLE = 50.0 * BLOCKS
"""The strength at which no bit is in doubt, so that no further way of reading is tried."""

Odds = list[float]
"""For each block, the logarithm of the odds that its bit is 1."""


class BlockScores:
    """For each block, how far a direction lies along the usual noise and along the second."""

    def __init__(self, noises: Noises) -> None:
        self._noises = noises
        self._products = np.zeros((2, BLOCKS))
        self._squares = np.zeros(BLOCKS)

    def add(self, tensor: str, start: int, direction: Tensor) -> None:
        """Adds a flattened tensor's direction from `start` onwards."""
        self._squares += by_block(direction.square(), start).sum(0).numpy()
        for products, noise in zip(self._products, self._noises.at(tensor, start, len(direction))):
            products += by_block(noise.mul_(direction), start).sum(0).numpy()

    @property
    def z(self) -> np.ndarray:
        """A row for each noise. Each score is standard normal if the copy played no part."""
        return np.nan_to_num(self._products / np.sqrt(self._squares).clip(min=1e-30))

    @property
    def strength(self) -> float:
        """How clearly the usual noise shows, with either sign in each block."""
        return float(np.square(self.z[0]).sum())

    def odds(self) -> Odds:
        """A thief cannot tell the two noises apart, so a block keeps as much of one as the other.

        That is all, some, none if it was reset, or a negative amount if too much was taken off. The
        usual noise shows the amount. How amounts are spread is fitted by expectation maximisation.
        """
        usual, second = self.z
        amounts = np.append(usual, 0.0)
        fits = -0.5 * np.square(usual[:, None] - amounts)
        prior = np.zeros(len(amounts))
        for _ in range(_ROUNDS_OF_FITTING):
            prior = np.log(softmax(fits + prior, axis=1).mean(0) + 1e-300)
        if_one, if_zero = (
            logsumexp(fits + prior - 0.5 * np.square(second[:, None] - sign * amounts), axis=1)
            for sign in (1, -1)
        )
        return (if_one - if_zero).tolist()


def odds_from_weights(suspect: Suspect, history: History, noises: Noises) -> Odds:
    """Against the history's one model, from the reading that shows most of the usual noise."""
    best = BlockScores(noises)
    for direction in weight_directions(suspect, history):
        best = max(best, _scored(direction, noises), key=lambda scores: scores.strength)
        if best.strength > _AMPLE:
            break
    return best.odds()


def odds_from_answers(direction: Weights, noises: Noises) -> Odds:
    """`direction` is how the answers say that the suspect differs from the unmarked model."""
    return _scored(((tensor, 0, values) for tensor, values in direction.items()), noises).odds()


def _scored(pieces: Iterable[tuple[str, int, Tensor]], noises: Noises) -> BlockScores:
    scores = BlockScores(noises)
    for tensor, start, values in pieces:
        scores.add(tensor, start, values)
    return scores


def sure_readings(odds: Odds) -> Readings:
    """The bits of as many of the surest blocks as promise the most evidence."""
    surest = sorted(range(BLOCKS), key=lambda block: -abs(odds[block]))
    lead = np.cumsum(2 * expit(np.abs(odds)[surest]) - 1)  # right less wrong, as expected
    evidence = lead / np.sqrt(np.arange(1, BLOCKS + 1))
    count = FEWEST_READINGS + int(evidence[FEWEST_READINGS - 1 :].argmax())
    return {block: int(odds[block] > 0) for block in sorted(surest[:count])}
