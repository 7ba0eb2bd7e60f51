"""The ways in which a suspect's answers can be read as classes. Each counts as one try.

Which readings are tried depends on the answers alone, never on the challenge's labels. So the
chance of a false match is at most the number of readings times that of one.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fedseal.errors import CannotCheck
from fedseal.evidence.statistics import Tally
from fedseal.evidence.suspects.answers import Outputs, Queryable
from fedseal.marks.challenge import Challenge

Ask = Callable[[Tensor], Tensor]
Reading = Callable[[np.ndarray], np.ndarray]
"""From a row of numbers for each image to its class."""
_UNLIKELY = 1e-3


def ways_to_ask(model: Queryable, challenge: Challenge, try_bytes: bool) -> list[Ask]:
    """A deployed copy may normalise its inputs itself, or not, or expect values up to 255."""
    images = challenge.images()
    preparations = [*filter(None, [challenge.normalisation]), lambda images: images]
    asks = [
        ask for prepare in preparations for ask in _asks(model, prepare, images, challenge.classes)
    ]
    # To a model that expects 0 to 255 our images are all black, so it gives them one class.
    if try_bytes and all(_is_lopsided(ask(images).numpy(), challenge.classes) for ask in asks):
        asks += _asks(model, lambda images: 255 * images, images, challenge.classes)
    return asks


def _asks(model: Queryable, prepare: Ask, probe: Tensor, classes: int) -> list[Ask]:
    first = model.answers(prepare(probe))
    known = [(probe, first)]

    def ask(name: str, reading: Reading, images: Tensor) -> Tensor:
        outputs = next((found for asked, found in known if torch.equal(asked, images)), None)
        if outputs is None:
            known.append((images, outputs := model.answers(prepare(images))))
        rows = _rows(outputs.get(name, outputs.get(name.removesuffix(", transposed"))))
        return torch.from_numpy(reading(rows).astype(np.int64))

    return [partial(ask, name, reading) for name, reading in readings_of(first, classes)]


def readings_of(outputs: Outputs, classes: int) -> list[tuple[str, Reading]]:
    """Each output that can be classes, with how to read it. Those that agree count once."""
    found: dict[bytes, tuple[str, Reading]] = {}
    causes = []
    for name, values in outputs.items():
        try:
            rows = _rows(values)
            for reading in _readings(rows, classes):
                found.setdefault(reading(rows).astype(np.int64).tobytes(), (name, reading))
        except CannotCheck as cause:
            if values[0].size == classes:  # the scores are broken, whatever else can be read
                raise
            causes.append(cause)
    if not found:
        raise causes[0]
    return list(found.values())


def _rows(values: np.ndarray | None) -> np.ndarray:
    if values is None:
        raise CannotCheck("The suspect's answers changed their form from one batch to the next.")
    rows = values.reshape(len(values), -1).astype(np.float64)
    if np.isnan(rows).any() or not np.isfinite(rows).any(1).all():
        raise CannotCheck("The suspect answered with NaN or infinite values.")
    return rows


def _readings(rows: np.ndarray, classes: int) -> list[Reading]:
    width, whole = rows.shape[1], bool((rows == rows.round()).all())
    if width == 1 and whole:
        return _numberings(rows, 0, classes)
    if width == 1 and classes == 2:  # one probability, or one logit
        middle = 0.5 if rows.min() >= 0 and rows.max() <= 1 else 0
        return [lambda rows: rows[:, 0] > middle]
    readings: list[Reading] = [lambda rows: rows.argmax(1)] if width == classes else []
    in_range = whole and rows.min() >= 0 and rows.max() <= classes
    if in_range and width > 1 and (np.diff(np.sort(rows)) > 0).all():  # ranked, in either order
        readings += _numberings(rows, 0, classes) + _numberings(rows, -1, classes)
    if not readings:
        raise CannotCheck(
            f"The suspect gives {width} scores an image, and the key is for a model with "
            f"{classes} classes."
        )
    return readings


def _numberings(rows: np.ndarray, column: int, classes: int) -> list[Reading]:
    """Classes may be numbered from 0 or from 1. A few other numbers are refusals to answer."""
    labels = rows[:, column]
    strangers = labels[(labels < 0) | (labels > classes)]
    if 2 * len(strangers) > len(labels) or len(set(strangers)) > 1:
        raise CannotCheck(
            f"The suspect gave {len(strangers)} of {len(labels)} answers that are no class "
            f"number, such as {strangers[0]:g}. The key's classes are 0 to {classes - 1}."
        )
    from_one = classes in rows or (0 not in rows and not _is_lopsided(labels, classes))
    return [partial(_column, column, first) for first in ((0, 1) if from_one else (0,))]


def _column(column: int, first: int, rows: np.ndarray) -> np.ndarray:
    return rows[:, column].clip(-1, 1 << 30) - first


def _is_lopsided(labels: np.ndarray, classes: int) -> bool:
    """Whether one class is more common than uniform labels would make it."""
    most = int(np.unique(labels, return_counts=True)[1].max())
    return classes * Tally(most, len(labels), 1 / classes).p_value < _UNLIKELY
