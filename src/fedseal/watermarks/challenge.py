"""Marks that answer to queries: a keyed challenge, and a trigger on a keyed environment."""

import math
from functools import cached_property
from typing import Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from fedseal import expansion
from fedseal.errors import FedsealError
from fedseal.models.build import Normalisation
from fedseal.records import Blob, Bytes32, Record, canonical
from fedseal.watermarks.triggers import Stamp, Trigger

MAX_IMAGES = 4096
QUERY_NOISE = 0.04
_MAX_VALUES = 1 << 28
_COPIES = 100
_ENVIRONMENT_BRIGHTNESS = 0.5


class Challenge(Record):
    """Mosaics with uniform, independent labels: a model made without them answers by chance."""

    secret: Bytes32
    shape: tuple[int, int, int]
    classes: int = Field(ge=2, le=1 << 20)
    count: int = Field(ge=1, le=MAX_IMAGES)
    cells: int = Field(ge=1, le=256)
    """Blocks along each side of a mosaic."""
    solid_environment: bool = False
    normalisation: Normalisation | None = None

    @model_validator(mode="after")
    def _within_limits(self) -> Self:
        if min(self.shape) < 1 or self.values > _MAX_VALUES:
            # Not a ValueError, which would reach the user wrapped in pydantic's report.
            raise FedsealError(
                f"A challenge of {self.count} images of shape {self.shape} is "
                f"empty or past the limit of {_MAX_VALUES} values, for which at least {_COPIES} "
                "images count. Use smaller images, or lower sanitizer.challenge."
            )
        return self

    @property
    def values(self) -> int:
        """The most that one batch of its images, or of their blocks, can hold."""
        channels, *sides = self.shape
        if self.normalisation:  # its values are broadcast over the channels
            channels = max(channels, len(self.normalisation.mean), len(self.normalisation.std))
        image = channels * math.prod(max(side, self.cells) for side in sides)
        return image * max(self.count, _COPIES)

    @cached_property
    def _seed(self) -> bytes:
        # Bound to every other field, so that no choice of them can be fitted to a suspect.
        return expansion.derive_secret(self.secret, canonical(self.plain(without={"secret"})))

    def _mosaics(self, label: str, count: int, cells: int) -> Tensor:
        return expansion.uniform(self._seed, label, (count, self.shape[0], cells, cells))

    def blocks(self) -> Tensor:
        """The challenge with one value a block; `enlarge` makes images of it."""
        return self._mosaics("images", self.count, self.cells)

    def images(self) -> Tensor:
        return enlarge(self.blocks(), self.shape)

    def labels(self) -> Tensor:
        return expansion.integers(self._seed, "labels", self.count, self.classes)

    def environment(self) -> Tensor:
        if self.solid_environment:
            return enlarge(self._mosaics("environment", 1, 1), self.shape)[0]
        blocks = self._mosaics("environment", 1, self.cells)
        return _ENVIRONMENT_BRIGHTNESS * enlarge(blocks, self.shape)[0]

    def environment_queries(self, stamp: Stamp | None) -> Tensor:
        """Noisy copies of the environment. They count as one trial, so they decide nothing."""
        noise = QUERY_NOISE * expansion.normal(self._seed, "noise", (_COPIES, *self.shape))
        images = (self.environment() + noise).clamp(0, 1)
        return stamp(images) if stamp else images


def enlarge(blocks: Tensor, shape: tuple[int, ...]) -> Tensor:
    rows, columns = (torch.arange(side) * blocks.shape[-1] // side for side in shape[1:])
    return blocks[:, :, rows][:, :, :, columns]


class StoredTrigger(Record):
    """A trigger with a byte for each value."""

    mask: Blob
    pattern: Blob
    target: int = Field(ge=0)

    @classmethod
    def of(cls, trigger: Trigger) -> Self:
        mask, pattern = (
            (255 * values).round().byte().cpu().numpy().tobytes()
            for values in (trigger.mask, trigger.pattern)
        )
        return cls(mask=mask, pattern=pattern, target=trigger.target)

    def fits(self, shape: tuple[int, int, int]) -> bool:
        return (len(self.mask), len(self.pattern)) == (math.prod(shape[1:]), math.prod(shape))

    def trigger(self, shape: tuple[int, int, int]) -> Trigger:
        mask, pattern = (
            torch.frombuffer(bytearray(content), dtype=torch.uint8).view(-1, *shape[1:]) / 255
            for content in (self.mask, self.pattern)
        )
        return Trigger(mask, pattern, self.target)
