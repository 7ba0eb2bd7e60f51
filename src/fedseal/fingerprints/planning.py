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
from fedseal.formats.lazy_weights import Entries, LazyTensor, LazyWeights
from fedseal.models.lora import is_frozen_by_peft, is_peft_factor, is_trained_by_peft

FEWEST_VALUES = 100
"""An untouched copy scores about 0.8 times the root of its values, and naming needs up to 6."""
_SMALL_TENSOR = 2000
_SMALL_MODEL, _SHALLOW = 250_000, 6
_AMPLE_VALUES = 10_000
_VALUES_AT_A_GLANCE, _VALUES_OF_A_DEVIATION = 1 << 14, 1 << 22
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
    entries = LazyWeights.of(weights).entries
    marked: Entries = {}
    ties: dict[str, str] = {}
    first_with: dict[str, str] = {}
    for name in _learned_tensors(entries, tuple(frozen)):
        if hashes[name] in first_with:
            ties[name] = first_with[hashes[name]]
            continue
        marked[name] = entries[name]
        if _varies(marked[name]):  # constant ones, such as LoRA's first B, are equal but not tied
            first_with[hashes[name]] = name
    # A share of nothing is nothing, and LoRA's B starts at zero, as some whole models do.
    relative = frozenset(name for name in marked if first_with and not is_peft_factor(name))
    _require_enough_values(marked, relative)
    if strength is None:
        strength = default_strength(marked, ties)
    deviations = {} if relative == marked.keys() else {n: _deviation(e) for n, e in marked.items()}
    floor = 0.05 * statistics.median([d for d in deviations.values() if d] or [0.02])
    vocabulary = {ties.get(n, n) for n in [*marked, *ties] if _VOCABULARY.search(n)}
    small = max(_SMALL_TENSOR, _count(marked, marked) // 2000)
    scales = {}
    for name, entry in marked.items():
        scale = strength if name in relative else strength * max(deviations[name], floor)
        if name in vocabulary:
            scale /= 16
        elif entry.size < small:
            scale /= 4
        scales[name] = float(f"{scale:.3g}")
    return Marking(model_hash(hashes), scales, ties, relative, strength)


def default_strength(marked: Entries, ties: Iterable[str] = ()) -> float:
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
    kernels = [name for name, t in marked.items() if len(t.shape) > 3 and not is_peft_factor(name)]
    if 2 * len(kernels) > len(marked):
        # Filters work by cancelling, and BatchNorm amplifies what noise leaves uncancelled.
        return round(max(0.1 * math.sqrt(by_size * by_depth), 0.003), 4)
    return round(max(0.12 * min(by_size**0.4, math.sqrt(by_depth)), 0.02), 3)


def is_frozen(name: str, patterns: Iterable[str]) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)


def _learned_tensors(weights: Entries, frozen: tuple[str, ...]) -> list[str]:
    """Those that training made. Constants, such as an input's mean or a filter bank, stay exact.

    A state dict does not say which tensors are parameters, so the surest kind that holds enough
    values is taken: those that are named as weights, then those that look learned, then any.
    """
    names = [
        name
        for name in sorted(weights)
        if weights[name].dtype in PRECISIONS
        and weights[name].size > 1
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


def _require_enough_values(marked: Entries, relative: frozenset[str]) -> None:
    count = sum(
        _count_nonzero(tensor, FEWEST_VALUES) if name in relative else tensor.size
        for name, tensor in marked.items()
    )
    if count < FEWEST_VALUES:
        raise FedsealError(
            f"Only {count} of these weights can carry a fingerprint, and a copy with fewer than "
            f"{FEWEST_VALUES} could never be traced. Issue a larger model, or freeze less of it."
        )


def _count(weights: Entries, names: Iterable[str]) -> int:
    return sum(weights[name].size for name in names)


def _is_matrix(name: str, tensor: LazyTensor) -> bool:
    """A single row counts only if it is a layer's, since constants often have that shape."""
    if sum(size > 1 for size in tensor.shape) >= 2:
        return True
    is_layer = name.rpartition(".")[2] == "weight" or is_peft_factor(name)
    return len(tensor.shape) == 2 and is_layer


def _count_nonzero(tensor: LazyTensor, enough: int) -> int:
    count = 0
    for piece in tensor.pieces(_VALUES_AT_A_GLANCE):
        if (count := count + int(piece.count_nonzero())) >= enough:
            break
    return count


def _varies(tensor: LazyTensor) -> bool:
    first = next(tensor.pieces(1))
    return any(bool((piece != first).any()) for piece in tensor.pieces(_VALUES_AT_A_GLANCE))


def _deviation(tensor: LazyTensor) -> float:
    """That of its first values that vary, which are all of any tensor but a huge one."""
    deviations = (float(p.float().std(correction=0)) for p in tensor.pieces(_VALUES_OF_A_DEVIATION))
    return next((deviation for deviation in deviations if deviation), 0.0)


def _is_mask(tensor: LazyTensor) -> bool:
    if all(torch.equal(piece, piece.round()) for piece in tensor.pieces()) and _varies(tensor):
        return True
    return any(bool(piece.isinf().any()) for piece in tensor.pieces())


def _has_both_signs(tensor: LazyTensor) -> bool:
    positive = negative = 0
    for piece in tensor.pieces():
        positive += int((piece > 0).sum())
        negative += int((piece < 0).sum())
    return 10 * min(positive, negative) > positive + negative
