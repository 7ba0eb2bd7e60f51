"""Everything that decides a model's offsets, and the hashes that name the model."""

import hashlib
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from fedseal.errors import FedsealError
from fedseal.fingerprints.inherited import InheritedOffset
from fedseal.formats.files.ranges import bytes_of
from fedseal.formats.lazy_weights import LazyWeights
from fedseal.progress import advance

PRECISIONS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclass(frozen=True)
class Marking:
    """Everything that decides a model's offsets, apart from the recipient."""

    sha256: str
    """Of the unmarked weights."""
    scales: Mapping[str, float]
    """The standard deviation of the offset, for each tensor that has one."""
    ties: Mapping[str, str]
    """Further names of a tensor in `scales`. They share its offset."""
    relative: frozenset[str] = frozenset()
    """The tensors whose scale is a share of each weight, and not a size of its own."""
    strength: float | None = field(default=None, compare=False)
    """The setting from which the scales came, where it is known. It is only shown to the user."""
    parcel: int = 0
    """Which of a recipient's parcels of this model it marks, from 1. An ordinary copy has 0."""
    inherited: str | None = None
    """The hash of the offset that students inherit, if the copies have one."""
    inherited_offset: InheritedOffset | None = field(default=None, compare=False)
    """That offset itself. A test of weights does not need it, so a claim may leave it out."""

    @cached_property
    def id(self) -> str:
        """Seeds the offsets, so that no part of a marking can be chosen to suit them."""
        content: list[object] = [self.sha256, dict(self.scales), dict(self.ties)]
        if self.relative:
            content.append(sorted(self.relative))
        if self.parcel:
            content.append(self.parcel)
        if self.inherited:
            content.append(self.inherited)
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()

    def amplitudes(self, name: str, unmarked: Tensor) -> Tensor:
        """What the noise is multiplied by, for these unmarked values of a tensor.

        It has their sign where the scale is relative, and is a single number where it is not.
        """
        if name in self.relative:
            return unmarked.float() * self.scales[name]
        return torch.tensor(self.scales[name], device=unmarked.device)


def tensor_hashes(weights: Mapping[str, Tensor]) -> dict[str, str]:
    hashes = {}
    for name, entry in sorted(LazyWeights.of(weights).entries.items()):
        digest = hashlib.sha256(f"{entry.dtype or entry.read().dtype} {list(entry.shape)}".encode())
        for piece in entry.pieces():
            digest.update(bytes_of(piece))
            advance(len(piece))
        hashes[name] = digest.hexdigest()
    return hashes


def model_hash(hashes: Mapping[str, str]) -> str:
    return hashlib.sha256(json.dumps(dict(hashes), sort_keys=True).encode()).hexdigest()


def require_numbers(weights: Mapping[str, Tensor], subject: str) -> None:
    for name, tensor in weights.items():
        if tensor.dtype not in PRECISIONS or math.isfinite(tensor.detach().sum()):
            continue
        # An attention mask is infinite by design.
        if tensor.isnan().any() or (name.endswith("weight") and tensor.isinf().any()):
            raise FedsealError(f"The tensor {name} of {subject} holds NaN or infinite values.")
