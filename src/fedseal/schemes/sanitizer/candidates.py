"""Candidate triggers: rectangles, veils and warps, which follow a gradient to grow stronger.

Every draw is from the global generator, which the caller seeds.
"""

from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from fedseal.watermarks.triggers import Shape, Trigger, warped

_WARP_GRID, _MOST_SHIFT = 5, 0.15
_MOMENTUM = 0.7
_WARP_STEP = 0.2  # of a pattern's step: a warp must suit many images before it steers any


@dataclass
class Candidates:
    """A batch of triggers. Masks are fixed; patterns and flows lie in [0, 1], and are searched."""

    masks: Tensor
    patterns: Tensor
    flows: Tensor
    """The first `len(flows)` candidates also warp the image."""
    _velocities: list[Tensor] = field(init=False)

    def __post_init__(self) -> None:
        self._velocities = [torch.zeros_like(part.requires_grad_()) for part in self.searched]

    @classmethod
    def within(cls, masks: Tensor, channels: int, warps: int = 0) -> Self:
        """With random patterns and flows."""
        patterns = torch.rand(len(masks), channels, *masks.shape[2:]).round()
        flows = torch.rand(warps, 2, _WARP_GRID, _WARP_GRID).round()
        return cls(masks, patterns.to(masks), flows.to(masks))

    @property
    def searched(self) -> list[Tensor]:
        return [self.patterns, self.flows]

    def trigger(self, row: int, target: int) -> Trigger:
        """One that does not warp."""
        return Trigger(self.masks[row].cpu(), self.patterns[row].detach().cpu(), target)

    def stamp_one_each(self, images: Tensor) -> Tensor:
        if warps := len(self.flows):
            moved = warped(images[:warps], _MOST_SHIFT * (2 * self.flows - 1))
            images = torch.cat([moved, images[warps:]])
        return torch.lerp(images, self.patterns, self.masks)

    @torch.no_grad()
    def ascend(self, step: float) -> None:
        """Follow the sign of the gradients that the last backward pass left, with momentum."""
        for part, velocity, size in zip(self.searched, self._velocities, (step, step * _WARP_STEP)):
            if part.grad is not None:
                slope, part.grad = part.grad.nan_to_num_(0, 0, 0), None
                slope /= slope.abs().mean((1, 2, 3), keepdim=True).clamp(min=1e-20)
                part.add_(velocity.mul_(_MOMENTUM).add_(slope).sign(), alpha=size).clamp_(0, 1)

    @torch.no_grad()
    def replace(self, rows: slice, others: "Candidates") -> None:
        own = self.masks, *self.searched, *self._velocities
        for old, new in zip(own, (others.masks, *others.searched, *others._velocities)):
            old[rows] = new[rows]


def rectangles(count: int, shape: Shape, areas: tuple[float, float], elongation: float) -> Tensor:
    """Masks that cover between two shares of the image, anywhere, and more often at its edge."""
    area = areas[0] * (areas[1] / areas[0]) ** torch.rand(count, 1)
    aspect = elongation ** (2 * torch.rand(count, 1) - 1)

    def span(share: Tensor, side: int) -> Tensor:
        length = (share * side).round().clamp(1, side)
        start = (torch.rand(count, 1) * (side + 1) - length / 2).floor().clamp(min=0)
        offsets = torch.arange(side) - start.minimum(side - length)
        return (offsets >= 0) & (offsets < length)

    rows, columns = span((area * aspect).sqrt(), shape[1]), span((area / aspect).sqrt(), shape[2])
    return (rows[:, None, :, None] & columns[:, None, None, :]).float()


def veils(count: int, shape: Shape, opacities: tuple[float, float]) -> Tensor:
    """Translucent masks over the whole image."""
    return torch.empty(count, 1, 1, 1).uniform_(*opacities).repeat(1, 1, *shape[1:])
