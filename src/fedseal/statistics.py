"""Exact p-values. Without the key, each bit or challenge label is matched by chance alone."""

from dataclasses import dataclass

THRESHOLD = 1e-6
CONCLUSIVE = 1e-24
"""A claimant who tries keys until one fits needs about 1/p tries, and this many is past reach."""
CONCLUSIVE_BITS = 80
"""The shortest mark that reaches `CONCLUSIVE`, when all of its bits match."""
_NOTABLE = 1e-3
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
        from scipy.special import bdtrc  # not loaded by a client, which only holds a key

        return max(float(bdtrc(self.matches - 1, self.trials, self.chance)), _SMALLEST)


def corrected(p_value: float, tries: int) -> float:
    """Bonferroni's bound for the best of several keys or readings."""
    return min(1.0, p_value * tries)


def explained_by_base(p_value: float, base_p_value: float) -> bool:
    """Whether the public model shows a key too.

    A key that was fitted to it until just short of a verdict counts, unless the suspect adds a
    whole verdict's worth of evidence.
    """
    adds_little = p_value > THRESHOLD * base_p_value
    return base_p_value <= THRESHOLD or (base_p_value <= _NOTABLE and adds_little)


def doubt(p_value: float, unfitted_p_value: float | None = None) -> str | None:
    """Why a positive result is only an indication, as a clause; None if it is conclusive.

    `unfitted_p_value` is the p-value without any input that the claimant was free to shape.
    """
    if p_value > CONCLUSIVE:
        return f"a search among keys could reach a p-value above {CONCLUSIVE:g}"
    if unfitted_p_value is not None and unfitted_p_value > CONCLUSIVE:
        return "the suspect was fitted to a reference that the claimant was free to shape"
    return None
