"""Weights that a release holds more than once, such as fp16 beside fp32."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np
import torch
from scipy.signal import correlate

from fedseal.errors import FedsealError
from fedseal.formats.lazy_weights import PIECE_VALUES, Entries, LazyTensor, have_same_values
from fedseal.formats.writing.checkpoint_parts import is_shape_of_matrix
from fedseal.formats.writing.model_file import Part

_PRECISIONS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)  # the finest first
_VALUES_COMPARED = 4096
_FEWEST_VALUES = 64
_NEAR = 0.5
_HARMLESS_SHARE = 0.1
_FROZEN_BY_PEFT = (".base_layer.", ".original_module.")


class Variants:
    """Parts that store one model. It is marked once, and each part gets that copy in its own type.

    So the parts agree, and no combination of them has less of the offset than one alone.
    """

    def __init__(self, first: Part) -> None:
        self.parts = [first]
        self.weights: Entries = {n: t for n, t in first.tensors.items() if _is_plain(t)}

    def admits(self, part: Part) -> bool:
        """Whether most of the part's values are here already, and none of them differs."""
        floats = {name: tensor for name, tensor in part.tensors.items() if is_float(tensor)}
        shared = [name for name in floats if name in self.weights]
        if 2 * _size(floats[name] for name in shared) <= _size(floats.values()):
            return False
        return all(_is_cast_of(floats[name], self.weights[name]) for name in shared)

    def add(self, part: Part) -> None:
        self.parts.append(part)
        for name, tensor in part.tensors.items():
            if name not in self.weights and _is_plain(tensor):
                # One format stores a tied tensor under each of its names, and another under one.
                tied = (t for t in self.weights.values() if _is_cast_of(tensor, t))
                self.weights[name] = next(tied, tensor) if is_float(tensor) else tensor

    def changes(self, marked: Entries) -> dict[Part, Entries]:
        """For each part, its tensors in which the copy differs from the weights."""
        changed = {n: e for n, e in marked.items() if not have_same_values(e, self.weights[n])}
        return {
            part: {n: t for n, t in changed.items() if n in part.tensors} for part in self.parts
        }


def group_variants(parts: Iterable[Part]) -> list[Variants]:
    """Parts that merely resemble each other, as a model and its average do, stay apart.

    If they shared an offset, whoever knew the weights of one could take it off the other.
    """
    groups: list[Variants] = []
    for part in sorted(parts, key=_precision_then_size):
        if group := next((group for group in groups if group.admits(part)), None):
            group.add(part)
        else:
            groups.append(Variants(part))
    return groups


def quantised_in(part: Part) -> set[str]:
    return part.quantised | {
        name
        for name, entry in part.tensors.items()
        if "weight" in name and not name.endswith("mask") and is_shape_of_matrix(entry.shape)
        if not is_float(entry) and entry.dtype != torch.bool
    }


def require_no_unmarked_repeat(
    changed: Mapping[Part, Entries], frozen: Mapping[Part, set[str]]
) -> None:
    """Refuses a release in which tensors without an offset give away those that have one.

    `frozen` has every part of the release, each with its tensors that are public.
    """
    unmarked: dict[int, list[tuple[Part, str]]] = defaultdict(list)
    for part, public in frozen.items():
        marked = changed.get(part, {})
        tied = {part.tensors[name] for name in marked}
        for name, tensor in part.tensors.items():
            if name in marked or name in public or any(f in name for f in _FROZEN_BY_PEFT):
                continue
            if is_float(tensor) and tensor.size >= _FEWEST_VALUES:
                is_tied = tensor in tied and is_shape_of_matrix(tensor.shape)
                unmarked[tensor.size] += [] if is_tied else [(part, name)]
    for part, marked in changed.items():
        originals = [part.tensors[name] for name in marked]
        if originals and (repeat := _repeat_of(originals, unmarked)):
            raise FedsealError(
                f"The tensor {repeat[1]} in {repeat[0].label} can carry no fingerprint, and "
                f"repeats weights of {part.label} that do. Save the model without it."
            )


def _repeat_of(
    originals: list[LazyTensor], unmarked: Mapping[int, list[tuple[Part, str]]]
) -> tuple[Part, str] | None:
    repeats, repeated_values = [], 0
    for original in originals:
        alike = unmarked.get(original.size, [])
        if found := [(p, name) for p, name in alike if _contains(p.tensors[name], original)]:
            repeats += found
            repeated_values += original.size
    if repeated_values > _HARMLESS_SHARE * _size(originals):
        return repeats[0]
    largest = max(originals, key=lambda entry: entry.size)
    for size, candidates in unmarked.items():
        for part, name in candidates if size > largest.size else ():
            tensor = part.tensors[name]
            if size in tensor.shape and _contains(tensor, largest):
                return part, name
    return None


def _contains(flat: LazyTensor, weights: LazyTensor) -> bool:
    """Whether the first of the weights lie, nearly unchanged, anywhere that leaves room for all."""
    probe = next(weights.pieces(_VALUES_COMPARED)).float().numpy()
    places, read = flat.size - weights.size + 1, flat.ranges()
    for start in range(0, places, PIECE_VALUES):
        stop = min(start + PIECE_VALUES, places) + len(probe) - 1
        if _lies_in(read(start, stop).float().numpy(), probe):
            return True
    return False


def _lies_in(values: np.ndarray, probe: np.ndarray) -> bool:
    if not np.isfinite(values).all():
        return False
    squares = np.concatenate([[0], np.cumsum(np.square(values), dtype=np.float64)])
    distances = squares[len(probe) :] - squares[: -len(probe)] + probe @ probe
    distances -= 2 * correlate(values, probe, "valid")
    return bool(distances.min() < _NEAR**2 * probe.var() * len(probe))


def _is_plain(tensor: LazyTensor) -> bool:
    return tensor.dtype is not None


def is_float(tensor: LazyTensor) -> bool:
    return tensor.dtype in _PRECISIONS


def _is_cast_of(tensor: LazyTensor, finer: LazyTensor) -> bool:
    return have_same_values(tensor, finer.as_type(tensor.dtype))


def _size(tensors: Iterable[LazyTensor]) -> int:
    return sum(tensor.size for tensor in tensors)


def _precision_then_size(part: Part) -> tuple[int, int]:
    floats = [tensor for tensor in part.tensors.values() if is_float(tensor)]
    if not floats:
        return len(_PRECISIONS), 0
    return _PRECISIONS.index(max(floats, key=lambda entry: entry.size).dtype), -_size(floats)
