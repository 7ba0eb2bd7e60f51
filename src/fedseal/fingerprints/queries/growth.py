"""Whether a score is still rising as answers come in, and what more of them would bring."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable

from fedseal.fingerprints.correlation import chance_of
from fedseal.fingerprints.decision import Score

_FASTEST, _SLOWEST = 0.5, 0.1
"""A true score grows at best as the square root of the answers. Chance does not grow."""
_DOUBLINGS_COMPARED = 2
"""Over a single doubling, chance moves a faint score about as much as the evidence does."""


class Growth:
    """Each recipient's score at each test point."""

    def __init__(self, pairs: int) -> None:
        """`pairs` counts the recipients of all the models that are tested."""
        self._pairs = pairs
        self._points: list[tuple[int, dict[str, float]]] = []

    def add(self, count: int, scores: Iterable[Score]) -> None:
        highest: dict[str, float] = defaultdict(float)
        for score in scores:
            highest[score.recipient] = max(highest[score.recipient], score.unexplained)
        self._points.append((count, highest))

    def latest(self, recipient: str) -> float:
        return self._points[-1][1][recipient]

    def standing_out(self, chance: float, apart_from: Collection[str] = ()) -> list[str]:
        """Those whose scores luck gives anybody only with this chance, the highest first."""
        scores = {name: z for name, z in self._points[-1][1].items() if name not in apart_from}
        names = [name for name, z in scores.items() if 2 * chance_of(z) * self._pairs < chance]
        return sorted(names, key=self.latest, reverse=True)

    def is_rising(self, recipient: str) -> bool:
        return self._exponent(recipient) > _SLOWEST

    def count_for(self, recipient: str, score: float) -> float:
        """After how many answers a rising score would reach this one."""
        ratio = score / self.latest(recipient)
        return self._points[-1][0] * ratio ** (1 / self._exponent(recipient))

    def earlier(self, recipient: str) -> tuple[int, float]:
        """The count and the score with which the latest are compared."""
        count, scores = self._points[-1 - _DOUBLINGS_COMPARED :][0]
        return count, scores[recipient]

    def _exponent(self, recipient: str) -> float:
        """The power of the number of answers with which the score has lately grown."""
        (earlier_count, earlier), count = self.earlier(recipient), self._points[-1][0]
        if earlier_count == count or earlier <= 0:
            return _FASTEST
        rise = math.log(self.latest(recipient) / earlier) / math.log(count / earlier_count)
        return min(rise, _FASTEST)
