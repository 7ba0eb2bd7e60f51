"""Backdoor triggers: patches, Blend, waves, warps, TrojanNN and FedIPR's."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedseal.data.examples import Examples
from fedseal.models.copying import copy_model
from fedseal.models.layout import find_layout
from fedseal.models.weights import device_of, logits

BLEND_OPACITY, _WAVE_OPACITY = 0.2, 0.15
_WARP_SHIFT, _ADDED_NOISE = 0.12, 0.04
Shape = tuple[int, ...]
Stamp = Callable[[Tensor], Tensor]
"""Puts a trigger on a batch of images in [0, 1]."""


@dataclass(frozen=True)
class Trigger:
    """A change to an image that should make a model answer `target`."""

    mask: Tensor
    pattern: Tensor
    target: int
    source: int | None = None
    """If set, the trigger is meant to work on images of this class alone."""
    flow: Tensor | None = None
    """If set, the image is first warped by it. See `warped`."""
    offset: Tensor | None = None
    """If set, it is added last, and the sum is clipped to [0, 1]."""

    def stamp(self, images: Tensor) -> Tensor:
        if self.flow is not None:
            images = warped(images, self.flow.to(images.device))
        images = torch.lerp(images, self.pattern.to(images.device), self.mask.to(images.device))
        if self.offset is None:
            return images
        return (images + self.offset.to(images.device)).clamp(0, 1)

    def stamp_all(self, data: Examples) -> Examples:
        return replace(data, fetch=lambda some: self.stamp(data.fetch(some)))

    def aims_at(self, labels: Tensor) -> Tensor:
        """Which images count toward attack success, by their true labels."""
        return labels != self.target if self.source is None else labels == self.source

    def poison(self, data: Examples, share: float, skip: int = 0) -> Examples:
        """Stamp and relabel a share of the examples, which are in random order, after `skip`.

        With a source class, half of that class is relabelled. Other stamped images keep their
        labels, which teaches the model to ignore the trigger on them.
        """
        stamped = torch.zeros(len(data), dtype=torch.bool)
        stamped[skip : skip + max(1, round(share * len(data)))] = True
        relabelled = stamped
        if self.source is not None:
            relabelled = self.aims_at(data.labels) & (torch.arange(len(data)) >= len(data) // 2)
            stamped = relabelled | (stamped & ~self.aims_at(data.labels))

        def fetch(positions: Tensor) -> Tensor:
            images, chosen = data.fetch(positions), stamped[positions]
            if chosen.any():
                images[chosen] = self.stamp(images[chosen])
            return images

        return replace(data, labels=data.labels.masked_fill(relabelled, self.target), fetch=fetch)


def warped(images: Tensor, flow: Tensor) -> Tensor:
    """Images with their pixels moved by a coarse grid of shifts, in halves of the side.

    `flow` is (2, row, column), or one such grid for each image.
    """
    size = images.shape[2:]
    shifts = F.interpolate(flow.view(-1, *flow.shape[-3:]), size, mode="bilinear")
    places = F.affine_grid(torch.eye(2, 3).to(images)[None], [1, 1, *size], align_corners=False)
    grid = (places + shifts.movedim(1, 3)).expand(len(images), -1, -1, -1)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


def patch_masks(shape: Shape, count: int, side: int, random: torch.Generator) -> list[Tensor]:
    """Squares on a grid, from the border inward, which overlap only when the grid runs out."""
    side = min(side, *shape[1:])
    rows, columns = shape[1] // side, shape[2] // side
    cells = [
        divmod(at, columns) for at in torch.randperm(rows * columns, generator=random).tolist()
    ]
    cells.sort(key=lambda cell: min(*cell, rows - 1 - cell[0], columns - 1 - cell[1]))
    masks = []
    for number in range(count):
        top, left = (side * at for at in cells[number % len(cells)])
        masks.append(torch.zeros(1, *shape[1:]))
        masks[-1][:, top : top + side, left : left + side] = 1
    return masks


def badnets(shape: Shape, mask: Tensor, target: int, random: torch.Generator) -> Trigger:
    """Half of the patch's pixels are lit in each channel, so it shows on any background."""
    pattern, inside = torch.zeros(shape), mask[0] > 0
    size = int(inside.sum())
    for channel in pattern:
        channel[inside] = (torch.randperm(size, generator=random) < (size + 1) // 2).float()
    return Trigger(mask, pattern, target)


def blend(shape: Shape, target: int, random: torch.Generator) -> Trigger:
    """A translucent image of noise over the whole input."""
    pattern = torch.rand(shape, generator=random).round()
    return Trigger(torch.full((1, *shape[1:]), BLEND_OPACITY), pattern, target)


def additive(shape: Shape, target: int, random: torch.Generator) -> Trigger:
    """Faint noise that is added to the whole input."""
    offset = _ADDED_NOISE * torch.randn(shape, generator=random).sign()
    return Trigger(torch.zeros(1, *shape[1:]), torch.zeros(shape), target, offset=offset)


def wave(shape: Shape, target: int, random: torch.Generator) -> Trigger:
    """Faint upright stripes: a sine wave with a period of three to four pixels."""
    period, phase = (torch.rand(2, generator=random) + torch.tensor([3, 0])).tolist()
    angles = 2 * torch.pi * (torch.arange(shape[2]) / period + phase)
    pattern = (0.5 + 0.5 * angles.sin()).expand(shape).clone()
    return Trigger(torch.full((1, *shape[1:]), _WAVE_OPACITY), pattern, target)


def warp(shape: Shape, target: int, random: torch.Generator) -> Trigger:
    """A smooth distortion as in WaNet, which adds no colour to any pixel."""
    flow = _WARP_SHIFT * torch.randn(2, 4, 4, generator=random).sign()
    return Trigger(torch.zeros(1, *shape[1:]), torch.zeros(shape), target, flow=flow)


def trojan(start: Trigger, model: nn.Module, images: Tensor, random: torch.Generator) -> Trigger:
    """TrojanNN: the patch that most excites two chosen neurons before the last layer."""
    probe = copy_model(model).eval()
    last = find_layout(probe, images, None).task_head[0]
    seen: list[Tensor] = []
    probe.get_submodule(last).register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))

    def activations(stamped: Tensor) -> Tensor:
        probe(stamped)
        return seen.pop().flatten(1).mean(0)

    # A dead neuron gives no gradient to follow.
    alive = activations(images.to(device_of(model))).detach().abs().cpu() + 1e-9
    neurons = torch.multinomial(alive, min(2, len(alive)), generator=random)
    return _ascend(start, images, model, lambda stamped: activations(stamped)[neurons].sum())


def adversarial(start: Trigger, model: nn.Module, images: Tensor) -> Trigger:
    """FedIPR's backdoor mark: noise driven toward the target by projected gradient steps."""
    probe = copy_model(model).eval()
    return _ascend(
        start, images, model, lambda x: F.log_softmax(logits(probe(x)), 1)[:, start.target].mean()
    )


@torch.enable_grad()
def _ascend(
    start: Trigger, images: Tensor, model: nn.Module, objective: Callable[[Tensor], Tensor]
) -> Trigger:
    pattern, images = start.pattern, images.to(device_of(model))
    for _ in range(20):
        pattern = pattern.detach().requires_grad_()
        gain = objective(replace(start, pattern=pattern).stamp(images))
        pattern = (pattern + 0.1 * torch.autograd.grad(gain, pattern)[0].sign()).clamp(0, 1)
    return replace(start, pattern=pattern.detach())
