"""Which tensors of a model get an offset, and how large it is."""

import math
import re
import statistics
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

import torch
from torch import Tensor

from fedseal.errors import FedsealError
from fedseal.fingerprints.marking import PRECISIONS, Marking, model_hash
from fedseal.models.lora import is_frozen_by_peft, is_peft_factor, is_trained_by_peft

FEWEST_VALUES = 100
"""An untouched copy scores about 0.8 times the root of its values, and naming needs up to 6."""
_SMALL_TENSOR = 2000
_SMALL_MODEL, _SHALLOW = 250_000, 6
_AMPLE_VALUES = 10_000
_LAYER_WEIGHT = re.compile(r"(^|[._/])(weight|kernel)s?([._:]|$)|_proj$")
# Noise in a language model's vocabulary goes straight into its logits, and costs the most.
_VOCABULARY = re.compile(r"(^|\.)(lm_head|wte|embed_tokens|shared)\.weight$")
_BLOCK = re.compile(r"(^.*?\.\d+)\.")


def plan_marking(
    weights: Mapping[str, Tensor],
    hashes: Mapping[str, str],
    strength: float | None,
    frozen: Iterable[str] = (),
) -> Marking:
    deviations, ties = {}, {}
    first_with: dict[str, str] = {}
    for name in _learned_tensors(weights, tuple(frozen)):
        if hashes[name] in first_with:
            ties[name] = first_with[hashes[name]]
            continue
        deviations[name] = float(weights[name].detach().float().std(correction=0))
        if deviations[name]:  # constant tensors, such as LoRA's first B, are equal but not tied
            first_with[hashes[name]] = name
    # A share of nothing is nothing, and LoRA's B starts at zero, as some whole models do.
    has_values = any(deviations.values())
    relative = frozenset(n for n in deviations if has_values and not is_peft_factor(n))
    marked = {name: weights[name] for name in deviations}
    _require_enough_values(marked, relative)
    if strength is None:
        strength = default_strength(marked, ties)
    floor = 0.05 * statistics.median([d for d in deviations.values() if d] or [0.02])
    vocabulary = {ties.get(n, n) for n in [*deviations, *ties] if _VOCABULARY.search(n)}
    small = max(_SMALL_TENSOR, _count(weights, deviations) // 2000)
    scales = {}
    for name, deviation in deviations.items():
        scale = strength if name in relative else strength * max(deviation, floor)
        if name in vocabulary:
            scale /= 16
        elif weights[name].numel() < small:
            scale /= 4
        scales[name] = float(f"{scale:.3g}")
    return Marking(model_hash(hashes), scales, ties, relative, strength)


def default_strength(marked: Mapping[str, Tensor], ties: Iterable[str] = ()) -> float:
    """A larger or deeper model bears less noise, and shows a fingerprint with less."""
    blocks = {found[1] for name in marked if (found := _BLOCK.search(name))}
    if blocks and any(map(_VOCABULARY.search, [*marked, *ties])):
        if any("encoder." in name for name in marked):
            return 0.01  # an error of the encoder's reaches every token that the decoder writes
        # Text shows only a strong offset. Each block adds alike to the model's divergence.
        return round(0.1 / math.sqrt(len(blocks)), 3)
    layers = sum(not is_peft_factor(name) for name in marked)
    by_size = min(1, _SMALL_MODEL / _count(marked, marked))
    by_depth = min(1, _SHALLOW / max(layers, 1))
    kernels = [name for name, t in marked.items() if t.ndim > 3 and not is_peft_factor(name)]
    if 2 * len(kernels) > len(marked):
        # Filters work by cancelling, and BatchNorm amplifies what noise leaves uncancelled.
        return round(max(0.1 * math.sqrt(by_size * by_depth), 0.003), 4)
    return round(max(0.12 * min(by_size**0.4, math.sqrt(by_depth)), 0.02), 3)


def is_frozen(name: str, patterns: Iterable[str]) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)


def _learned_tensors(weights: Mapping[str, Tensor], frozen: tuple[str, ...]) -> list[str]:
    """Those that training made. Constants, such as an input's mean or a filter bank, stay exact.

    A state dict does not say which tensors are parameters, so the surest kind that holds enough
    values is taken: those that are named as weights, then those that look learned, then any.
    """
    names = [
        name
        for name in sorted(weights)
        if weights[name].dtype in PRECISIONS
        and weights[name].numel() > 1
        and not is_frozen(name, frozen)
    ]
    if any(map(is_peft_factor, names)) and any(map(is_frozen_by_peft, weights)):
        names = [name for name in names if is_trained_by_peft(name)]
    if any(_is_matrix(name, tensor) for name, tensor in weights.items()):
        names = [name for name in names if _is_matrix(name, weights[name])]
    else:  # some frameworks send one flat vector
        names = [name for name in names if not name.endswith("running_var")]
    names = [name for name in names if name.endswith("weight") or not _is_mask(weights[name])]
    if not names:
        raise FedsealError(
            "These weights hold no floating-point matrix that is not frozen, so nothing can carry "
            "a fingerprint. Issue a model before it is quantised."
        )
    enough = min(_count(weights, names) / 10, _AMPLE_VALUES)
    named = {name for name in names if _LAYER_WEIGHT.search(name) or is_peft_factor(name)}
    if _count(weights, named) >= enough:
        # A moving average may be kept as a list, which only its shapes give away.
        shapes = {weights[name].shape for name in named}
        names = [name for name in names if name in named or weights[name].shape in shapes]
    likely = [name for name in names if name in named or _has_both_signs(weights[name])]
    return likely if _count(weights, likely) >= FEWEST_VALUES else names


def _require_enough_values(marked: Mapping[str, Tensor], relative: frozenset[str]) -> None:
    count = sum(
        int(tensor.count_nonzero()) if name in relative else tensor.numel()
        for name, tensor in marked.items()
    )
    if count < FEWEST_VALUES:
        raise FedsealError(
            f"Only {count} of these weights can carry a fingerprint, and a copy with fewer than "
            f"{FEWEST_VALUES} could never be traced. Issue a larger model, or freeze less of it."
        )


def _count(weights: Mapping[str, Tensor], names: Iterable[str]) -> int:
    return sum(weights[name].numel() for name in names)


def _is_matrix(name: str, tensor: Tensor) -> bool:
    """A single row counts only if it is a layer's, since constants often have that shape."""
    if sum(size > 1 for size in tensor.shape) >= 2:
        return True
    is_layer = name.rpartition(".")[2] == "weight" or is_peft_factor(name)
    return tensor.ndim == 2 and is_layer


def _is_mask(tensor: Tensor) -> bool:
    whole_numbers = torch.equal(tensor, tensor.round()) and bool(tensor.min() < tensor.max())
    return whole_numbers or bool(tensor.isinf().any())


def _has_both_signs(tensor: Tensor) -> bool:
    rarer = min(int((tensor > 0).sum()), int((tensor < 0).sum()))
    return 10 * rarer > int(tensor.count_nonzero())
