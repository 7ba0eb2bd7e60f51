"""What a copy's offsets cost, as measured on the keeper's examples."""

from dataclasses import dataclass

DEFAULT_LOSS = 0.4
_MOST_OF_IT = 0.75


@dataclass(frozen=True)
class Cost:
    """What one recipient's copy of a classifier loses against the unmarked model."""

    loss: float
    """The points of accuracy that it is expected to lose, by the unmarked model's probabilities."""
    changed: float
    """The percentage of the examples to which it gives another label."""
    inherited: float
    """How much of the planned offset for students it has: 1 unless that cost too much, or 0."""

    def __str__(self) -> str:
        text = f"loses about {self.loss:.2f} points, and changes {self.changed:.1f}% of the labels"
        if self.inherited >= _MOST_OF_IT:
            return text
        return f"{text}; it has {self.inherited:.0%} of the offset that students inherit"
