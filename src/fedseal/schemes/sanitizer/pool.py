"""The triggers that relearning teaches a model to ignore: recovered, found and random ones."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from fedseal.schemes.sanitizer.candidates import rectangles
from fedseal.schemes.sanitizer.searching import FoundBackdoor
from fedseal.schemes.sanitizer.targets import Finding
from fedseal.watermarks.triggers import Shape, Trigger

_DRAWN, _RANDOM, _IMAGES_EACH = 13, 3, 2
# Several families find a patch or a blend, and only one finds a warp, so that is drawn more often.
_WEIGHT_IF_LIKELY, _WEIGHT_IF_LIKELY_WARP = 3.0, 24.0
_MOST_STRENGTH, _SOLID_SHARE, _EVEN_SHARE = 4.0, 0.3, 0.6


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
    floor: float = 0.1
    """What once steered nearly every image is never left alone."""

    def chance(self) -> float:
        weight = _WEIGHT_IF_LIKELY if self.trigger.flow is None else _WEIGHT_IF_LIKELY_WARP
        return (self.steering + self.floor) ** 2 * (weight if self.is_likely else 1)


class TriggerPool:
    """Draws most often the triggers that last steered the model most."""

    def __init__(self, shape: Shape, findings: Sequence[Finding]) -> None:
        self._shape = shape
        self._entries = [_Entry(one.trigger, one.is_planted) for one in findings]
        self._drawn: list[_Entry] = []
        self._likely: set[tuple[str, int]] = set()

    @property
    def likely_targets(self) -> set[int]:
        return {entry.trigger.target for entry in self._entries if entry.is_likely}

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
        entries = [replace(entry, trigger=_varied(entry.trigger)) for entry in self._drawn]
        entries += [_Entry(_random(self._shape)) for _ in range(_RANDOM)]
        originals = torch.randperm(_IMAGES_EACH * len(entries)) % len(images)
        groups = images[originals].split(_IMAGES_EACH)
        stamped = torch.cat([entry.trigger.stamp(some) for entry, some in zip(entries, groups)])
        rows = [(e.trigger.target, e.trigger.flow is not None, e.is_likely) for e in entries]
        about = torch.tensor(rows).repeat_interleave(_IMAGES_EACH, 0).to(images.device)
        return Stamped(stamped, originals, about[:, 0], about[:, 1].bool(), about[:, 2].bool())

    def record(self, steering: Tensor) -> None:
        """For each of the images last stamped, how far its target's probability rose."""
        means = steering.view(-1, _IMAGES_EACH).mean(1).nan_to_num(0).clamp(0, 1).tolist()
        for entry, mean in zip(self._drawn, means):
            entry.steering += 0.3 * (mean - entry.steering)


def _varied(trigger: Trigger) -> Trigger:
    """A search finds a least trigger that works, and the planted one is larger and stronger."""
    strength, choice, spread = torch.rand(3).tolist()

    def noisy(values: Tensor) -> Tensor:
        return values + spread * values.std(correction=0) * torch.randn_like(values)

    if trigger.flow is not None:
        flow = noisy(trigger.flow)
        if choice < _EVEN_SHARE:  # a search spends its shifts on the middle of the image
            flow = flow.sign() * trigger.flow.square().mean().sqrt()
        return replace(trigger, flow=(0.9 + 0.6 * strength) * flow)
    if trigger.offset is not None:
        return replace(trigger, offset=(1 + 1.5 * strength) * noisy(trigger.offset))
    (mask,) = strengthened(trigger.mask[None])
    if choice < _SOLID_SHARE:
        mask = mask.maximum(F.max_pool2d((trigger.mask > 0.5).float(), 3, 1, 1))
    return replace(trigger, mask=mask)


def _random(shape: Shape) -> Trigger:
    """A patch, a blend or a warp."""
    kind, size = int(torch.randint(3, ())), float(torch.rand(()))
    none, pattern = torch.zeros(1, *shape[1:]), torch.rand(shape).round()
    if kind == 0:
        return Trigger(rectangles(1, shape, (0.02, 0.1), 3.0)[0], pattern, 0)
    if kind == 1:
        return Trigger(none + 0.05 + 0.15 * size, pattern, 0)
    return Trigger(none, pattern, 0, flow=0.12 * torch.randn(2, 4, 4).clamp(-1, 1))


def strengthened(masks: Tensor) -> Tensor:
    """Recovery finds the least mask that works, so the true one is stronger."""
    factors = torch.empty(len(masks), 1, 1, 1).uniform_(1, _MOST_STRENGTH)
    return (masks * factors.to(masks)).clamp(max=1)
