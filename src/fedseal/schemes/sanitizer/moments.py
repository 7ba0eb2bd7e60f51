"""The second moments of what a linear or convolutional layer is given."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from types import EllipsisType
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedseal.models.watching import watching

Layer = nn.Linear | nn.Conv2d
_WIDEST_BLOCK, _MOST_ROWS = 1024, 4096
INPUT_DAMPING = 0.03


def layers_of(model: nn.Module) -> list[Layer]:
    return [module for module in model.modules() if isinstance(module, Layer)]


class Directions(NamedTuple):
    """Some directions in a block of inputs. An input `x` holds `coordinates @ x` of each column."""

    columns: Tensor
    coordinates: Tensor
    ratios: Tensor


class Moments:
    """Of rows of values, in blocks on the diagonal."""

    def __init__(self) -> None:
        self._sums: list[Tensor] = []
        self.rows, self._rows_an_image = 0, 1.0

    def observe(self, values: Tensor, images: int) -> None:
        rows = values.flatten(0, -2)
        self._rows_an_image = max(1.0, len(rows) / images)
        if len(rows) > _MOST_ROWS:
            rows = rows[torch.randperm(len(rows))[:_MOST_ROWS]]
        blocks = rows.float().tensor_split(-(-rows.shape[1] // _WIDEST_BLOCK), 1)
        with torch.autocast(rows.device.type, enabled=False):
            moments = [block.T @ block for block in blocks]
        self._sums = [a + b for a, b in zip(self._sums, moments)] if self._sums else moments
        self.rows += len(rows)

    def unused(
        self, damping: float, rival: "Moments | None" = None, weight: float = 1.0
    ) -> list[Tensor]:
        """Blocks that keep the directions which these rows do not use, and remove the others.

        A direction is used if its moment is over `damping` times the mean of all. It must also
        be over `weight` times its moment in the `rival` rows.
        """
        mean, blocks = self._mean(), []
        for number, block in enumerate(self._sums):
            kept = damping * torch.eye(len(block), device="cpu", dtype=torch.float64)
            if rival and rival.rows:
                kept += weight * self.rows / rival.rows * (rival._sums[number] / mean).cpu()
            solved = torch.linalg.solve(kept + (block / mean).cpu(), kept, left=False)
            blocks.append(solved.float().to(block.device))
        return blocks

    def directions_of(self, rival: "Moments") -> list[Directions]:
        """For each block, where the rival's moment is greater than this one, and by what ratio."""
        mean, blocks = self._mean(), []
        for block, other in zip(self._sums, rival._sums):
            damping = INPUT_DAMPING * torch.eye(len(block), device="cpu", dtype=torch.float64)
            root = torch.linalg.cholesky(damping + (block / mean).cpu())
            whitening = torch.linalg.inv(root).float()
            scaled = self.rows / rival.rows * (other / mean).cpu()
            ratios, vectors = torch.linalg.eigh(whitening @ scaled @ whitening.T)
            vectors, ratios = vectors[:, ratios > 1], ratios[ratios > 1]
            parts = root.float() @ vectors, vectors.T @ whitening, ratios
            blocks.append(Directions(*(part.to(block.device) for part in parts)))
        return blocks

    def _mean(self) -> Tensor:
        return torch.cat([block.diagonal() for block in self._sums]).mean().clamp(min=1e-30)

    def damped_inverses(self, damping: float) -> list[Tensor]:
        """Where an image gives few rows, the measured ones leave out directions that others use."""
        return self.unused(damping + 1 / self._rows_an_image)


def times(matrix: Tensor, blocks: list[Tensor]) -> Tensor:
    parts = matrix.split([len(block) for block in blocks], 1)
    return torch.cat([part @ block for part, block in zip(parts, blocks)], 1)


class LayerInputs:
    """A layer's inputs as rows, and the part of its weight that multiplies them.

    On a tiny feature map, the rim of a kernel meets only padding. It is left out, so it stays as
    it was, and the moments of the rest need fewer blocks.
    """

    def __init__(self, layer: Layer, example: Tensor) -> None:
        self.layer, self.clean = layer, Moments()
        self._part: tuple[EllipsisType | slice, ...] = (...,)
        if isinstance(layer, nn.Conv2d):
            self._part += tuple(_taps_in_use(layer, n, example.shape[2 + n]) for n in (0, 1))

    @cached_property
    def inverses(self) -> list[Tensor]:
        """Of the clean moments, for both steps and shrinking. Ask only after measuring them."""
        return self.clean.damped_inverses(INPUT_DAMPING)

    @property
    def weight(self) -> Tensor:
        """A fresh view, because a layer may replace its weight's data whenever it is called."""
        return self.part(self.layer.weight.detach())

    def part(self, weight: Tensor) -> Tensor:
        """A view of the weight, or of a tensor of its shape."""
        return weight[self._part]

    def rows(self, values: Tensor) -> Tensor:
        """What each output is computed from. In a large image, only some of the places."""
        if isinstance(layer := self.layer, nn.Linear):
            return values
        strides = tuple(max(s, side // 16 | 1) for s, side in zip(layer.stride, values.shape[2:]))
        rows = F.unfold(values, layer.kernel_size, layer.dilation, _padding(layer), strides).mT
        return self.part(rows.unflatten(2, (-1, *layer.kernel_size))).flatten(2)


@torch.no_grad()
def moments_of_changes(
    model: nn.Module, layers: Sequence[LayerInputs], pairs: Iterable[tuple[Tensor, Tensor]]
) -> list[Moments]:
    """How stamps move each layer's inputs. A pair is some clean images, and the same stamped."""
    measured = {inputs.layer: (inputs, Moments()) for inputs in layers}
    waiting: dict[Layer, list[Tensor]] = {layer: [] for layer in measured}

    def remember(layer: Layer, values: Tensor, _: Tensor) -> None:
        waiting[layer].append(values.clone())

    def compare(layer: Layer, values: Tensor, _: Tensor) -> None:
        # A model that routes its inputs may give a layer other rows for stamped images.
        if waiting[layer] and (before := waiting[layer].pop(0)).shape == values.shape:
            inputs, changes = measured[layer]
            changes.observe(inputs.rows(values - before), len(clean))

    for clean, stamped in pairs:
        for images, observe in (clean, remember), (stamped, compare):
            with watching(measured, observe):
                model(images)
    return [changes for _, changes in measured.values()]


def _padding(layer: nn.Conv2d) -> tuple[int, ...]:
    if layer.padding == "same":
        return tuple(gap * (side // 2) for gap, side in zip(layer.dilation, layer.kernel_size))
    return (0, 0) if isinstance(layer.padding, str) else layer.padding


def _taps_in_use(layer: nn.Conv2d, axis: int, side: int) -> slice:
    if layer.padding_mode != "zeros" or isinstance(layer.padding, str):
        return slice(None)
    gap, padding = layer.dilation[axis], layer.padding[axis]
    offsets = range(0, gap * layer.kernel_size[axis], gap)
    starts = range(-padding, side + padding - offsets[-1], layer.stride[axis])
    used = [at // gap for at in offsets if any(0 <= start + at < side for start in starts)]
    return slice(used[0], used[-1] + 1) if used else slice(None)
