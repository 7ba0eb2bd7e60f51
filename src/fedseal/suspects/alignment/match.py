"""What was done to one matrix of a reference."""

from dataclasses import dataclass

from torch import Tensor

from fedseal.suspects.alignment.axes import AxisChange, Permutation
from fedseal.suspects.alignment.mixing import Mixing


@dataclass(frozen=True)
class Match:
    """The suspect's name for a matrix, and the changes to its rows and to its columns."""

    name: str
    changes: tuple[AxisChange | Mixing, ...]

    @staticmethod
    def of(name: str, axis: int, on_axis: AxisChange, on_other: AxisChange | Mixing) -> "Match":
        return Match(name, (on_axis, on_other) if axis == 0 else (on_other, on_axis))

    def undo(self, grid: Tensor) -> Tensor:
        for axis in sorted((0, 1), key=lambda axis: isinstance(self.changes[axis], Mixing)):
            grid = self.changes[axis].undo(grid, axis)
        return grid

    def is_as_it_was(self, own_name: str) -> bool:
        in_place = (isinstance(c, Permutation) and c.is_unchanged for c in self.changes)
        return self.name == own_name and all(in_place)
