"""Weights that are stored in parts: pruned, normalised or quantised. This puts them together."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fedseal.errors import CannotCheck
from fedseal.formats.lazy_weights import Entries, LazyTensor
from fedseal.formats.names import without_wrappers
from fedseal.formats.quantised import dequantised
from fedseal.models.layout import Shapes


def _spectral_norm(weight: Tensor, u: Tensor, v: Tensor) -> Tensor:
    rows = weight if len(weight) == len(u) else weight.transpose(0, 1)  # ConvTranspose
    return weight / (u @ rows.flatten(1) @ v)


def _weight_norm(direction: Tensor, length: Tensor) -> Tensor:
    return direction * length / _lengths(direction, length)


def _lengths(weight: Tensor, like: Tensor) -> Tensor:
    sizes = like.shape if like.ndim else [1] * weight.ndim
    across = [axis for axis, size in enumerate(sizes) if size == 1]
    return torch.linalg.vector_norm(weight, dim=across, keepdim=True)


# The endings of a tensor's parts, and how they are joined. The first has the tensor's shape.
_FORMS: dict[tuple[str, ...], Callable[..., Tensor]] = {
    ("_orig", "_mask"): torch.mul,
    ("_orig", "_u", "_v"): _spectral_norm,
    ("_v", "_g"): _weight_norm,
    (".original", ".0.mask"): torch.mul,
    (".original", ".0._u", ".0._v"): _spectral_norm,
    (".original1", ".original0"): _weight_norm,
}
_MAIN_PART = re.compile(r"(.*?)(?:parametrizations\.)?([^.]+?)(?:_orig|_v|\.original1?)")


def decoded(stored: Entries, config: Mapping[str, Any]) -> Entries:
    """The tensors that the model computes with, under their names without wrappers."""
    entries: Entries = {}
    for name, entry in stored.items():
        plain = without_wrappers(name)
        entries[name if plain in entries else plain] = entry
    entries = dequantised(entries, config)
    for name in [name for name in entries if effective_name(name) != name]:
        for endings, join in _FORMS.items():
            parts = [name.removesuffix(endings[0]) + ending for ending in endings]
            if parts[0] == name and all(part in entries for part in parts):
                entries[effective_name(name)] = _joined(join, [entries[part] for part in parts])
    if not entries:
        raise CannotCheck("The file holds no named tensors, so it is not a model.")
    return entries


def _joined(join: Callable[..., Tensor], parts: list[LazyTensor]) -> LazyTensor:
    return LazyTensor(parts[0].shape, lambda: join(*(part.read() for part in parts)))


def with_parts(model: Entries, wanted: Shapes) -> Entries:
    """Gives back the parts that were joined when a normalisation or a mask was made permanent."""
    for name in [name for name in wanted if name not in model and effective_name(name) in model]:
        whole = model[effective_name(name)]
        if len(wanted[name]) == 1 != len(whole.shape):  # spectral norm has a vector named weight_v
            continue
        model[name] = whole
        for endings, join in _FORMS.items():
            main, *others = (name.removesuffix(endings[0]) + ending for ending in endings)
            if main == name and all(other in wanted for other in others):
                shapes = [wanted[other] for other in others]
                for place, other in enumerate(others):
                    read = partial(_other_part, join, whole, shapes, place)
                    model.setdefault(other, LazyTensor(shapes[place], read))
            elif main == name and join is _weight_norm:
                doubt = f"A weight normalisation was removed from {name}, which rescales its rows."
                model[name] = replace(whole, doubt=doubt)
    return model


def _other_part(join: Any, whole: LazyTensor, shapes: list[tuple[int, ...]], place: int) -> Tensor:
    """A part which, with the whole tensor as the main part, joins to that tensor again."""
    weight, ones = whole.read().float(), torch.ones(shapes[place])
    if join is _weight_norm:
        return _lengths(weight, ones).view_as(ones)
    if join is _spectral_norm:
        rows = (weight if len(weight) == shapes[0][0] else weight.transpose(0, 1)).flatten(1)
        u = torch.nn.functional.normalize(rows[:, rows.norm(dim=0).argmax()], dim=0)
        return (u, u @ rows / (u @ rows).square().sum())[place]
    return ones


def effective_name(name: str) -> str:
    """The tensor that a main part stands for, such as fc.weight for fc.weight_orig."""
    found = _MAIN_PART.fullmatch(name)
    return found[1] + found[2] if found else name
