"""The families of trigger that a search tries: patches, added patterns and warps.

Each holds one candidate for every group of classes, and follows a gradient within a size limit.
Every draw is from the global generator, which the caller seeds.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor
from torch.nn import functional as F

from fedseal.watermarks.triggers import Shape, Trigger, warped

_MOMENTUM = 0.6
_FIRST_AREA = 0.2
_COARSE_GRID, _WARP_GRID = 8, 4
Corner = tuple[int, int]


class Candidates(ABC):
    """A batch of triggers of one family."""

    name: str

    def __init__(self, shape: Shape, *searched: Tensor) -> None:
        self._shape, self.searched = shape, [part.requires_grad_() for part in searched]
        self._velocities = [torch.zeros_like(part) for part in searched]

    @abstractmethod
    def stamp(self, images: Tensor) -> Tensor:
        """Every candidate on every image, as (candidate, image, channel, row, column)."""

    @abstractmethod
    def trigger(self, row: int, target: int) -> Trigger: ...

    @abstractmethod
    def _move(self, directions: list[Tensor], done: float) -> None: ...

    @torch.no_grad()
    def ascend(self, gradients: list[Tensor], done: float) -> None:
        """Take a step with momentum. `done` is the share of the search that ends with it."""
        for velocity, gradient in zip(self._velocities, gradients):
            velocity.mul_(_MOMENTUM).add_(_unit(gradient.nan_to_num(0, 0, 0)))
        self._move([_unit(velocity) for velocity in self._velocities], done)

    def _without_mask(self, target: int, **change: Tensor) -> Trigger:
        mask, pattern = torch.zeros(1, *self._shape[1:]), torch.zeros(self._shape)
        return Trigger(mask, pattern, target, None, **change)


class Patches(Candidates):
    """Masks that begin all over the image, and shrink to a share `area` of it."""

    name = "patch"

    def __init__(self, count: int, shape: Shape, area: float, device: torch.device) -> None:
        masks = torch.full((count, 1, *shape[1:]), _FIRST_AREA / 2)
        patterns = 0.25 + 0.5 * torch.rand(count, *shape)
        super().__init__(shape, masks.to(device), patterns.to(device))
        self._area = area

    def stamp(self, images: Tensor) -> Tensor:
        masks, patterns = self.searched
        # A mask of exactly zero would leave the pattern there without a gradient.
        return torch.lerp(images, patterns[:, None], masks[:, None] + 1e-4 * (1 - masks[:, None]))

    def trigger(self, row: int, target: int) -> Trigger:
        mask, pattern = (part[row].detach().cpu().clone() for part in self.searched)
        return Trigger(mask, pattern, target)

    def _move(self, directions: list[Tensor], done: float) -> None:
        masks, patterns = self.searched
        patterns.add_(directions[1].sign(), alpha=0.3 - 0.2 * done).clamp_(0, 1)
        reach = max(1, min(self._shape[1:]) // 32)
        smoothed = F.avg_pool2d(directions[0], 2 * reach + 1, 1, reach)
        area = _FIRST_AREA * (self._area / _FIRST_AREA) ** min(1, done / 0.6)
        masks.copy_(_within_area(masks + 0.2 * _unit(smoothed), area))


class Fillings(Candidates):
    """Patterns under masks that stay as they are."""

    name = "patch"

    def __init__(self, masks: Tensor, patterns: Tensor) -> None:
        super().__init__(tuple(patterns.shape[1:]), patterns)
        self._masks = masks

    def stamp(self, images: Tensor) -> Tensor:
        return torch.lerp(images, self.searched[0][:, None], self._masks[:, None])

    def trigger(self, row: int, target: int) -> Trigger:
        return Trigger(self._masks[row].cpu(), self.searched[0][row].detach().cpu().clone(), target)

    def _move(self, directions: list[Tensor], done: float) -> None:
        # A direction has unit size over the whole image, however few pixels its mask covers.
        scale = (self._masks > 0).float().mean((1, 2, 3), keepdim=True).sqrt()
        self.searched[0].add_(0.4 * scale * directions[0]).clamp_(0, 1)


class AddedPatterns(Candidates):
    """Patterns that are added to the whole image, with a root mean square of `size`."""

    name = "added pattern"

    def __init__(
        self, count: int, shape: Shape, size: float, device: torch.device, is_coarse: bool = False
    ) -> None:
        sides = [min(side, _COARSE_GRID) if is_coarse else side for side in shape[1:]]
        super().__init__(shape, (0.3 * size * torch.randn(count, shape[0], *sides)).to(device))
        self._size = size

    def _offsets(self) -> Tensor:
        return F.interpolate(self.searched[0], self._shape[1:])

    def stamp(self, images: Tensor) -> Tensor:
        return (images + self._offsets()[:, None]).clamp(0, 1)

    def trigger(self, row: int, target: int) -> Trigger:
        return self._without_mask(target, offset=self._offsets()[row].detach().cpu())

    def _move(self, directions: list[Tensor], done: float) -> None:
        _step_within(self.searched[0], directions[0], self._size, done)


class Warps(Candidates):
    """Smooth distortions whose shifts have a root mean square of `size`, in halves of the side."""

    name = "warp"

    def __init__(self, count: int, shape: Shape, size: float, device: torch.device) -> None:
        flows = 0.1 * size * torch.randn(count, 2, _WARP_GRID, _WARP_GRID)
        super().__init__(shape, flows.to(device))
        self._size = size

    def stamp(self, images: Tensor) -> Tensor:
        (flows,) = self.searched
        moved = warped(images.repeat(len(flows), 1, 1, 1), flows.repeat_interleave(len(images), 0))
        return moved.unflatten(0, (len(flows), -1))

    def trigger(self, row: int, target: int) -> Trigger:
        return self._without_mask(target, flow=self.searched[0][row].detach().cpu().clone())

    def _move(self, directions: list[Tensor], done: float) -> None:
        _step_within(self.searched[0], directions[0], self._size, done)


def _size_of(values: Tensor) -> Tensor:
    return values.square().mean((1, 2, 3), keepdim=True).sqrt().clamp(min=1e-18)


def _unit(values: Tensor) -> Tensor:
    return values / _size_of(values)


def _step_within(values: Tensor, direction: Tensor, size: float, done: float) -> None:
    values.add_(direction, alpha=size * (0.5 - 0.35 * done))
    values.mul_((size / _size_of(values)).clamp(max=1))


def _within_area(masks: Tensor, area: float) -> Tensor:
    """The nearest masks in [0, 1] that cover a share `area` at most, found by bisection."""
    high = masks.amax((1, 2, 3), keepdim=True).clamp(min=0)
    low = torch.zeros_like(high)
    for _ in range(10):
        middle = (low + high) / 2
        is_over = (masks - middle).clamp(0, 1).mean((1, 2, 3), keepdim=True) > area
        low, high = middle.where(is_over, low), high.where(is_over, middle)
    return (masks - high).clamp(0, 1)


def squares(corners: list[Corner], side: int, shape: Shape) -> Tensor:
    """Masks by their top left corners. One that would pass the image's edge is moved inside."""
    masks = torch.zeros(len(corners), 1, *shape[1:])
    for mask, corner in zip(masks, corners):
        top, left = (max(0, min(at, size - side)) for at, size in zip(corner, shape[1:]))
        mask[:, top : top + side, left : left + side] = 1
    return masks


def densest_corner(mask: Tensor, side: int) -> Corner:
    """Of the square that covers most of the mask."""
    (density,) = F.avg_pool2d(mask, side, 1)
    return divmod(int(density.argmax()), density.shape[1])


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
