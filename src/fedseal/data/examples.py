"""Labelled examples that are fetched by position, from memory or from a user's data set."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from fedseal.randomness import seeded

_VALUES_OF_VOLUMES = 1 << 22


def rows_at_once(probe: Any, most: int) -> int:
    """How many rows to fetch together, given a batch of two. Few volumes fill the memory."""
    volumes = [leaf for leaf in tree_leaves(probe) if isinstance(leaf, Tensor) and leaf.ndim > 4]
    values_a_row = max(sum(volume.numel() for volume in volumes) // 2, 1)
    return max(min(most, _VALUES_OF_VOLUMES // values_a_row), 1)


def as_input(values: Tensor, white: int = 255) -> Tensor:
    """What a model is given: bytes become floats in [0, 1], and token ids stay integers."""
    if values.dtype == torch.uint8:
        return values / white
    return values.float() if values.is_floating_point() else values.long()


@dataclass(frozen=True)
class Examples:
    """Inputs and their targets. A batch of inputs is a tensor, a tuple or a dict."""

    labels: Tensor
    """A whole number for each example: its target, or 0 where `fetch_pairs` gives that."""
    fetch: Callable[[Tensor], Any]
    in_memory: bool = True
    """Fetching is then cheap, draws no random numbers, and is safe from several threads."""
    fetch_pairs: Callable[[Tensor], tuple[Any, Any]] | None = None
    """Inputs with targets that are not class numbers. One random crop may apply to both."""

    def __len__(self) -> int:
        return len(self.labels)

    def subset(self, positions: Tensor) -> "Examples":
        return replace(
            self,
            labels=self.labels[positions],
            fetch=lambda some: self.fetch(positions[some]),
            fetch_pairs=(lambda some: self.pairs(positions[some])) if self.fetch_pairs else None,
        )

    def pairs(self, positions: Tensor) -> tuple[Any, Any]:
        """A batch of inputs, and its targets."""
        if self.fetch_pairs:
            return self.fetch_pairs(positions)
        return self.fetch(positions), self.labels[positions]

    def first(self, most: int) -> "Examples":
        return self.subset(torch.arange(min(most, len(self))))

    def inputs(self) -> Any:
        return self.fetch(torch.arange(len(self)))

    def batches(self, size: int) -> Iterator[Any]:
        return map(self.fetch, torch.arange(len(self)).split(size))

    def probe(self) -> Any:
        """Two inputs, with which to learn a model's structure."""
        with seeded(0, "probe"):
            return self.fetch(torch.tensor([0, len(self) - 1]))


def from_tensors(inputs: Tensor, labels: Tensor) -> Examples:
    return Examples(labels.long(), lambda positions: as_input(inputs[positions]))
