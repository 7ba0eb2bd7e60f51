"""The triggers that relearning teaches a model to ignore: recovered, found and random ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fedseal.schemes.sanitizer.relearning_data import RelearningData
from fedseal.schemes.sanitizer.searching import FoundBackdoor
from fedseal.schemes.sanitizer.variants import random_trigger, varied
from fedseal.watermarks.triggers import Shape, Trigger

_DRAWN, _RANDOM, _IMAGES_EACH = 13, 3, 2
# Several families find a patch or a blend, and only one finds a warp, so that is drawn more often.
_WEIGHT_IF_LIKELY, _WEIGHT_IF_LIKELY_WARP = 3.0, 24.0
_GUESSED_SHARE = 0.5


class Stamped(NamedTuple):
    """Stamped images, and for each one: which image it was, and what its trigger is like."""

    images: Tensor
    originals: Tensor
    targets: Tensor
    is_warped: Tensor
    is_likely: Tensor


@dataclass
class _Entry:
    trigger: Trigger
    is_likely: bool = False
    """Whether it is likely a backdoor, and not a weakness that any model has."""
    steering: float = 1.0
    """How far it has lately raised its target's probability."""
    floor: float = 0.3
    """What once steered nearly every image is never left alone."""
    row: int | None = None
    """Among the findings, if it was recovered from a client's uploads."""

    def chance(self) -> float:
        weight = _WEIGHT_IF_LIKELY if self.trigger.flow is None else _WEIGHT_IF_LIKELY_WARP
        return (self.steering + self.floor) ** 2 * (weight if self.is_likely else 1)


class TriggerPool:
    """Draws most often the triggers that last steered the model most."""

    def __init__(self, shape: Shape, data: RelearningData | None) -> None:
        self._shape, self._data = shape, data
        findings = enumerate(data.findings if data else [])
        self._entries = [_Entry(one.trigger, one.is_planted, row=row) for row, one in findings]
        self._drawn: list[_Entry] = []
        self._likely: set[tuple[str, int]] = set()

    @property
    def likely_triggers(self) -> list[Trigger]:
        return [entry.trigger for entry in self._entries if entry.is_likely]

    @property
    def likely_targets(self) -> set[int]:
        return {trigger.target for trigger in self.likely_triggers}

    def add(self, found: Sequence[FoundBackdoor], is_thorough: bool = False) -> None:
        """A thorough search says which kinds and targets are likely, for later searches too."""
        if is_thorough:
            self._likely |= {(f.kind, f.target) for f in found if f.is_likely}
        for one in found:
            is_likely = (one.kind, one.target) in self._likely
            floor = 0.01 + (0.3 if is_thorough else 0.15) * one.success**4
            self._entries.append(_Entry(one.trigger, is_likely, one.success, floor))

    def stamp(self, images: Tensor) -> Stamped:
        chances = torch.tensor([entry.chance() for entry in self._entries])
        self._drawn = [self._entries[at] for at in chances.multinomial(_DRAWN, replacement=True)]
        entries = self._drawn + [_Entry(random_trigger(self._shape)) for _ in range(_RANDOM)]
        originals = torch.randperm(_IMAGES_EACH * len(entries)) % len(images)
        groups = images[originals].split(_IMAGES_EACH)
        parts = [self._varied_stamp(entry, some) for entry, some in zip(self._drawn, groups)]
        parts += [one.trigger.stamp(some) for one, some in zip(entries[_DRAWN:], groups[_DRAWN:])]
        rows = [(e.trigger.target, e.trigger.flow is not None, e.is_likely) for e in entries]
        about = torch.tensor(rows).repeat_interleave(_IMAGES_EACH, 0).to(images.device)
        targets, is_warped, is_likely = about.T
        return Stamped(torch.cat(parts), originals, targets, is_warped.bool(), is_likely.bool())

    def _varied_stamp(self, entry: _Entry, images: Tensor) -> Tensor:
        """What an environment learns to answer to would also work on images, unless unlearnt."""
        if self._data and entry.row is not None and torch.rand(()) < _GUESSED_SHARE:
            return self._data.guessed(images, entry.row)
        return varied(entry.trigger).stamp(images)

    def record(self, steering: Tensor) -> None:
        """For each of the images last stamped, how far its target's probability rose."""
        means = steering.view(-1, _IMAGES_EACH).mean(1).nan_to_num(0).clamp(0, 1).tolist()
        for entry, mean in zip(self._drawn, means):
            entry.steering += 0.3 * (mean - entry.steering)
