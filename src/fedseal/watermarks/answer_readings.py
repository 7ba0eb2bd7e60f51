"""The ways in which a suspect's answers can be read as classes. Each counts as one try.

Which readings are tried depends on the answers alone, never on the challenge's labels. So the
chance of a false match is at most the number of readings times that of one.
"""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fedseal.errors import CannotCheck
from fedseal.statistics import THRESHOLD
from fedseal.suspects.answer_forms.classes import (
    Reading,
    checked_rows,
    commonest,
    is_lopsided,
    no_classes,
    readings_of,
)
from fedseal.suspects.answers import Outputs, Queryable
from fedseal.suspects.building import Model
from fedseal.suspects.preparations import BYTE_SCALE, as_bgr, has_colours
from fedseal.suspects.suspect import Suspect
from fedseal.watermarks.challenge import Challenge
from fedseal.watermarks.queries import Ask, ask_challenge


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
            least[output] = min(least.get(output, count), commonest(ask(self._images).numpy()))
        if least and not any(is_lopsided(most, count, self._classes) for most in least.values()):
            return []
        return [
            ask
            for output, ask in self._asks_in_each_order(lambda images: BYTE_SCALE * images)
            if commonest(ask(self._images).numpy()) <= least.get(output, count) - count / 8
        ]

    def _asks_in_each_order(self, prepare: Ask) -> list[tuple[str, Ask]]:
        """A model behind OpenCV takes BGR. Its answers do not show that, so both are tried."""
        asks = self._asks(prepare)
        if has_colours(self._images):
            asks += self._asks(lambda images: as_bgr(prepare(images)))
        return asks

    def _asks(self, prepare: Ask) -> list[tuple[str, Ask]]:
        first = self._model.answers(prepare(self._images))
        known = [(self._images, first)]

        def ask(name: str, reading: Reading, images: Tensor) -> Tensor:
            outputs = next((found for asked, found in known if torch.equal(asked, images)), None)
            if outputs is None:
                known.append((images, outputs := self._model.answers(prepare(images))))
            rows = checked_rows(outputs.get(name, outputs.get(name.removesuffix(", transposed"))))
            return torch.from_numpy(reading(rows).astype(np.int64))

        return [(name, partial(ask, name, reading)) for name, reading in self._readings(first)]

    def _readings(self, outputs: Outputs) -> list[tuple[str, Reading]]:
        """Each output that can be classes, with how to read it. Those that agree count once."""
        found: dict[tuple[int, ...], tuple[str, Reading]] = {}
        causes = []
        for name, values in outputs.items():
            try:
                rows = checked_rows(values)
                for reading in readings_of(rows, self._classes):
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


def _doubts(answers: np.ndarray, challenge: Challenge) -> list[str]:
    """These use the labels, so they can withhold a verdict but never add a reading."""
    count, classes, labels = len(answers), challenge.classes, challenge.labels().numpy()
    strays = answers[(answers < 0) | (answers > classes)]
    if 10 * len(strays) > count:
        return [no_classes(strays, count, classes)]
    # If each answer stood for its commonest label, this many more would match than were chosen.
    matches = [commonest(labels[answers == answer]) for answer in np.unique(answers)]
    free = sum(matches) - len(matches)
    if math.log(math.comb(count, sum(matches))) - free * math.log(classes) < math.log(THRESHOLD):
        return [
            "Its answers fit the key if its classes are renumbered. Map them back in a function."
        ]
    return []
