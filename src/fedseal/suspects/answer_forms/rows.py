"""What one output, with a row for each input, shows of its own meaning."""

from typing import TypeVar

import numpy as np
from torch import Tensor

Answers = dict[str, Tensor]
Rows = TypeVar("Rows", Tensor, np.ndarray)
_MOST_COLUMNS = 1 << 14


def flat(outputs: Tensor) -> Tensor:
    """One row for each input. Of a very wide output, evenly spaced columns are enough."""
    rows = outputs.reshape(len(outputs), -1)
    return rows[:, :: -(-rows.shape[1] // _MOST_COLUMNS)]


def are_whole(rows: Rows) -> bool:
    return bool((rows == rows.round()).all())


def are_probabilities(rows: Rows) -> bool:
    return bool((rows >= 0).all() and (rows <= 1).all())


def are_rankings(rows: np.ndarray, highest: int) -> bool:
    """Whether each row lists different class numbers. A short list may be filled up with -1."""
    ordered = np.sort(rows)
    differ = (ordered[:, 1:] > ordered[:, :-1]) | (ordered[:, 1:] == -1)
    are_in_range = rows[:, 0].min() >= 0 and rows.min() >= -1 and rows.max() <= highest
    return are_whole(rows) and bool(differ.all() and are_in_range)
