"""The ways in which a suspect's answers can be read as classes. Each counts as one try.

Which readings are tried depends on the answers alone, never on the challenge's labels. So the
chance of a false match is at most the number of readings times that of one.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fedseal.errors import CannotCheck
from fedseal.statistics import THRESHOLD, Tally
from fedseal.suspects.answers import CHANGED_FORM, Outputs, Queryable
from fedseal.suspects.building import Model
from fedseal.suspects.suspect import Suspect
from fedseal.watermarks.challenge import Challenge
from fedseal.watermarks.queries import Ask, ask_challenge

Reading = Callable[[np.ndarray], np.ndarray]
"""From a row of numbers for each image to its class."""
_UNLIKELY = 1e-3
_NEVER_SORTED_BY_CHANCE = 6  # classes
_COLOUR_CHANNELS = (3, 4)


def ways_to_ask(suspect: Suspect, challenge: Challenge, model: Model | None) -> list[Ask]:
    """A function from images to classes for each reading of the suspect. Each is one try."""
    if suspect.queryable is None:
        copies = suspect.runnable(model, challenge.shape, challenge.classes)
    else:
        copies = [suspect.queryable]
        if suspect.stored.others:
            suspect.add_doubt(f"{suspect.stored.others[0].place} was not queried. Name it alone.")
    asked = [Questioning(copy, challenge, try_bytes=suspect.can_be_queried) for copy in copies]
    for questioning in asked:
        for doubt in questioning.doubts:
            suspect.add_doubt(doubt)
    return [ask for questioning in asked for ask in questioning.asks]


class Questioning:
    """A challenge put to one model: each way to ask it, and why a mark might still be missed."""

    def __init__(self, model: Queryable, challenge: Challenge, try_bytes: bool) -> None:
        self._model, self._images, self._classes = model, challenge.images(), challenge.classes
        self.doubts: list[str] = []
        self._unread: list[str] = []
        # A deployed copy may normalise its inputs itself, or not.
        preparations: list[Ask] = [*filter(None, [challenge.normalisation]), lambda images: images]
        asks = [named for prepare in preparations for named in self._asks_in_each_order(prepare)]
        self.asks = [ask for _, ask in asks] + (self._asks_in_bytes(asks) if try_bytes else [])
        if not self.asks:
            raise CannotCheck(self.doubts[0])
        chance = min(ask_challenge(ask, challenge).p_value for ask in self.asks)
        if chance * len(self.asks) > THRESHOLD:
            answers = [ask(self._images).numpy() for ask in self.asks]
            self.doubts += [doubt for each in answers for doubt in _doubts(each, challenge)]
            if self._unread and all(len(set(each)) == 1 for each in answers):
                self.doubts.append(f"One output is constant, like a status. {self._unread[0]}")

    def _asks_in_bytes(self, asks: list[tuple[str, Ask]]) -> list[Ask]:
        """A model that expects 0 to 255 finds our images all black, and gives them one class."""
        count, least = len(self._images), dict[str, int]()
        for output, ask in asks:
            least[output] = min(least.get(output, count), _commonest(ask(self._images).numpy()))
        if least and not any(_is_lopsided(most, count, self._classes) for most in least.values()):
            return []
        return [
            ask
            for output, ask in self._asks_in_each_order(lambda images: 255 * images)
            if _commonest(ask(self._images).numpy()) <= least.get(output, count) - count / 8
        ]

    def _asks_in_each_order(self, prepare: Ask) -> list[tuple[str, Ask]]:
        """A model behind OpenCV takes BGR. Its answers do not show that, so both are tried."""
        asks = self._asks(prepare)
        if self._images.shape[1] in _COLOUR_CHANNELS:
            asks += self._asks(lambda images: _as_bgr(prepare(images)))
        return asks

    def _asks(self, prepare: Ask) -> list[tuple[str, Ask]]:
        first = self._model.answers(prepare(self._images))
        known = [(self._images, first)]

        def ask(name: str, reading: Reading, images: Tensor) -> Tensor:
            outputs = next((found for asked, found in known if torch.equal(asked, images)), None)
            if outputs is None:
                known.append((images, outputs := self._model.answers(prepare(images))))
            rows = _rows(outputs.get(name, outputs.get(name.removesuffix(", transposed"))))
            return torch.from_numpy(reading(rows).astype(np.int64))

        return [(name, partial(ask, name, reading)) for name, reading in self._readings(first)]

    def _readings(self, outputs: Outputs) -> list[tuple[str, Reading]]:
        """Each output that can be classes, with how to read it. Those that agree count once."""
        found: dict[tuple[int, ...], tuple[str, Reading]] = {}
        causes = []
        for name, values in outputs.items():
            try:
                rows = _rows(values)
                for reading in _readings_of(rows, self._classes):
                    found.setdefault(tuple(reading(rows)), (name, reading))
            except CannotCheck as cause:
                causes.append(str(cause))
                if values[0].size == self._classes and not np.isfinite(values).all():
                    self.doubts.append(str(cause))
        if not found:
            self.doubts += causes
        elif not any(outputs[name][0].size == self._classes for name, _ in found.values()):
            self._unread += causes
        return list(found.values())


def _as_bgr(images: Tensor) -> Tensor:
    return torch.cat([images[:, :3].flip(1), images[:, 3:]], 1)  # an alpha channel stays last


def _rows(values: np.ndarray | None) -> np.ndarray:
    if values is None:
        raise CannotCheck(CHANGED_FORM)
    rows = values.reshape(len(values), -1).astype(np.float64)
    if np.isnan(rows).any() or not np.isfinite(rows).any(1).all():
        raise CannotCheck("The suspect answered with NaN or infinite values.")
    return rows


def _readings_of(rows: np.ndarray, classes: int) -> list[Reading]:
    width, whole = rows.shape[1], bool((rows == rows.round()).all())
    if width == 1 and whole:
        return _numberings(rows, 0, classes)
    if width == 1 and classes == 2:  # one probability, or one logit
        middle = 0.5 if rows.min() >= 0 and rows.max() <= 1 else 0
        return [lambda rows: rows[:, 0] > middle]
    readings: list[Reading] = []
    if whole and _is_ranking(rows, classes):  # the best class may come first or last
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


def _is_ranking(rows: np.ndarray, classes: int) -> bool:
    """Whether each row lists different classes. A short list may be filled up with -1."""
    ordered = np.sort(rows)
    differ = (ordered[:, 1:] > ordered[:, :-1]) | (ordered[:, 1:] == -1)
    return bool(
        differ.all() and rows[:, 0].min() >= 0 and -1 <= rows.min() <= rows.max() <= classes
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
        raise CannotCheck(_no_classes(labels, len(labels), classes))
    is_lopsided = _is_lopsided(_commonest(labels), len(labels), classes)
    from_one = classes in rows or (0 not in rows and not is_lopsided)
    return [partial(_column, column, first) for first in ((0, 1) if from_one else (0,))]


def _column(column: int, first: int, rows: np.ndarray) -> np.ndarray:
    return rows[:, column].clip(-1, 1 << 30) - first


def _no_classes(strays: np.ndarray, count: int, classes: int) -> str:
    return (
        f"The suspect gave {len(strays)} of {count} answers that are no class number, such as "
        f"{strays[0]:g}. The key's classes are 0 to {classes - 1}."
    )


def _doubts(answers: np.ndarray, challenge: Challenge) -> list[str]:
    """These use the labels, so they can withhold a verdict but never add a reading."""
    count, classes, labels = len(answers), challenge.classes, challenge.labels().numpy()
    strays = answers[(answers < 0) | (answers > classes)]
    if 10 * len(strays) > count:
        return [_no_classes(strays, count, classes)]
    # If each answer stood for its commonest label, this many more would match than were chosen.
    matches = [_commonest(labels[answers == answer]) for answer in np.unique(answers)]
    free = sum(matches) - len(matches)
    if math.log(math.comb(count, sum(matches))) - free * math.log(classes) < math.log(THRESHOLD):
        return [
            "Its answers fit the key if its classes are renumbered. Map them back in a function."
        ]
    return []


def _commonest(labels: np.ndarray) -> int:
    return int(np.unique(labels, return_counts=True)[1].max())


def _is_lopsided(commonest: int, count: int, classes: int) -> bool:
    """Whether one class is more common than uniform labels would make it."""
    return classes * Tally(commonest, count, 1 / classes).p_value < _UNLIKELY
