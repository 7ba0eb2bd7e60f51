"""Which tensors of a model get an offset, how large it is, and the hashes that name the model."""

import hashlib
import json
import math
import re
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property

import torch
from torch import Tensor

from fedseal.errors import FedsealError

_SMALL_TENSOR = 2000
_SHALLOW = 6
_PRECISIONS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_LORA_FACTOR = re.compile(r"(^|\.)lora_(embedding_)?[AB](\.|$)")
# Noise in a language model's vocabulary goes straight into its logits, and costs the most.
_VOCABULARY = re.compile(r"(^|\.)(lm_head|wte|embed_tokens)\.weight$")
_BLOCK = re.compile(r"(^.*?\.\d+)\.")
_FROZEN_BY_LORA = re.compile(r"(^|\.)(base_layer|original_module)\.")


@dataclass(frozen=True)
class Marking:
    """Everything that decides a model's offsets, apart from the recipient."""

    sha256: str
    """Of the unmarked weights."""
    scales: Mapping[str, float]
    """The standard deviation of the offset, for each tensor that has one."""
    ties: Mapping[str, str]
    """Further names of a tensor in `scales`. They share its offset."""

    @cached_property
    def id(self) -> str:
        """Seeds the offsets, so that no part of a marking can be chosen to suit them."""
        content = [self.sha256, dict(self.scales), dict(self.ties)]
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def tensor_hashes(weights: Mapping[str, Tensor]) -> dict[str, str]:
    hashes = {}
    for name in sorted(weights):
        tensor = weights[name]
        digest = hashlib.sha256(f"{tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        hashes[name] = digest.hexdigest()
    return hashes


def model_hash(hashes: Mapping[str, str]) -> str:
    return hashlib.sha256(json.dumps(dict(hashes), sort_keys=True).encode()).hexdigest()


def default_strength(marked_values: int, layers: int = 1) -> float:
    """A larger or deeper model bears less noise, and shows a fingerprint with less."""
    share = min(1, (250_000 / marked_values) ** (1 / 3), math.sqrt(_SHALLOW / max(layers, 1)))
    return round(max(0.1 * share, 0.02), 3)


def plan_marking(
    weights: Mapping[str, Tensor],
    hashes: Mapping[str, str],
    strength: float | None,
    frozen: Iterable[str] = (),
) -> Marking:
    deviations, ties = {}, {}
    first_with: dict[str, str] = {}
    for name in _markable(weights, tuple(frozen)):
        if hashes[name] in first_with:
            ties[name] = first_with[hashes[name]]
            continue
        deviations[name] = float(weights[name].detach().float().std(correction=0))
        if deviations[name]:  # constant tensors, such as LoRA's first B, are equal but not tied
            first_with[hashes[name]] = name
    blocks = {found[1] for name in deviations if (found := _BLOCK.search(name))}
    if strength is None and blocks and any(map(_VOCABULARY.search, deviations)):
        # Each block adds alike to a language model's divergence. This gives 0.02 nats a token.
        strength = round(0.1 / math.sqrt(len(blocks)), 3)
    if strength is None:
        layers = sum(not _LORA_FACTOR.search(name) for name in deviations)
        strength = default_strength(sum(weights[name].numel() for name in deviations), layers)
    floor = 0.05 * statistics.median([d for d in deviations.values() if d] or [0.02])
    scales = {}
    for name, deviation in deviations.items():
        scale = strength * max(deviation, floor) / (16 if _VOCABULARY.search(name) else 1)
        scales[name] = float(f"{scale / 4 if weights[name].numel() < _SMALL_TENSOR else scale:.3g}")
    return Marking(model_hash(hashes), scales, ties)


def require_numbers(weights: Mapping[str, Tensor], subject: str) -> None:
    for name, tensor in weights.items():
        if tensor.dtype not in _PRECISIONS or math.isfinite(tensor.detach().sum()):
            continue
        # An attention mask is infinite by design.
        if tensor.isnan().any() or (name.endswith("weight") and tensor.isinf().any()):
            raise FedsealError(f"The tensor {name} of {subject} holds NaN or infinite values.")


def _markable(weights: Mapping[str, Tensor], frozen: tuple[str, ...]) -> list[str]:
    names = [
        name
        for name in sorted(weights)
        if weights[name].dtype in _PRECISIONS
        and weights[name].numel() > 1
        and not any(name == pattern or fnmatchcase(name, pattern) for pattern in frozen)
    ]
    if any(map(_LORA_FACTOR.search, names)) and any(map(_FROZEN_BY_LORA.search, weights)):
        names = [name for name in names if _LORA_FACTOR.search(name) or "modules_to_save" in name]
    matrices = [name for name in names if _is_matrix(weights[name])]
    if not any(map(_is_matrix, weights.values())):  # some frameworks send one flat vector
        matrices = [name for name in names if not name.endswith("running_var")]
    chosen = [name for name in matrices if name.endswith("weight") or not _is_mask(weights[name])]
    if not chosen:
        raise FedsealError(
            "These weights hold no floating-point matrix that is not frozen, so nothing can carry "
            "a fingerprint. Issue a model before it is quantised."
        )
    return chosen


def _is_matrix(tensor: Tensor) -> bool:
    return tensor.ndim == 2 or sum(size > 1 for size in tensor.shape) >= 2


def _is_mask(tensor: Tensor) -> bool:
    whole_numbers = torch.equal(tensor, tensor.round()) and bool(tensor.min() < tensor.max())
    return whole_numbers or bool(tensor.isinf().any())
