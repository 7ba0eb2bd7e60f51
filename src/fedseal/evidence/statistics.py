"""Exact p-values. Without the key, each bit or challenge label is matched by chance alone."""

from dataclasses import dataclass

from scipy.special import bdtrc

THRESHOLD = 1e-6
_SMALLEST = 1e-300


@dataclass(frozen=True)
class Tally:
    """How many of a mark's bits, or of a challenge's labels, a model gave as keyed."""

    matches: int
    trials: int
    chance: float

    @property
    def rate(self) -> float:
        return self.matches / self.trials

    @property
    def p_value(self) -> float:
        """The chance of this many matches or more. It never underflows to a claim of zero."""
        return max(float(bdtrc(self.matches - 1, self.trials, self.chance)), _SMALLEST)


def corrected(p_value: float, tries: int) -> float:
    """Bonferroni's bound for the best of several keys or readings."""
    return min(1.0, p_value * tries)
