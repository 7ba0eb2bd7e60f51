"""Sorting a checkpoint into its models, its records, and the training state that stays behind."""

import re
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor

from fedseal.errors import FedsealError
from fedseal.formats.writing.private import is_credential

_OPTIMISER = re.compile(r"(\w*_)?(optimi[sz]ers?|optims?)([._].*|\d+)?", re.IGNORECASE)
_OPTIMISER_ENTRIES = {"param_groups", "ax", "exp_avg", "momentum_buffer", "square_avg"}
_MOST_LOOSE_VALUES = 4096
_MAX_DEPTH = 32
_DROPPED = object()


@dataclass
class SortedCheckpoint:
    """A checkpoint without what a recipient must not get."""

    content: Any = None
    state_dicts: dict[str, Mapping[str, Any]] = field(default_factory=dict)
    """By their place in the checkpoint, which is "" for a bare one."""
    left_out: dict[str, str] = field(default_factory=dict)
    """The reason for each entry that was removed, by its place."""


def sort_checkpoint(checkpoint: Any) -> SortedCheckpoint:
    """Finds the state dictionaries, and removes from the checkpoint what could repeat them."""
    found = SortedCheckpoint()
    checkpoint = _without_optimisers(checkpoint, "", found, _MAX_DEPTH)
    found.content = {} if checkpoint is _DROPPED else checkpoint
    found.state_dicts = dict(_state_dicts(found.content, ""))
    models = list(found.state_dicts.values()) or list(_named_matrices(found.content))
    if models:
        limit = min(_MOST_LOOSE_VALUES, max(map(_count_values, models)) // 2)
        found.content = _without_loose_values(found.content, "", found, models, limit)
    return found


def is_array(value: Any) -> bool:
    return isinstance(value, Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind != "O")


def is_matrix(value: Any) -> bool:
    return is_array(value) and is_shape_of_matrix(value.shape)


def is_shape_of_matrix(shape: Sequence[int]) -> bool:
    return len(shape) == 2 or sum(size > 1 for size in shape) >= 2


def arrays_in(node: Any, place: str = "") -> Iterator[tuple[str, Any]]:
    """Every tensor and NumPy array under its place, however deep it lies."""
    if is_array(node):
        yield place, node
    for name, child in _children(node):
        yield from arrays_in(child, _inside(place, name))


def _children(node: Any) -> list[tuple[Any, Any]]:
    if isinstance(node, Mapping):
        return list(node.items())
    if isinstance(node, Namespace | SimpleNamespace):
        return list(vars(node).items())
    if isinstance(node, np.ndarray) and not is_array(node):
        return list(enumerate(node.flat))
    return list(enumerate(node)) if isinstance(node, list | tuple | set | frozenset) else []


def _inside(place: str, name: object) -> str:
    return f"{place}.{name}" if place else str(name)


def _with_children(node: Any, children: dict[Any, Any]) -> Any:
    """The container with these children. A dictionary is changed in place, to keep its type."""
    if all(children[name] is child for name, child in _children(node)):
        return node
    if all(child is _DROPPED for child in children.values()):
        return _DROPPED
    if isinstance(node, Mapping | Namespace | SimpleNamespace):
        entries: Any = node if isinstance(node, Mapping) else vars(node)
        for name, child in children.items():
            if child is _DROPPED:
                del entries[name]
            else:
                entries[name] = child
        return node
    items = [None if child is _DROPPED else child for child in children.values()]  # keeps places
    return tuple(items) if isinstance(node, tuple) else items


def _without_optimisers(node: Any, place: str, found: SortedCheckpoint, depth: int) -> Any:
    """Removes optimisers, some of which keep the exact weights, and credentials."""
    if not depth:
        raise FedsealError("The checkpoint contains itself. Save the model's state_dict() alone.")
    children = {}
    for name, child in _children(node):
        inside = _inside(place, name)
        if is_credential(name, child):
            found.left_out[inside], children[name] = "a credential", _DROPPED
        elif _is_optimiser(str(name), child):
            found.left_out[inside], children[name] = "optimiser state", _DROPPED
        else:
            children[name] = _without_optimisers(child, inside, found, depth - 1)
    return _with_children(node, children)


def _is_optimiser(name: str, node: Any) -> bool:
    if isinstance(node, Mapping) and not _OPTIMISER_ENTRIES.isdisjoint(node):
        return not _has_layer_names(node)
    # An optimiser's options hold no arrays, and a layer may have such a name.
    is_named = _OPTIMISER.fullmatch(name) and not name.endswith(("weight", "bias"))
    return bool(is_named) and any(True for _ in arrays_in(node))


def _has_layer_names(node: Any) -> bool:
    """Whether a dictionary names a matrix as PyTorch's modules do."""
    return isinstance(node, Mapping) and any(
        is_matrix(value) and ("." in str(name) or hasattr(node, "_metadata"))
        for name, value in node.items()
    )


def _state_dicts(node: Any, place: str) -> Iterator[tuple[str, Mapping[str, Any]]]:
    if _has_layer_names(node):
        yield place, node
    for name, child in _children(node):
        yield from _state_dicts(child, _inside(place, name))


def _named_matrices(node: Any) -> Iterator[Mapping[str, Any]]:
    entries = node.items() if isinstance(node, Mapping) else ()
    if any(is_matrix(value) and not str(name).isdigit() for name, value in entries):
        yield node
    for _, child in _children(node):
        yield from _named_matrices(child)


def _count_values(node: Any) -> int:
    if is_array(node):
        return int(np.prod(node.shape))
    if isinstance(node, bytes | bytearray):
        return len(node) // 4
    return isinstance(node, float) + sum(_count_values(child) for _, child in _children(node))


def _without_loose_values(
    node: Any, place: str, found: SortedCheckpoint, models: list[Mapping[str, Any]], limit: int
) -> Any:
    """Removes long vectors and lists, which is how master weights and averages are often kept."""
    is_model = hasattr(node, "_metadata") or any(node is model for model in models)
    if not is_model and not any(True for _ in _named_matrices(node)):
        if _count_values(node) < limit:
            return node
        if not isinstance(node, Namespace | SimpleNamespace):
            found.left_out[place] = "values outside the model, which could repeat its weights"
            return _DROPPED
    children = {}
    for name, child in _children(node):
        is_named_weight = is_array(child) and (is_model or is_matrix(child))
        is_layers_own = is_model and ("." in str(name) or name == "_extra_state")
        if is_layers_own or (is_named_weight and isinstance(node, Mapping)):
            children[name] = child
        else:
            children[name] = _without_loose_values(
                child, _inside(place, name), found, models, limit
            )
    return _with_children(node, children)
