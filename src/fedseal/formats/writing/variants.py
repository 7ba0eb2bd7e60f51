"""Weights that a release holds more than once, such as fp16 beside fp32."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np
import torch
from scipy.signal import correlate
from torch import Tensor

from fedseal.errors import FedsealError
from fedseal.formats.writing.checkpoint_parts import is_matrix
from fedseal.formats.writing.model_file import Part
from fedseal.models.weights import Weights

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
        self.weights: Weights = {n: t for n, t in first.tensors.items() if _is_plain(t)}

    def admits(self, part: Part) -> bool:
        """Whether most of the part's values are here already, and none of them differs."""
        floats = {name: tensor for name, tensor in part.tensors.items() if _is_float(tensor)}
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
                self.weights[name] = next(tied, tensor) if _is_float(tensor) else tensor

    def changes(self, copy: Mapping[str, Tensor]) -> dict[Part, Weights]:
        """For each part, its tensors in which the copy differs from the weights."""
        changed = {n: t for n, t in copy.items() if _is_float(t) and not t.equal(self.weights[n])}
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


def is_quantised(name: str, tensor: Tensor) -> bool:
    is_weight = "weight" in name and not name.endswith("mask") and is_matrix(tensor)
    return tensor.is_quantized or (
        is_weight and not _is_float(tensor) and tensor.dtype != torch.bool
    )


def require_no_unmarked_repeat(
    changed: Mapping[Part, Mapping[str, Tensor]], frozen: Mapping[Part, set[str]]
) -> None:
    """Refuses a release in which tensors without an offset give away those that have one.

    `frozen` has every part of the release, each with its tensors that are public.
    """
    unmarked: dict[int, list[tuple[Part, str]]] = defaultdict(list)
    for part, public in frozen.items():
        marked = changed.get(part, {})
        tied = {part.tensors[name].data_ptr() for name in marked}
        for name, tensor in part.tensors.items():
            if name in marked or name in public or any(f in name for f in _FROZEN_BY_PEFT):
                continue
            if _is_float(tensor) and tensor.numel() >= _FEWEST_VALUES:
                is_tied = tensor.data_ptr() in tied and is_matrix(tensor)
                unmarked[tensor.numel()] += [] if is_tied else [(part, name)]
    for part, marked in changed.items():
        originals = [part.tensors[name] for name in marked]
        if originals and (repeat := _repeat_of(originals, unmarked)):
            raise FedsealError(
                f"The tensor {repeat[1]} in {repeat[0].label} can carry no fingerprint, and "
                f"repeats weights of {part.label} that do. Save the model without it."
            )


def _repeat_of(
    originals: list[Tensor], unmarked: Mapping[int, list[tuple[Part, str]]]
) -> tuple[Part, str] | None:
    repeats, repeated_values = [], 0
    for original in originals:
        alike = unmarked.get(original.numel(), [])
        if found := [(p, name) for p, name in alike if _contains(p.tensors[name], original)]:
            repeats += found
            repeated_values += original.numel()
    if repeated_values > _HARMLESS_SHARE * _size(originals):
        return repeats[0]
    largest = max(originals, key=Tensor.numel)
    for size, candidates in unmarked.items():
        for part, name in candidates if size > largest.numel() else ():
            tensor = part.tensors[name]
            if size in tensor.shape and _contains(tensor, largest):
                return part, name
    return None


def _contains(flat: Tensor, weights: Tensor) -> bool:
    """Whether the first of the weights lie, nearly unchanged, anywhere that leaves room for all."""
    probe = weights.reshape(-1)[:_VALUES_COMPARED].float().numpy()
    values = flat.reshape(-1)[: flat.numel() - weights.numel() + len(probe)].float().numpy()
    if not np.isfinite(values).all():
        return False
    squares = np.concatenate([[0], np.cumsum(np.square(values), dtype=np.float64)])
    distances = squares[len(probe) :] - squares[: -len(probe)] + probe @ probe
    distances -= 2 * correlate(values, probe, "valid")
    return bool(distances.min() < _NEAR**2 * probe.var() * len(probe))


def _is_plain(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_quantized


def _is_float(tensor: Tensor) -> bool:
    return _is_plain(tensor) and tensor.dtype in _PRECISIONS


def _is_cast_of(tensor: Tensor, finer: Tensor) -> bool:
    return tensor.shape == finer.shape and torch.equal(tensor, finer.to(tensor.dtype))


def _size(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)


def _precision_then_size(part: Part) -> tuple[int, int]:
    floats = [tensor for tensor in part.tensors.values() if _is_float(tensor)]
    if not floats:
        return len(_PRECISIONS), 0
    return _PRECISIONS.index(max(floats, key=Tensor.numel).dtype), -_size(floats)
