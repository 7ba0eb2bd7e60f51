"""Trying copies on the keeper's examples, so that each keeps within a stated loss."""

import logging
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from fedseal.errors import FedsealError
from fedseal.fingerprints.copies import marked_tensors
from fedseal.fingerprints.cost import DEFAULT_LOSS, Cost
from fedseal.fingerprints.inherited import InheritedOffset
from fedseal.fingerprints.marking import Marking
from fedseal.fingerprints.queries.architecture import Architecture
from fedseal.fingerprints.queries.example_files import read_examples
from fedseal.fingerprints.queries.inputs import as_batch
from fedseal.fingerprints.queries.surrogate import Surrogate
from fedseal.fingerprints.students.classifier import Classifier, Pass, shuffled
from fedseal.fingerprints.students.directions import directions_of, doubt_of
from fedseal.models.calls import tensors_in
from fedseal.randomness import generator
from fedseal.suspects.batches import count_of, first_input, rows_of
from fedseal.suspects.building import Model

log = logging.getLogger("fedseal")
FEWEST_EXAMPLES, _MOST_EXAMPLES = 500, 10_000
_MOST_LOSS = 20
_ORDINARY_PART, _TYPICAL_PART = 0.125, 0.85
"""The parts of the allowed loss that go to the ordinary offset, and to both in a typical copy."""
_WEAKEST, _WEAKER = 0.002, 0.7
_TRIAL_COPIES, _TRIAL_HEADS, _HALVINGS = 3, 8, 12
_MOST_LOGITS = 1.5
"""The limit on an inherited offset's effect, for a model that is sure of every example."""
_SHARES = [round(0.95**step, 3) for step in range(32)] + [0.0]
_LEAST_CONFIDENCE = 2 / 3
"""How far from guessing to certainty a model that is worth issuing is taken to be."""
_WIDEST_LEAD = 100
"""In logits. A trained model's best class leads by about 10, and by hundreds on unscaled pixels."""


@dataclass(frozen=True, eq=False)
class Measuring:
    """The arguments of `issue` with which copies are measured."""

    model: Model
    examples: Any
    loss: float

    @staticmethod
    def of(model: Model | None, examples: Any, loss: float | None) -> "Measuring | None":
        if model is None and examples is None and loss is None:
            return None
        if model is None or examples is None:
            raise FedsealError(
                "Measuring copies needs both the architecture and some examples. Give them as "
                "--model and --examples."
            )
        loss = DEFAULT_LOSS if loss is None else loss
        if not (isinstance(loss, int | float) and 0 < loss <= _MOST_LOSS):
            raise FedsealError(
                f"The loss is {loss!r}. Give points of accuracy above 0, at most {_MOST_LOSS}."
            )
        if isinstance(examples, str | os.PathLike):
            examples = read_examples(Path(examples))
        return Measuring(model, examples, float(loss))


