"""The triggers that relearning teaches a model to ignore, whether or not anybody found them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedseal.schemes.sanitizer.candidates import Candidates, rectangles, veils
from fedseal.watermarks.triggers import Shape, Trigger

_WARPS, _VEILS, _RECTANGLES, _RECOVERED = 8, 10, 12, 8
_OPACITIES, _AREAS, _ELONGATION = (0.05, 0.25), (0.02, 0.12), 3.0
_LIFETIME, _STEP = 25, 0.5
_MOST_STRENGTH = 4.0


class TriggerPool:
    """Candidates that climb the loss which the model descends, and are replaced in turn.

    A backdoor is the easiest way to change a model's answers, so the candidates fall into it.
    """

    def __init__(self, shape: Shape, recovered: Sequence[Trigger], device: torch.device) -> None:
        self._shape, self._recovered, self._device = shape, recovered, device
        self._candidates, self._successors, self._steps = self._draw(), self._draw(), 0

    def _draw(self) -> Candidates:
        shape = self._shape
        masks = [
            torch.zeros(_WARPS, 1, *shape[1:]),
            veils(_VEILS, shape, _OPACITIES),
            rectangles(_RECTANGLES + _RECOVERED, shape, _AREAS, _ELONGATION),
        ]
        drawn = Candidates.within(torch.cat(masks).to(self._device), shape[0], _WARPS)
        with torch.no_grad():
            for row in range(-_RECOVERED, 0) if self._recovered else ():
                trigger = self._recovered[int(torch.randint(len(self._recovered), ()))]
                drawn.masks[row] = strengthened(trigger.mask[None])[0]
                drawn.patterns[row] = trigger.pattern
        return drawn

    def stamp(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Each candidate on one of the images, and which image that is."""
        which = torch.randperm(len(self._candidates.masks)) % len(images)
        return self._candidates.stamp_one_each(images[which]), which

    def advance(self) -> None:
        """Call it after the backward pass."""
        self._candidates.ascend(_STEP)
        age = self._steps % _LIFETIME
        self._candidates.replace(slice(age, None, _LIFETIME), self._successors)
        self._steps += 1
        if age == _LIFETIME - 1:
            self._successors = self._draw()


def strengthened(masks: Tensor) -> Tensor:
    """Recovery finds the least mask that works, so the true one is stronger."""
    factors = torch.empty(len(masks), 1, 1, 1).uniform_(1, _MOST_STRENGTH)
    return (masks * factors.to(masks)).clamp(max=1)
