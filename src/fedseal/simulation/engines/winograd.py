"""Convolution with a fraction of the multiplications, by Winograd's minimal filtering.

The image is cut into overlapping tiles. Tiles and kernels are transformed so that convolving them
becomes one matrix product for each point of a tile, and the products are transformed back.
Lavin and Gray, Fast Algorithms for Convolutional Neural Networks.
"""

from functools import cache
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

_WIDEST_TILE = 9  # rounding errors double with each further point


class _Transforms(NamedTuple):
    """Matrices with a row for each point."""

    inputs: Tensor
    kernels: Tensor
    outputs: Tensor


@cache
def _transforms(kernel: int, step: int) -> _Transforms:
    """Toom-Cook's matrices, at evenly spaced angles, which keeps rounding errors small."""
    points = kernel + step - 1
    angles = torch.arange(points, dtype=torch.float64)[:, None] * torch.pi / points

    def evaluation(length: int) -> Tensor:
        powers = torch.arange(length)
        return angles.sin() ** powers * angles.cos() ** powers.flip(0)

    kernels = torch.kron(evaluation(kernel), evaluation(kernel))
    matrices = evaluation(points).inverse().T, kernels, evaluation(step)
    return _Transforms(*(matrix.float().contiguous() for matrix in matrices))


def _on_both_axes(matrix: Tensor, tiles: Tensor) -> Tensor:
    """Transforms the first two axes."""
    rows, side = matrix.shape
    half = (matrix @ tiles.reshape(side, -1)).view(rows, side, -1)
    return torch.bmm(matrix.expand(rows, -1, -1), half)


def _tiles(images: Tensor, side: int, step: int) -> Tensor:
    """A view as (row, column, image, tile's row, tile's column, channel)."""
    return images.unfold(2, side, step).unfold(3, side, step).permute(4, 5, 0, 2, 3, 1)


def _empty_images(count: int, channels: int, height: int, width: int) -> Tensor:
    return torch.empty(count, channels, height, width, memory_format=torch.channels_last)


class _Convolution(torch.autograd.Function):
    """Without padding or bias, on images whose outputs are a whole number of steps."""

    @staticmethod
    def forward(context: Any, images: Tensor, weight: Tensor, step: int) -> Tensor:
        (count, _, height, width), (fan_out, fan_in, kernel, _) = images.shape, weight.shape
        transforms, side = _transforms(kernel, step), kernel + step - 1
        inputs = _on_both_axes(transforms.inputs, _tiles(images, side, step))
        inputs = inputs.view(side**2, -1, fan_in)
        kernels = transforms.kernels @ weight.permute(2, 3, 0, 1).reshape(kernel**2, -1)
        kernels = kernels.view(-1, fan_out, fan_in)
        context.save_for_backward(inputs, kernels)
        context.sizes = images.shape, kernel, step
        outputs = _empty_images(count, fan_out, height - kernel + 1, width - kernel + 1)
        tiles = _tiles(outputs, step, step)
        tiles.copy_(_on_both_axes(transforms.outputs.T, inputs @ kernels.mT).view(tiles.shape))
        return outputs

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (inputs, kernels), (shape, kernel, step) = context.saved_tensors, context.sizes
        transforms, (points, fan_out, fan_in) = _transforms(kernel, step), kernels.shape
        outputs = _on_both_axes(transforms.outputs, _tiles(gradient, step, step))
        outputs = outputs.view(points, -1, fan_out)
        of_images = of_weight = None
        if context.needs_input_grad[1]:
            flat = transforms.kernels.T @ (outputs.mT @ inputs).view(points, -1)
            of_weight = flat.view(kernel, kernel, fan_out, fan_in).permute(2, 3, 0, 1)
        if context.needs_input_grad[0]:
            of_images = _empty_images(*shape).zero_()
            tiles = _tiles(of_images, kernel + step - 1, step)
            parts = _on_both_axes(transforms.inputs.T, outputs @ kernels).view(tiles.shape)
            # Tiles overlap, so they are added in blocks that do not.
            blocks = [slice(at, at + step) for at in range(0, len(tiles), step)]
            for block in product(blocks, blocks):
                tiles[block].add_(parts[block])
        return of_images, of_weight, None


def convolve(
    images: Tensor, weight: Tensor, bias: Tensor | None, padding: tuple[int, ...], step: int
) -> Tensor:
    """As `conv2d` with a square kernel and stride 1. A tile gives `step` x `step` outputs."""
    (above, left), kernel = padding, weight.shape[2]
    height, width = (size + 2 * pad - kernel + 1 for size, pad in zip(images.shape[2:], padding))
    margins = left, left + -width % step, above, above + -height % step
    outputs = _Convolution.apply(F.pad(images, margins) if any(margins) else images, weight, step)
    if height % step or width % step:
        outputs = outputs[:, :, :height, :width].contiguous(memory_format=torch.channels_last)
    return outputs if bias is None else outputs.add_(bias[:, None, None])


@cache
def best_step(count: int, height: int, width: int, kernels: tuple[int, ...]) -> int | None:
    """For outputs of this size and a weight of that shape. None if plain convolution is as fast."""
    fan_out, fan_in, kernel, _ = kernels

    def cost(step: int) -> float:
        """In plain convolution's multiplications. The factors were measured on a Xeon."""
        tiles = count * -(-height // step) * -(-width // step)
        a_point = fan_in * fan_out * (1.6 * tiles + 50) + 56 * tiles * (fan_in + fan_out)
        return a_point * (kernel + step - 1) ** 2

    step = min(range(2, _WIDEST_TILE - kernel + 2), key=cost, default=None)
    plain = count * height * width * fan_in * fan_out * kernel**2
    return step if step and cost(step) < 0.8 * plain else None
