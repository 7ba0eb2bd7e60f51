"""The second offset on a classifier's head, which students that are distilled from it inherit.

Each of some classes has a few public directions among the head's inputs. A recipient's offset on
that class's row is their sum, with its secret noise as coefficients. The sum is taken in whole
numbers, so that every machine makes the same copy from the record.
"""

import hashlib
from functools import cached_property
from typing import Annotated, Self

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor

from fedseal.fingerprints.offsets import noise
from fedseal.records import Blob, Record

NOISE_NAME = "(inherited)"
"""Stands for a tensor's name in the seed of the noise, which is independent of every tensor's."""
MOST_CLASSES, MOST_DIRECTIONS = 32, 320
_LARGEST_WHOLE = (1 << 15) - 1
_NOISE_STEPS = 1 << 12
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class InheritedOffset(Record):
    """Everything that decides the inherited offsets of a model's copies, apart from the noise."""

    tensor: str
    """The name of the head's matrix."""
    classes: tuple[Annotated[int, Field(ge=0)], ...] = Field(min_length=2, max_length=MOST_CLASSES)
    per_class: int = Field(ge=1, le=MOST_DIRECTIONS // 2)
    directions: Blob = Field(min_length=2)
    """Little-endian 16-bit integers: classes by `per_class` by the head's inputs."""
    step: Positive
    """The weight that one unit of a direction stands for."""
    most_loss: Positive
    """The loss, in points of accuracy, for which it was sized."""

    @classmethod
    def of(cls, tensor: str, classes: list[int], directions: Tensor, most_loss: float) -> Self:
        step = float(directions.abs().max()) / _LARGEST_WHOLE
        return cls(
            tensor=tensor,
            classes=tuple(classes),
            per_class=directions.shape[1],
            directions=(directions / step).round().numpy().astype("<i2").tobytes(),
            step=float(f"{step:.3g}"),
            most_loss=most_loss,
        )

    @model_validator(mode="after")
    def _has_whole_directions(self) -> Self:
        if len(self.directions) % (2 * self.count) or self.count > MOST_DIRECTIONS:
            raise ValueError("an inherited offset has the wrong number of directions")
        if len(set(self.classes)) < len(self.classes):
            raise ValueError("an inherited offset repeats a class")
        return self

    @property
    def count(self) -> int:
        """The number of directions, and so of values of noise."""
        return len(self.classes) * self.per_class

    @cached_property
    def sha256(self) -> str:
        return hashlib.sha256(self.to_bytes()).hexdigest()

    def whole_directions(self) -> Tensor:
        values = np.frombuffer(self.directions, "<i2").astype(np.int64)
        return torch.from_numpy(values).view(len(self.classes), self.per_class, -1)

    def added_to(self, head: Tensor, secret: bytes, model_id: str, share: float) -> Tensor:
        """The head's matrix with `share` of a recipient's offset, in its own precision."""
        coefficients = (noise(secret, model_id, NOISE_NAME, self.count) * _NOISE_STEPS).round()
        terms = coefficients.long().view(-1, self.per_class, 1) * self.whole_directions()
        rows = terms.sum(1).double() * (share * self.step / _NOISE_STEPS)
        marked = head.to("cpu", torch.float64, copy=True)
        marked[list(self.classes)] += rows
        return marked.to(head.dtype).to(head.device)
