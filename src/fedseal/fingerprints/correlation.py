"""The one measurement behind every test: how far a direction lies along each recipient's noise.

A direction `v` is made without any secret. Then `<v, noise> / |v|` is standard normal for a
recipient whose copy played no part, however `v` was made.
"""

import math
from collections.abc import Iterable, Mapping

import numpy as np
from torch import Tensor

from fedseal.errors import CannotCheck
from fedseal.fingerprints.marking import Marking
from fedseal.fingerprints.offsets import CHUNK, NoiseStream


class Correlation:
    """Sums products with the recipients' noise on one model, piece by piece.

    Several directions can be measured at once, since expanding the noise is what costs most.
    """

    def __init__(self, marking: Marking, secrets: Mapping[str, bytes], directions: int = 1) -> None:
        self._marking, self._secrets = marking, secrets
        self.products = np.zeros((len(secrets), directions))
        """A row for each recipient, and a column for each direction."""
        self._squares = np.zeros(directions)

    def add(self, tensor: str, start: int, pieces: Tensor) -> None:
        """Adds a tensor's values from `start` onwards: a row for each direction, or one for all."""
        self._squares += pieces.square().sum(1).numpy()
        parts = [part.numpy() for part in pieces.split(CHUNK, 1)]
        noise = np.empty(min(CHUNK, pieces.shape[1]), np.float32)
        for products, secret in zip(self.products, self._secrets.values()):
            stream = NoiseStream(secret, self._marking.id, tensor, start)
            for part in parts:
                stream.fill(own := noise[: part.shape[1]])
                products += part @ own

    @property
    def lengths(self) -> np.ndarray:
        if not np.isfinite(self._squares).all():
            raise CannotCheck("The suspect's values are NaN, or too large to compare.")
        return np.sqrt(self._squares).clip(min=1e-30)

    def z_scores(self) -> dict[str, float]:
        """Those of the first direction."""
        return dict(zip(self._secrets, (self.products[:, 0] / self.lengths[0]).tolist()))


def combined(z_scores: Iterable[float]) -> float:
    """One standard normal score from several independent ones."""
    values = list(z_scores)
    return sum(values) / math.sqrt(len(values)) if values else 0.0


def chance_of(z: float) -> float:
    """That of a standard normal value above `z`. It never underflows to a claim of zero."""
    return max(math.erfc(z / math.sqrt(2)) / 2, 1e-300)
