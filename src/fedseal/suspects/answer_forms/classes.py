"""The ways in which one output can be read as classes. They depend on its values alone."""

from collections.abc import Callable
from functools import partial

import numpy as np

from fedseal.errors import CannotCheck
from fedseal.statistics import Tally
from fedseal.suspects.answer_forms.rows import are_probabilities, are_rankings, are_whole
from fedseal.suspects.answers import CHANGED_FORM

Reading = Callable[[np.ndarray], np.ndarray]
"""From a row of numbers for each image to its class."""
_UNLIKELY = 1e-3
_NEVER_SORTED_BY_CHANCE = 6  # classes


def checked_rows(values: np.ndarray | None) -> np.ndarray:
    if values is None:
        raise CannotCheck(CHANGED_FORM)
    rows = values.reshape(len(values), -1).astype(np.float64)
    if np.isnan(rows).any() or not np.isfinite(rows).any(1).all():
        raise CannotCheck("The suspect answered with NaN or infinite values.")
    return rows


def readings_of(rows: np.ndarray, classes: int) -> list[Reading]:
    width = rows.shape[1]
    if width == 1 and are_whole(rows):
        return _numberings(rows, 0, classes)
    if width == 1 and classes == 2:  # one probability, or one logit
        middle = 0.5 if are_probabilities(rows) else 0
        return [lambda rows: rows[:, 0] > middle]
    readings: list[Reading] = []
    if are_rankings(rows, classes):  # the best class may come first or last
        readings += _numberings(rows, 0, classes)
        readings += _numberings(rows, -1, classes) if rows.min() >= 0 else []
    if width == classes and not _is_sorted(rows):
        readings.append(lambda rows: rows.argmax(1))
    if readings:
        return readings
    if width == classes:
        raise CannotCheck(
            "The suspect's scores are all equal or sorted by size, so they name no class."
        )
    raise CannotCheck(
        f"The suspect gives {width} scores an image, and the key is for a model with {classes} "
        "classes."
    )


def _is_sorted(rows: np.ndarray) -> bool:
    never_rises, never_falls = (rows[:, 1:] <= rows[:, :-1]), (rows[:, 1:] >= rows[:, :-1])
    # A constant answer, such as 1 for the first class and 0 for the rest, is no sorted list.
    if rows.shape[1] >= _NEVER_SORTED_BY_CHANCE and (rows != rows[0]).any():
        return bool(never_rises.all() or never_falls.all())
    return bool(never_rises.all() and never_falls.all())


def _numberings(rows: np.ndarray, column: int, classes: int) -> list[Reading]:
    """Classes may be numbered from 0 or from 1."""
    labels = rows[:, column]
    if not ((labels >= 0) & (labels <= classes)).any():
        raise CannotCheck(no_classes(labels, len(labels), classes))
    favours_one = is_lopsided(commonest(labels), len(labels), classes)
    from_one = classes in rows or (0 not in rows and not favours_one)
    return [partial(_column, column, first) for first in ((0, 1) if from_one else (0,))]


def _column(column: int, first: int, rows: np.ndarray) -> np.ndarray:
    return rows[:, column].clip(-1, 1 << 30) - first


def no_classes(strays: np.ndarray, count: int, classes: int) -> str:
    return (
        f"The suspect gave {len(strays)} of {count} answers that are no class number, such as "
        f"{strays[0]:g}. The key's classes are 0 to {classes - 1}."
    )


def commonest(labels: np.ndarray) -> int:
    return int(np.unique(labels, return_counts=True)[1].max())


def is_lopsided(most: int, count: int, classes: int) -> bool:
    """Whether one class is more common than uniform labels would make it."""
    return classes * Tally(most, count, 1 / classes).p_value < _UNLIKELY
