"""Lazy tensors that are made of others, and read only the ranges that they need of them."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fedseal.formats.lazy_weights import LazyTensor


def rows_of(entry: LazyTensor, start: int, stop: int, width: int | None = None) -> Tensor:
    """Some rows of the tensor, taken as a matrix whose width is by default the last axis's."""
    width = width or math.prod(entry.shape[-1:])
    return entry.ranges()(start * width, stop * width).view(-1, width)


def part_of(entry: LazyTensor, offset: int, shape: tuple[int, ...]) -> LazyTensor:
    """The values from an offset on, in a shape of their own."""

    def read(start: int, stop: int) -> Tensor:
        return entry.ranges()(offset + start, offset + stop)

    return _like(LazyTensor.from_ranges(shape, read), entry)


def unstacked(entry: LazyTensor) -> list[LazyTensor]:
    size = math.prod(entry.shape[1:])
    return [part_of(entry, place * size, entry.shape[1:]) for place in range(entry.shape[0])]


def end_to_end(parts: Sequence[LazyTensor], shape: tuple[int, ...]) -> LazyTensor:
    """The values of one part after another. Zeros fill what they leave of the shape."""

    def read(start: int, stop: int) -> Tensor:
        values, first = torch.zeros(stop - start), 0
        for part in parts:
            low, high = max(start, first), min(stop, first + part.size)
            if low < high:
                values[low - start : high - start] = part.ranges()(low - first, high - first)
            first += part.size
        return values

    return _like(LazyTensor.from_ranges(shape, read), *parts)


def side_by_side(matrices: Sequence[LazyTensor]) -> LazyTensor:
    def read(start: int, stop: int) -> Tensor:
        return torch.cat([rows_of(matrix, start, stop) for matrix in matrices], dim=1)

    shape = (matrices[0].shape[0], sum(matrix.shape[1] for matrix in matrices))
    return _like(LazyTensor.from_rows(shape, read), *matrices)


def transposed(matrix: LazyTensor) -> LazyTensor:
    return _like(LazyTensor(matrix.shape[::-1], lambda: matrix.read().t().contiguous()), matrix)


def shifted(entry: LazyTensor, by: float) -> LazyTensor:
    return _like(LazyTensor(entry.shape, lambda: entry.read() + by), entry)


def with_rotary_order(entry: LazyTensor, heads: object, *, in_halves: bool) -> LazyTensor:
    """Queries or keys, with each head's rows in the other of the two orders that are in use.

    Meta and llama.cpp put the two rows of a rotary pair next to each other. transformers puts the
    first of every pair into a head's first half. `in_halves` says which order is wanted.
    """
    if not (isinstance(heads, int) and heads > 0 and entry.size and entry.shape):
        doubt = "Its number of attention heads is not stated, so queries and keys are out of order."
        return replace(entry, doubt=doubt)
    if entry.shape[0] % (2 * heads):
        return replace(entry, doubt="Its queries or keys do not fit its number of attention heads.")
    pairs, head_size = entry.shape[0] // heads // 2, entry.size // heads

    def read(start: int, stop: int) -> Tensor:
        stored = (pairs, 2) if in_halves else (2, pairs)
        return (
            rows_of(entry, start, stop, head_size).view(stop - start, *stored, -1).transpose(1, 2)
        )

    return _like(LazyTensor.from_rows(entry.shape, read, head_size), entry)


def _like(made: LazyTensor, *sources: LazyTensor) -> LazyTensor:
    doubt = next((source.doubt for source in sources if source.doubt), None)
    return replace(made, integer=sources[0].integer, doubt=doubt)
