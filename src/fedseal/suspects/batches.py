"""Cutting and joining batches of any form: a tensor, or a tuple or mapping of tensors."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from fedseal.models.calls import Inputs, map_tensors

_ROWS_AT_ONCE = 64


def first_input(inputs: Inputs) -> Tensor:
    if isinstance(inputs, Tensor):
        return inputs
    return next(iter(inputs.values() if isinstance(inputs, Mapping) else inputs))


def count_of(inputs: Inputs) -> int:
    return len(first_input(inputs))


def rows_of(inputs: Inputs, rows: slice | Tensor) -> Inputs:
    return map_tensors(lambda tensor: tensor[rows], inputs)


def slices(count: int, size: int = _ROWS_AT_ONCE) -> Iterator[slice]:
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def joined(batches: Sequence[Inputs]) -> Inputs:
    if isinstance(batches[0], Tensor):
        return torch.cat(list(batches))
    if isinstance(batches[0], Mapping):
        return {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}
    return tuple(torch.cat(parts) for parts in zip(*batches))
