"""The published detector, which compares a match rate with those of other clients."""

import math
from collections import Counter, defaultdict
from statistics import NormalDist, fmean, pstdev
from typing import Any

_Z_HONEST, _Z_FLAGGED = NormalDist().inv_cdf(0.975), NormalDist().inv_cdf(0.5)
_ROUNDING = 1e-9


class StatisticalDetector:
    """Accepts a slice whose match rate is not far below the others'."""

    def __init__(self, beta: int) -> None:
        self._beta = beta
        self._records: list[tuple[int, float]] = []
        self._flagged_rates: list[float] = []
        self._flagged: set[int] = set()

    def judge(self, rates: dict[int, float]) -> dict[int, bool]:
        """Whether to accept each of a round's uploads, given their match rates."""
        self._records += rates.items()
        embeddings: Counter[int] = Counter()
        by_count = defaultdict(list)
        for client, rate in self._records:
            embeddings[client] += 1
            by_count[embeddings[client]].append(rate)
        if len(self._flagged) < self._beta:
            # The paper's strict inequality would reject everyone when all rates are equal.
            accepted = {
                client: rate >= _bound(by_count[embeddings[client]], -_Z_HONEST) - _ROUNDING
                for client, rate in rates.items()
            }
        else:
            bound = _bound(self._flagged_rates, _Z_FLAGGED) + _ROUNDING
            accepted = {client: rate > bound for client, rate in rates.items()}
        for client in sorted(rates):
            if not accepted[client]:
                self._flagged.add(client)
                self._flagged_rates.append(rates[client])
        return accepted

    def state(self) -> list[Any]:
        return [self._records, self._flagged_rates, sorted(self._flagged)]

    def load_state(self, state: list[Any]) -> None:
        self._records, self._flagged_rates = [(c, rate) for c, rate in state[0]], list(state[1])
        self._flagged = set(state[2])


def _bound(rates: list[float], z: float) -> float:
    return fmean(rates) + z * pstdev(rates) / math.sqrt(len(rates))
