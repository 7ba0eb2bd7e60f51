"""The grid that a wrapped strategy samples from."""

import math
import time
from collections.abc import Callable, Iterable
from typing import Any, cast

from flwr.serverapp import Grid

from fedseal.errors import FedsealError

_POLLS_WITHOUT_WAITING = 3


def members_grid(
    grid: Grid, nodes: Callable[[bool], list[int]], patience: float = math.inf
) -> Grid:
    """Shows a strategy only `nodes`, and ends its otherwise endless wait for more.

    `nodes` is told whether the strategy is waiting.
    """
    return cast(Grid, _MembersGrid(grid, nodes, patience))


class _MembersGrid:
    def __init__(self, grid: Grid, nodes: Callable[[bool], list[int]], patience: float) -> None:
        self._grid, self._nodes, self._patience = grid, nodes, patience
        self._polls, self._deadline = 0, time.monotonic() + patience

    def __getattr__(self, name: str) -> Any:
        return getattr(self._grid, name)

    def get_node_ids(self) -> Iterable[int]:
        self._polls += 1
        is_waiting = self._polls > _POLLS_WITHOUT_WAITING
        if is_waiting and time.monotonic() > self._deadline:
            raise FedsealError(
                f"Too few nodes connected within {self._patience:g} s. "
                "Start more, or raise the patience."
            )
        return self._nodes(is_waiting)
