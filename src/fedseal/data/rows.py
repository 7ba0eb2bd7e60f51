"""Joining the rows of a user's data set into a batch of inputs and a batch of targets."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

Collate = Callable[[list[Any]], Any]
Convert = Callable[[Tensor], Tensor]
_TARGET_NAMES = ("labels", "label")


class RaggedRows(ValueError):
    """Rows whose shapes differ, and so cannot be stacked."""


def collated(
    rows: list[Any], collate_fn: Collate | None, strict: bool, convert: Convert
) -> tuple[Any, Any]:
    """Inputs and targets. Unless `strict`, items after a row's first two are ignored.

    `convert` is applied to each input that is a single tensor.
    """
    if collate_fn:
        inputs, targets = _split(collate_fn(rows), strict)
        return as_given(inputs), as_given(targets)
    inputs, targets = zip(*(_split(row, strict) for row in rows))
    if not _is_nested(inputs[0]):
        inputs = tuple(convert(torch.as_tensor(item)) for item in inputs)
    return as_given(_stacked(inputs)), as_given(_stacked(targets))


def as_given(batch: Any) -> Any:
    """The batch in plain containers, with NumPy's default float64 as the float32 of models."""
    batch = dict(batch) if isinstance(batch, Mapping) else batch
    return tree_map_only(Tensor, lambda t: t.float() if t.dtype == torch.float64 else t, batch)


def _split(row: Any, strict: bool) -> tuple[Any, Any]:
    if isinstance(row, Mapping):
        name = next((name for name in _TARGET_NAMES if name in row), None)
        if name is None:
            raise ValueError(f"a row has {', '.join(map(str, row))}, and no 'labels' or 'label'")
        # Columns of raw text usually stay beside their tokens.
        inputs = {k: v for k, v in row.items() if k not in _TARGET_NAMES and not isinstance(v, str)}
        return inputs, row[name]
    if not isinstance(row, tuple | list):
        raise ValueError(f"a row is one {type(row).__name__}")
    if len(row) < 2 or (strict and len(row) > 2):
        raise ValueError(f"a row has {len(row)} items; write several inputs as ((a, b), target)")
    return row[0], row[1]


def _is_nested(item: Any) -> bool:
    """A list of numbers is one tensor, and a tuple of tensors is several."""
    parts = Tensor | np.ndarray | Mapping
    is_several = isinstance(item, tuple | list) and any(isinstance(part, parts) for part in item)
    return is_several or isinstance(item, Mapping)


def _stacked(items: Sequence[Any]) -> Any:
    first = items[0]
    if isinstance(first, str | bytes):
        return list(items)
    if isinstance(first, Mapping):
        return {name: _stacked([item[name] for item in items]) for name in first}
    if _is_nested(first):
        return tuple(map(_stacked, zip(*items, strict=True)))
    tensors = [torch.as_tensor(item) for item in items]
    if len({tensor.shape for tensor in tensors}) > 1:
        raise RaggedRows
    return torch.stack(tensors)
