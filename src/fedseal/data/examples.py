"""Labelled examples that are fetched by position, from memory or from a user's data set."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Subset

from fedseal.errors import FedsealError, first_line
from fedseal.randomness import seeded


def as_input(values: Tensor) -> Tensor:
    """What a model is given: bytes become floats in [0, 1], and token ids stay integers."""
    if values.dtype == torch.uint8:
        return values / 255
    return values.float() if values.is_floating_point() else values.long()


@dataclass(frozen=True)
class Examples:
    labels: Tensor
    fetch: Callable[[Tensor], Tensor]
    in_memory: bool = True
    """Fetching is then cheap, draws no random numbers, and is safe from several threads."""

    def __len__(self) -> int:
        return len(self.labels)

    def subset(self, positions: Tensor) -> "Examples":
        return replace(
            self, labels=self.labels[positions], fetch=lambda some: self.fetch(positions[some])
        )

    def first(self, most: int) -> "Examples":
        return self.subset(torch.arange(min(most, len(self))))

    def inputs(self) -> Tensor:
        return self.fetch(torch.arange(len(self)))

    def batches(self, size: int) -> Iterator[Tensor]:
        return map(self.fetch, torch.arange(len(self)).split(size))

    def probe(self) -> Tensor:
        """Two inputs, with which to learn a model's structure."""
        with seeded(0, "probe"):
            return self.fetch(torch.tensor([0, len(self) - 1]))


def from_tensors(inputs: Tensor, labels: Tensor) -> Examples:
    return Examples(labels.long(), lambda positions: as_input(inputs[positions]))


def from_dataset(dataset: Any, what: str = "The data set") -> Examples:
    """Any map-style data set of (input, label) pairs. Only its labels are kept in memory."""

    def fetch(positions: Tensor) -> Tensor:
        inputs = [torch.as_tensor(dataset[at][0]) for at in positions.tolist()]
        if len({item.shape for item in inputs}) > 1:
            raise FedsealError(f"{what} gives inputs of several shapes. Resize or pad them.")
        return as_input(torch.stack(inputs))

    def label(position: int) -> int:
        value = torch.as_tensor(dataset[position][1])
        return int(value.argmax() if value.numel() > 1 else value)

    try:
        with seeded(0, "labels"):
            labels = torch.tensor([label(at) for at in range(len(dataset))], dtype=torch.long)
            if not len(labels):
                raise FedsealError(f"{what} is empty.")
            fetch(torch.tensor([0]))
    except (TypeError, ValueError, IndexError, KeyError, RuntimeError) as error:
        raise FedsealError(
            f"{what} must have a length and give (tensor, class number) pairs by index "
            f"({first_line(error)}). For PIL images add torchvision's ToTensor()."
        ) from None
    return Examples(labels, fetch, in_memory=False)


def probe_of(dataset: Any) -> Tensor:
    """A batch of a data set's first input, without a pass over its labels."""
    return from_dataset(Subset(dataset, [0])).probe()


@dataclass(frozen=True)
class Corpus:
    """A whole data set, with its classes numbered from 0."""

    train: Examples
    test: Examples
    class_names: list[str]
    owners: list[Tensor] | None = None
    """Positions in `train` for each client, where the data came already divided."""
    recompressed: bool = False
