"""What tracing needs from a suspect's answers, whatever their kind."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path

from torch import Tensor

from fedseal.fingerprints.marking import Marking
from fedseal.fingerprints.queries.surrogate import Surrogate

Direction = Mapping[str, Tensor]
"""A flat move for each offset. A large model's tensors are converted when they are read."""
OnDirection = Callable[[Marking, Direction], None]
_MOST_BEYOND_USUAL = 16


class Inquiry(ABC):
    """Gathers answers, and turns them into directions. It is never given a secret."""

    method: str
    unit = "queries"
    test_points: list[int]
    """After how many units the evidence is tested. It is fixed before the first test."""
    usual_count: int | None = None
    """Unless the user set a cap, the test points from here on are only for a rising score."""
    answers_supplied_by_user = False
    """Whether the user supplied the answers or the prompts, and so could have picked them."""
    saved_at: Path | None = None

    @abstractmethod
    def misfit(self, surrogate: Surrogate) -> float:
        """How badly an unmarked model explains the first answers."""

    @abstractmethod
    def gather(self, count: int, guide: Surrogate) -> None:
        """Go on until there are `count` units. The guide's refit chooses the queries."""

    @abstractmethod
    def direction(self, surrogate: Surrogate) -> Direction:
        """How the answers so far say that the suspect differs from this model."""

    @abstractmethod
    def direction_towards(self, other: Surrogate, surrogate: Surrogate) -> Direction:
        """The direction if `other` had given the answers."""

    @abstractmethod
    def finish(self) -> list[str]:
        """Closes the record of answers, and returns notes for the user."""

    def plan_tests(self, first: int, cap: int | None, usual: int) -> None:
        """Without a cap, asking may go on past the usual count."""
        self.test_points = doubling(first, cap or usual)
        if not cap:
            self.usual_count = usual
            self.test_points += doubling(2 * usual, _MOST_BEYOND_USUAL * usual)


def doubling(first: int, last: int) -> list[int]:
    """The test points. A later run with a higher cap has these among its own."""
    return [first << n for n in range(last.bit_length()) if 1.3 * (first << n) < last] + [last]
