"""The part of a matrix that lies along what training changed most.

Outside the leading singular directions of `copy - base` there is little but the offset, so a thief
who has the public base can cancel the score there. Along those directions it cannot tell the
offset from what training added, and the offset stays.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedseal.formats.lazy_weights import LazyWeights, ReadRange
from fedseal.randomness import seeded

RANKS = (2, 8)
_OVERSAMPLING, _ITERATIONS = 8, 3


@dataclass(frozen=True)
class LeadingPart:
    """What touches the leading singular vectors of a model less its origin, on either side."""

    rank: int
    origin: LazyWeights
    """The model that training began from, as far as it is known."""

    def origin_of(self, name: str, shape: tuple[int, ...]) -> ReadRange | None:
        return self.origin.ranges(name) if self.origin.shapes.get(name) == shape else None

    def fits(self, shape: torch.Size) -> bool:
        return min(shape) > 2 * self.rank

    def coverage(self, shape: torch.Size) -> float:
        return 1 - (1 - self.rank / shape[0]) * (1 - self.rank / shape[1])

    def of(self, stack: Tensor, unmarked: Tensor, origin: Tensor) -> Tensor:
        """This part of each matrix of a stack, whose first is the suspect's.

        Where no origin is known, the suspect stands in: the offset that a thief left is then
        among the largest changes.
        """
        change = unmarked.float() - origin.float()
        if not change.any():
            change = unmarked.float() - stack[0].float()
        with seeded(0, "leading part"):
            left, _, right = torch.svd_lowrank(change, self.rank + _OVERSAMPLING, _ITERATIONS)
        left, right = (vectors[:, : self.rank].to(stack.dtype) for vectors in (left, right))
        by_rows, by_columns = left.T @ stack, stack @ right
        by_columns -= left @ (by_rows @ right)
        return (left @ by_rows).add_(by_columns @ right.T)
