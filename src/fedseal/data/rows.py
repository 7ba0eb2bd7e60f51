"""Joining the rows of a user's data set into a batch of inputs and a batch of targets."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

Collate = Callable[[list[Any]], Any]
Convert = Callable[[Tensor], Tensor]
_TARGET_NAMES = ("labels", "label")
_IMAGE_NAMES = ("image", "img")
_TARGET_NAMES_OF_AN_IMAGE = (*_TARGET_NAMES, "seg", "mask", "target")


class RaggedRows(ValueError):
    """Rows whose shapes differ, and so cannot be stacked."""


class UnmatchedRows(ValueError):
    """Rows whose entries are not the model's arguments. The message follows the data set's name."""


def collated(
    rows: list[Any],
    collate_fn: Collate | None,
    strict: bool,
    convert: Convert,
    forward: inspect.Signature | None = None,
) -> tuple[Any, Any]:
    """Inputs and targets. Unless `strict`, items after a row's first two are ignored.

    `convert` is applied to each input that is a single tensor. `forward` is the model's, and
    decides which entries of a dict it is given. Without it, the model takes one image.
    """
    if collate_fn:
        inputs, targets = _split(collate_fn(rows), strict, forward)
        return as_given(inputs), as_given(targets)
    crops = (crop for row in rows for crop in _crops_of(row))
    inputs, targets = zip(*(_split(crop, strict, forward) for crop in crops))
    if not _is_nested(inputs[0]):
        inputs = tuple(convert(_plain(item)) for item in inputs)
    return as_given(_stacked(inputs)), as_given(_stacked(targets))


def as_given(batch: Any) -> Any:
    """The batch in plain containers, with NumPy's default float64 as the float32 of models."""
    batch = dict(batch) if isinstance(batch, Mapping) else batch
    batch = tree_map_only(Tensor, _plain, batch)
    return tree_map_only(Tensor, lambda t: t.float() if t.dtype == torch.float64 else t, batch)


def forward_of(model: nn.Module | None) -> inspect.Signature | None:
    """A TorchScript model has no signature, and is refused where models are examined."""
    if model is None or isinstance(model, torch.jit.ScriptModule):
        return None
    return inspect.signature(model.forward)


def _plain(item: Any) -> Tensor:
    """A subclass such as MONAI's MetaTensor would copy its records in every layer of the model."""
    tensor = torch.as_tensor(item)
    return tensor if type(tensor) is Tensor else tensor.as_subclass(Tensor)


def _crops_of(row: Any) -> list[Any]:
    """MONAI's samplers make a list of labelled dicts from each volume, and all join the batch."""
    is_list = isinstance(row, list) and len(row) > 0
    if is_list and all(isinstance(crop, Mapping) and _target_name(crop) for crop in row):
        return list(row)
    return [row]


def _target_name(row: Mapping[str, Any]) -> str | None:
    has_image = any(name in row for name in _IMAGE_NAMES)
    names = _TARGET_NAMES_OF_AN_IMAGE if has_image else _TARGET_NAMES
    return next((name for name in names if name in row), None)


def _taken_by(forward: inspect.Signature | None, entries: dict[str, Any]) -> Any:
    """The entries as keywords if the model takes them so, and otherwise the one that it can take.

    Beside an image, transforms leave records such as its spacing, which are no inputs.
    """
    image = next((name for name in _IMAGE_NAMES if name in entries), None)
    if forward is None:
        return entries[image] if image else entries
    named = {name: value for name, value in entries.items() if name in forward.parameters}
    # A wrapper's forward(*args, **kwargs) accepts any name, which the model inside may not.
    is_wrapped_image = list(entries) == [image] and not named
    if _accepts(forward, **entries) and not (is_wrapped_image and _accepts(forward, None)):
        return entries
    if image in named and _accepts(forward, **named):
        return named
    if (image or len(entries) == 1) and not named and _accepts(forward, None):
        return entries[image or next(iter(entries))]
    raise UnmatchedRows(
        f"gives {', '.join(map(str, entries)) or 'no input'}, and the model's forward() takes "
        f"{', '.join(forward.parameters)}. Name them alike, or call the only input 'image'."
    )


def _accepts(forward: inspect.Signature, /, *arguments: Any, **keywords: Any) -> bool:
    try:
        forward.bind(*arguments, **keywords)
    except TypeError:
        return False
    return True


def _split(row: Any, strict: bool, forward: inspect.Signature | None) -> tuple[Any, Any]:
    if isinstance(row, Mapping):
        name = _target_name(row)
        if name is None:
            raise ValueError(f"a row has {', '.join(map(str, row))}, and no 'labels' or 'label'")
        # Columns of raw text usually stay beside their tokens.
        left_out = (name, *_TARGET_NAMES)
        inputs = {k: v for k, v in row.items() if k not in left_out and not isinstance(v, str)}
        return _taken_by(forward, inputs), row[name]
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
    tensors = [_plain(item) for item in items]
    if len({tensor.shape for tensor in tensors}) > 1:
        raise RaggedRows
    return torch.stack(tensors)