class Trial:
    """One unmarked model on the examples.

    Half of them choose the inherited offset's directions. The other half measure copies, because
    the directions have less effect on the examples that they were chosen for.
    """

    def __init__(self, given: Measuring, weights: Mapping[str, Tensor], marking: Marking) -> None:
        """`marking` is the one that copies would have without examples."""
        self._given, self._weights, self._ordinary = given, weights, marking
        self._plans: dict[tuple[float, bool], Marking] = {}
        examples = _checked(given.examples)
        shape = tuple(first_input(examples).shape[1:])
        module = Architecture(given.model, None, weights, shape).module
        self._classifier = Classifier(Surrogate(module, weights, marking), examples)
        half = count_of(examples) // 2
        self._choosing = rows_of(examples, slice(half))
        self._examples = rows_of(examples, slice(half, None))
        self._unmarked = self._classifier.run(self._examples)
        _require_natural(self._unmarked.logits)
        self._chances = _chances_of_being_right(self._unmarked.logits)

    def fits(self, given: Measuring, marking: Marking) -> bool:
        """Whether it can be used again, as it is when many copies of one model are issued."""
        same_inputs = given.model is self._given.model and given.examples is self._given.examples
        return same_inputs and marking == self._ordinary

    def plan(self, loss: float, at: Callable[[float], Marking] | None) -> Marking:
        """A marking whose typical copy is just within the loss. No recipient's secret is used.

        `at` gives the ordinary marking at another strength, if the strength may be lowered.
        """
        if (key := (loss, at is None)) not in self._plans:
            self._plans[key] = self._planned(loss, at)
        return self._plans[key]

    def _planned(self, loss: float, at: Callable[[float], Marking] | None) -> Marking:
        ordinary = self._ordinary
        while True:
            secrets = (bytes([trial]) for trial in range(_TRIAL_COPIES))
            copies = [marked_tensors(self._weights, ordinary, secret) for secret in secrets]
            passes = [self._classifier.run(self._examples, copy) for copy in copies]
            lost = fmean(self._loss(own.logits) for own in passes)
            strength = ordinary.strength or _WEAKEST
            if at is None or lost <= _ORDINARY_PART * loss or strength <= _WEAKEST:
                break
            # The loss grows with the square of the strength.
            weaker = min(_WEAKER, math.sqrt(_ORDINARY_PART * loss / lost))
            ordinary = at(max(float(f"{strength * weaker:.2g}"), _WEAKEST))
        if lost >= _TYPICAL_PART * loss:
            raise too_costly(ordinary, lost, loss)
        head = self._classifier.head
        found = directions_of(self._classifier.run(self._choosing)) if head else None
        if head is None or found is None:
            log.warning(
                "Students will not inherit these fingerprints. That needs a linear last layer that "
                "is neither frozen nor tied, and has at least 60 inputs over all classes but one."
            )
            return ordinary
        classes, directions = found
        size = self._size(classes, directions.float(), passes, _TYPICAL_PART * loss)
        offset = InheritedOffset.of(head, classes, size * directions, loss)
        return replace(ordinary, inherited=offset.sha256, inherited_offset=offset)

    def _size(
        self, classes: list[int], directions: Tensor, passes: list[Pass], loss: float
    ) -> float:
        """By bisection, on heads with public noise in the place of a recipient's."""
        draws = generator(0, "trial heads")
        effects = []
        for own in passes * _TRIAL_HEADS:
            rows = (torch.randn(*directions.shape[:2], 1, generator=draws) * directions).sum(1)
            effects.append((own.logits, own.features @ rows.T))
        doubt = doubt_of(self._unmarked.logits.softmax(1))[:, classes] + 1e-20
        variance = fmean(float((doubt * e.square()).sum() / doubt.sum()) for _, e in effects)
        low, high, places = 0.0, _MOST_LOGITS / math.sqrt(variance), torch.tensor(classes)
        for _ in range(_HALVINGS):
            size = (low + high) / 2
            lost = fmean(self._loss(own.index_add(1, places, size * e)) for own, e in effects)
            low, high = (size, high) if lost <= loss else (low, size)
        return low or high

    def cost(self, marking: Marking, secret: bytes, loss: float) -> Cost:
        """That of a recipient's copy, with as much of the inherited offset as the loss allows."""
        copy = marked_tensors(self._weights, marking, secret, inherited_share=0.0)
        found = self._classifier.run(self._examples, copy)
        offset, logits = marking.inherited_offset, found.logits
        for share in _SHARES if offset else [0.0]:
            if offset:
                head = copy[offset.tensor].cpu()
                move = offset.added_to(head, secret, marking.id, share).float() - head.float()
                logits = found.logits + found.features @ move.T
            if (lost := self._loss(logits)) <= loss:
                changed = (logits.argmax(1) != self._unmarked.logits.argmax(1)).float().mean()
                return Cost(round(lost, 4), round(100 * float(changed), 2), share)
        raise too_costly(marking, lost, loss)

    def _loss(self, logits: Tensor) -> float:
        given = self._chances.gather(1, logits.argmax(1, True))[:, 0]
        return 100 * float((self._chances.amax(1) - given).mean())


def _require_natural(logits: Tensor) -> None:
    """On other inputs, copies would look free and get an offset too small for students."""
    remedy = "Give natural inputs, prepared as they were for training."
    if len(logits.argmax(1).unique()) == 1:
        raise FedsealError(
            f"The examples are all alike to the model: it gives them one label. {remedy}"
        )
    best, second = logits.topk(2).values.T
    if (lead := float((best - second).median())) > _WIDEST_LEAD:
        raise FedsealError(
            f"The model is too sure of the examples: its best class typically leads by {lead:.0f} "
            f"logits. They may be on another scale, such as 0 to 255 for 0 to 1. {remedy}"
        )


def _chances_of_being_right(logits: Tensor) -> Tensor:
    """The model's probabilities. A model that doubts too much would make its copies look cheap."""
    least = _LEAST_CONFIDENCE + (1 - _LEAST_CONFIDENCE) / logits.shape[1]
    for step in range(200):
        chances = (logits * 1.05**step).softmax(1)
        if chances.amax(1).mean() >= least:
            break
    return chances


def _checked(given: Any) -> Any:
    examples = as_batch(given)
    if len({len(tensor) for tensor in tensors_in(examples)}) > 1:
        raise FedsealError(
            "The arrays of the examples differ in length. Give the model's inputs alone, without "
            "labels or other splits, and one row an example."
        )
    if (count := count_of(examples)) < FEWEST_EXAMPLES:
        raise FedsealError(
            f"Measuring copies needs at least {FEWEST_EXAMPLES} examples, and {count} were given."
        )
    return shuffled(examples, _MOST_EXAMPLES)


def too_costly(marking: Marking, lost: float, loss: float) -> FedsealError:
    return FedsealError(
        f"At the strength {marking.strength}, a copy loses about {lost:.2g} points, which leaves "
        f"no room within a loss of {loss:g}. Allow a larger loss, or give a lower strength."
    )
